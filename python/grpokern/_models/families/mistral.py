"""Mistral: Llama, perhaps with one sliding window for all layers."""

from typing import Any

from grpokern._models.description import Family, Layer
from grpokern._models.families import llama


def layer(module: Any) -> Layer:
    return Layer(module, llama.attention(module, window=module.self_attn.config.sliding_window), llama.mlp(module))


FAMILY = Family("Mistral", llama.frame, layer, multimodal=("Mistral3ForConditionalGeneration",))
