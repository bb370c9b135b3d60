"""A decoder layer's forward pass over packed tokens, in about half of HF's launches.

An eager update is bound by the host, mostly in HF's RMSNorm and RoPE. This does the same maths with torch's fused
norm and one rotation for q and k, and calls the model's own projections, so adapters act as usual. Like the rollout
engine it keeps the residual, what is added to it, and RoPE in fp32, which narrows the gap between their log-probs.

As in _hf_attention, the choice travels with the call as a keyword, and other calls run the stock forward.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from grpokern._hf_attention import attend
from grpokern._model import FAMILIES, is_altered, layers_of

Rotation = tuple[Tensor, Tensor]  # cosines, and sines with the first half negated: [tokens, 1, head_dim]


def lean_call(decoder: Any, positions: Tensor) -> dict[str, Any]:
    """The keyword that puts the layers on this path, or nothing if that would skip someone's code."""
    family, layers = FAMILIES[decoder.config.model_type], layers_of(decoder)
    if not all(_is_plain(layer, family) for layer in layers):
        return {}
    kind = type(layers[0])
    if not hasattr(kind.forward, "grpokern_routed"):
        kind.forward = _routed(kind.forward)
        kind.__init_subclass__()  # newer transformers checkpoint in a wrapper of forward, which must be outermost
    cos, sin = (x[0, :, None] for x in decoder.model.rotary_emb(positions.float(), positions[None]))
    first, second = sin.chunk(2, -1)
    return {"grpokern_rotation": (cos, torch.cat([-first, second], -1))}


def _is_stock(module: Any, name: str) -> bool:
    forward = type(module).forward
    return bool(forward.__qualname__ == f"{name}.forward" and forward.__module__.startswith("transformers.models."))


def _is_plain(layer: Any, family: str) -> bool:
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    parts = {"DecoderLayer": layer, "Attention": attention, "MLP": layer.mlp}
    if not all(_is_stock(part, family + name) for name, part in parts.items()):
        return False
    norms += [attention.q_norm, attention.k_norm] if family == "Qwen3" else []
    return (
        type(layer).__name__ == f"{family}DecoderLayer"
        and "forward" not in vars(layer)
        and all(_is_stock(norm, f"{family}RMSNorm") for norm in norms)
        and not any(is_altered(part) or part._backward_hooks for child in layer.children() for part in child.modules())
    )


def _routed(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(self: Any, *args: Any, grpokern_rotation: Rotation | None = None, **kwargs: Any) -> Any:
        if grpokern_rotation is None:
            return stock(self, *args, **kwargs)
        return _forward(self, args[0], grpokern_rotation, kwargs["grpokern_layout"])

    vars(forward)["grpokern_routed"] = True
    return forward


def _norm(module: Any, x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], module.weight.float(), module.variance_epsilon)


def _forward(layer: Any, hidden: Tensor, rotation: Rotation, layout: Any) -> Tensor:
    attention, device = layer.self_attn, hidden.device.type
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else layer.input_layernorm.weight.dtype
    residual = hidden.squeeze(0).float()

    x = _norm(layer.input_layernorm, residual).to(dtype)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (project(x).unflatten(1, (-1, attention.head_dim)) for project in projections)
    if hasattr(attention, "q_norm"):
        q, k = _norm(attention.q_norm, q), _norm(attention.k_norm, k)
    if getattr(attention, "use_rope", True):
        both = torch.cat([q, k], 1).float()
        both = torch.addcmul(both * rotation[0], both.roll(attention.head_dim // 2, -1), rotation[1])
        q, k = both.to(v.dtype).split([q.shape[1], k.shape[1]], 1)
    attended = attend(layout, q.to(v.dtype), k.to(v.dtype), v, attention.scaling)
    residual = _add_projection(residual, attention.o_proj, attended.flatten(1))

    x, mlp = _norm(layer.post_attention_layernorm, residual).to(dtype), layer.mlp
    return _add_projection(residual, mlp.down_proj, mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)).unsqueeze(0)


def _add_projection(residual: Tensor, module: Any, x: Tensor) -> Tensor:
    plain = type(module) is nn.Linear and module.bias is None and type(module.weight) is nn.Parameter
    if plain and x.is_cuda and x.dtype != torch.float32:  # torch has no such product on the CPU
        return cast(Tensor, _AddProduct.apply(residual, x, module.weight.to(x.dtype)))
    return cast(Tensor, residual + module(x))


class _AddProduct(torch.autograd.Function):
    """`residual + x weight^T`, with the product never rounded. The gradient is that of the rounded one."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        with torch.autocast("cuda", enabled=False):
            return residual + torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rounded = gradient.to(weight.dtype)
        with torch.autocast("cuda", enabled=False):
            return gradient, rounded @ weight if ctx.needs_input_grad[1] else None, None if x is None else rounded.T @ x
