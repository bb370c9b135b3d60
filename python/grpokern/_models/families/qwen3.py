"""Qwen3: Llama with a norm of each head of q and k."""

from typing import Any

from grpokern._models.description import Family, Layer
from grpokern._models.families import llama


def layer(module: Any) -> Layer:
    return Layer(module, llama.attention(module, normed=True), llama.mlp(module))


FAMILY = Family("Qwen3", llama.frame, layer)
