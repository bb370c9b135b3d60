"""Qwen3.5: most layers have the gated delta rule, and the others gate attention's output. Norms have 1 + gain."""

from functools import partial
from typing import Any

from _grpokern import UnsupportedError
from grpokern._libraries.torch import member
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import Attention, Block, Delta, Family, Layer, Linear
from grpokern._models.families import llama
from grpokern._models.families.llama import norm_from_one as norm


def _delta(layer: Any) -> Delta:
    module = member(layer, "linear_attn")
    if module.activation not in ("silu", "swish"):
        raise UnsupportedError(f"model: the activation '{module.activation}' is not supported in gated delta layers")
    if module.head_k_dim != module.head_v_dim:
        raise UnsupportedError("model: gated delta heads whose keys and values differ in size are not supported")
    inputs = tuple(Linear(part(module, f"in_proj_{name}")) for name in ("qkv", "z", "b", "a"))
    return Delta(
        block=Block(module, norm(layer, "input_layernorm"), inputs, Linear(part(module, "out_proj")), 1.0),
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        head_dim=module.head_v_dim,
        convolution=part(module, "conv1d"),
        log_rate="A_log",
        step_bias="dt_bias",
        norm=llama.norm(module, "norm"),
    )


def mixer(layer: Any) -> Attention | Delta:
    if layer.block_type == "linear_attention":
        return _delta(layer)
    return llama.attention(layer, normed=True, norm=norm)._replace(gated=True)


def layer(module: Any) -> Layer:
    return Layer(module, mixer(module), llama.mlp(module, norm=norm))


_RENAMED = {"Model": "Qwen3_5TextModel", "RotaryEmbedding": "Qwen3_5TextRotaryEmbedding"}
FAMILY = Family("Qwen3_5", partial(llama.frame, norm=norm), layer, _RENAMED, ("Qwen3_5ForConditionalGeneration",))
