"""Ministral 3: Mistral, up to the length past which it scales each query by its position."""

from typing import Any

from grpokern._models.description import Family, Frame
from grpokern._models.families import llama, mistral


def frame(decoder: Any) -> Frame:
    plain = llama.frame(decoder)
    rope = plain.rope.config.rope_parameters
    return plain._replace(
        plain_positions=rope["original_max_position_embeddings"] if rope.get("llama_4_scaling_beta") else None
    )


FAMILY = Family("Ministral3", frame, mistral.layer, multimodal=mistral.FAMILY.multimodal)
