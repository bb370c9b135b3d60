"""SmolLM3: Llama with RoPE in some layers only."""

from typing import Any

from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import Family, Layer
from grpokern._models.families import llama


def layer(module: Any) -> Layer:
    return Layer(module, llama.attention(module, rope=bool(part(module.self_attn, "use_rope"))), llama.mlp(module))


FAMILY = Family("SmolLM3", llama.frame, layer)
