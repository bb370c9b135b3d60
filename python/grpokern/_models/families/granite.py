"""Granite: Llama with multipliers on the embedding, each block's output and the logits."""

from typing import Any

from _grpokern import UnsupportedError
from grpokern._models.description import Family, Frame, Layer
from grpokern._models.families import llama


def frame(decoder: Any) -> Frame:
    if not (divisor := decoder.config.logits_scaling) > 0:
        raise UnsupportedError(f"model: its logits_scaling is {divisor}, and must be above 0")
    return llama.frame(decoder)._replace(embedding_scale=decoder.model.embedding_multiplier, logit_scale=1 / divisor)


def layer(module: Any) -> Layer:
    scale = module.residual_multiplier
    return Layer(module, llama.attention(module, residual_scale=scale), llama.mlp(module, residual_scale=scale))


FAMILY = Family("Granite", frame, layer)
