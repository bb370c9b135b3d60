"""Phi-3 and Phi-4: Mistral with q, k and v in one matrix, and the gate and the up projection in another."""

from typing import Any

from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import MLP, Family, Layer, Linear
from grpokern._models.families import llama


def _split(fused: Any, *widths: int) -> tuple[Linear, ...]:
    return tuple(Linear(fused, slice(sum(widths[:i]), sum(widths[: i + 1]))) for i in range(len(widths)))


def layer(module: Any) -> Layer:
    config = module.self_attn.config
    attention, mlp = llama.attention(module, window=config.sliding_window), llama.mlp(module).block
    q, kv = config.num_attention_heads * attention.head_dim, config.num_key_value_heads * attention.head_dim
    mixer = attention.block._replace(inputs=_split(part(module.self_attn, "qkv_proj"), q, kv, kv))
    mlp = mlp._replace(inputs=_split(part(mlp.module, "gate_up_proj"), *[config.intermediate_size] * 2))
    dropout = attention.dropout or module.resid_attn_dropout.p or module.resid_mlp_dropout.p
    return Layer(module, attention._replace(block=mixer, dropout=dropout), MLP(mlp, part(mlp.module, "activation_fn")))


FAMILY = Family("Phi3", llama.frame, layer)
