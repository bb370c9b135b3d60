"""Granite-MoE: Granite with experts in place of its MLPs."""

from typing import Any

from grpokern._models.description import Family, Layer
from grpokern._models.families import granite, llama


def layer(module: Any) -> Layer:
    scale = module.residual_multiplier
    mlp = llama.experts(module, "block_sparse_moe", "router", residual_scale=scale)
    return Layer(module, llama.attention(module, residual_scale=scale), mlp)


FAMILY = Family("GraniteMoe", granite.frame, layer, {"SparseMoeBlock": "GraniteMoeMoE"})
