"""Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs."""

from typing import Any

from grpokern._models.description import Family, Layer
from grpokern._models.families import llama


def layer(module: Any) -> Layer:
    mlp = llama.experts(module) if hasattr(module.mlp, "experts") else llama.mlp(module)
    return Layer(module, llama.attention(module, normed=True), mlp)


FAMILY = Family("Qwen3Moe", llama.frame, layer)
