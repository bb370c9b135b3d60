"""A decoder layer's forward pass over packed tokens, in far fewer launches than HF's.

An eager update is bound by the host, mostly in HF's RMSNorm and RoPE. This does the same maths with torch's fused
norm and our rotation, and calls any projection that is more than a matrix, so adapters act as usual. Like the rollout
engine it keeps the residual, what is added to it, and RoPE in fp32, which narrows the gap between their log-probs.

As in attention.py, the choice travels with the call as a keyword, and other calls run the stock forward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from grpokern._models.altered import alteration
from grpokern._models.decoder import FAMILIES, layers_of
from grpokern._models.sharding import all_modules
from grpokern._score.attention import check_dtype
from grpokern._score.rope import Rotation, rotated_attention, rotation_of
from grpokern.ops._dualkv import dualkv_attention

_MOST_JOINED = 1 << 22  # elements of q's matrix. Wider layers keep a GPU busy anyway, and the copy takes memory


def lean_call(decoder: Any, positions: Tensor) -> dict[str, Any]:
    """The keyword that puts the layers on this path, or nothing if that would skip someone's code."""
    family, layers = FAMILIES[decoder.config.model_type], layers_of(decoder)
    if (
        nn.modules.module._has_any_global_hook()
        or not is_linear_stock()
        or not all(_is_plain(layer, family) for layer in layers)
    ):
        return {}
    kind = type(layers[0])
    if not hasattr(kind.forward, "grpokern_routed"):
        kind.forward = _routed(kind.forward)
        kind.__init_subclass__()  # newer transformers checkpoint in a wrapper of forward, which must be outermost
    return {"grpokern_rotation": rotation_of(decoder.model.rotary_emb, positions)}


def is_linear_stock() -> bool:
    """By the function's globals, which a wrapper doesn't copy as it does the name."""
    return getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)


def _is_hooked(module: Any) -> bool:
    # Accelerate's hook may move a part's inputs to another device.
    return bool(
        alteration(module) or module._backward_hooks or module._backward_pre_hooks or "_hf_hook" in vars(module)
    )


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
        and not any(_is_hooked(part) for child in layer.children() for part in all_modules(child))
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
    q, k, v = _project(attention, x)
    check_dtype(v)
    if hasattr(attention, "q_norm"):
        q, k = _norm(attention.q_norm, q), _norm(attention.k_norm, k)
    if getattr(attention, "use_rope", True):
        attended = rotated_attention(q, k, v.to(dtype), rotation, layout, attention.scaling)
    else:
        attended = dualkv_attention(q.to(v.dtype), k.to(v.dtype), v, layout, scale=attention.scaling)
    residual = _add_projection(residual, attention.o_proj, attended.flatten(1))

    x, mlp = _norm(layer.post_attention_layernorm, residual).to(dtype), layer.mlp
    gated = _activate(mlp.act_fn, mlp.gate_proj(x)) * mlp.up_proj(x)
    return _add_projection(residual, mlp.down_proj, gated).unsqueeze(0)


def _activate(module: Any, x: Tensor) -> Tensor:
    """Never by a Hub kernel: the one for evaluation mode may have no backward."""
    kind = type(module)
    return cast(Tensor, kind.forward(module, x) if hasattr(kind, "kernel_layer_name") else module(x))


def _is_matrix(module: Any) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.weight.layout == torch.strided


def _project(attention: Any, x: Tensor) -> Sequence[Tensor]:
    """q, k and v, each `[tokens, heads, head_dim]`. One product for all three saves two thirds of their launches."""
    parts, size = (attention.q_proj, attention.k_proj, attention.v_proj), attention.head_dim
    if all(map(_is_matrix, parts)) and parts[0].weight.numel() <= _MOST_JOINED:
        weights, biases = [part.weight for part in parts], [part.bias for part in parts if part.bias is not None]
        if len(biases) in (0, len(parts)) and all(w.dtype in (x.dtype, torch.float32) for w in weights + biases):
            joined = linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
            heads = [weight.shape[0] // size for weight in weights]
            q, k, v = joined.view(x.shape[0], -1, size).split_with_sizes(heads, 1)
            return q, k, v.contiguous()  # a saved view would keep q and k too
    return [part(x).unflatten(1, (-1, size)) for part in parts]


def _add_projection(residual: Tensor, module: Any, x: Tensor) -> Tensor:
    # torch has no such product on the CPU.
    if _is_matrix(module) and module.bias is None and x.is_cuda and x.dtype != torch.float32:
        return cast(Tensor, _AddProduct.apply(residual, x, module.weight.to(x.dtype)))
    return cast(Tensor, residual + module(x))


class _AddProduct(torch.autograd.Function):
    """`residual + x weight^T`, with the product never rounded. The gradient is that of the rounded one."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return residual + torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rounded = gradient.to(weight.dtype)
        return gradient, rounded @ weight if ctx.needs_input_grad[1] else None, None if x is None else rounded.T @ x
