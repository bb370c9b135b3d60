"""Llama, whose layout of modules the other families start from."""

from collections.abc import Callable
from typing import Any

from grpokern._libraries.peft import beneath_adapters
from grpokern._libraries.torch import member
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import MLP, Attention, Block, Experts, Family, Frame, Layer, Linear, Norm

NormReader = Callable[[Any, str], Norm]


def norm(parent: Any, name: str) -> Norm:
    module = part(parent, name)
    return Norm(module, part(module, "variance_epsilon"))


def norm_from_one(parent: Any, name: str) -> Norm:
    module = part(parent, name)
    return Norm(module, part(module, "eps"), from_one=True)


def attention(
    layer: Any,
    *,
    normed: bool = False,
    rope: bool = True,
    window: int | None = None,
    residual_scale: float = 1.0,
    norm: NormReader = norm,
) -> Attention:
    module = member(layer, "self_attn")
    q, k, v, o = [Linear(part(module, name)) for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    return Attention(
        block=Block(module, norm(layer, "input_layernorm"), (q, k, v), o, residual_scale),
        head_dim=part(module, "head_dim"),
        scale=part(module, "scaling"),
        q_norm=norm(module, "q_norm") if normed else None,
        k_norm=norm(module, "k_norm") if normed else None,
        rope=rope,
        window=getattr(module, "sliding_window", window),
        dropout=part(module, "attention_dropout"),
    )


def mlp(layer: Any, *, residual_scale: float = 1.0, norm: NormReader = norm, module: Any = None) -> MLP:
    module = part(layer, "mlp") if module is None else module
    gate, up, down = [Linear(part(module, name)) for name in ("gate_proj", "up_proj", "down_proj")]
    block = Block(module, norm(layer, "post_attention_layernorm"), (gate, up), down, residual_scale)
    return MLP(block, part(module, "act_fn"))


def experts(
    layer: Any, name: str = "mlp", router: str = "gate", *, residual_scale: float = 1.0, norm: NormReader = norm
) -> Experts:
    module = member(layer, name)
    block = Block(module, norm(layer, "post_attention_layernorm"), (), Linear(None), residual_scale)
    chooser, stacked = member(module, router), member(module, "experts")
    inner = beneath_adapters(chooser)
    return Experts(
        block=block,
        activation=beneath_adapters(stacked).act_fn,
        router=chooser,
        stacked=stacked,
        matrices=("gate_up_proj", "down_proj"),
        top_k=inner.top_k,
        normalises=getattr(inner, "norm_topk_prob", True),
    )


def layer(module: Any) -> Layer:
    return Layer(module, attention(module), mlp(module))


def frame(decoder: Any, norm: NormReader = norm) -> Frame:
    body = getattr(decoder.model, "language_model", decoder.model)
    return Frame(
        embedding=body.embed_tokens,
        embedding_scale=1.0,
        layers=body.layers,
        rope=body.rotary_emb,
        final_norm=norm(body, "norm"),
        head=Linear(decoder.lm_head),
        logit_scale=1.0,
    )


FAMILY = Family("Llama", frame, layer)
