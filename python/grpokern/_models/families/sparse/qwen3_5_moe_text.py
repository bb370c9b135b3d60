"""Qwen3.5-MoE: Qwen3.5 with experts, and a shared one that has a gate."""

from functools import partial
from typing import Any

from grpokern._models.description import Family, Layer, Linear
from grpokern._models.families import llama, qwen3_5_text
from grpokern._models.families.llama import norm_from_one as norm


def layer(module: Any) -> Layer:
    shared, gate = llama.mlp(module, norm=norm, module=module.mlp.shared_expert), Linear(module.mlp.shared_expert_gate)
    return Layer(
        module, qwen3_5_text.mixer(module), llama.experts(module, norm=norm)._replace(shared=shared, shared_gate=gate)
    )


_RENAMED = {"Model": "Qwen3_5MoeTextModel", "RotaryEmbedding": "Qwen3_5MoeTextRotaryEmbedding"}
FAMILY = Family("Qwen3_5Moe", partial(llama.frame, norm=norm), layer, _RENAMED, ("Qwen3_5MoeForConditionalGeneration",))
