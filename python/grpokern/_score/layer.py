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

from grpokern._libraries.torch import has_global_hooks, is_linear_stock
from grpokern._libraries.transformers import set_layer_forward
from grpokern._models.altered import is_plain
from grpokern._models.description import Attention, Block, Description, Family, Layer, Linear, Norm
from grpokern._score.attention import check_dtype
from grpokern._score.rope import Rotation, rotated_attention, rotation_of
from grpokern.ops._dualkv import dualkv_attention

_MOST_JOINED = 1 << 22  # elements of q's matrix. Wider layers keep a GPU busy anyway, and the copy takes memory


def lean_call(model: Description, positions: Tensor) -> dict[str, Any]:
    """The keywords that put the layers on this path, or nothing if that would skip someone's code."""
    family, rope = model.family, model.frame.rope
    if has_global_hooks() or not is_linear_stock() or not all(is_plain(layer, family.prefix) for layer in model.layers):
        return {}
    kind = type(model.layers[0].module)
    if not hasattr(kind.forward, "grpokern_routed"):
        set_layer_forward(kind, _routed(kind.forward, family))
    rotation = () if rope is None else rotation_of(rope, positions)
    return {"grpokern_rotation": rotation, "grpokern_layers": {layer.module: layer for layer in model.layers}}


def _routed(stock: Callable[..., Any], family: Family) -> Callable[..., Any]:
    describe = family.layer

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, grpokern_rotation: Any = None, **kwargs: Any) -> Any:
        if grpokern_rotation is None:
            return stock(self, *args, **kwargs)
        # Compiled layers can share a graph only if they reach their modules through `self`.
        known = None if torch.compiler.is_compiling() else kwargs["grpokern_layers"].get(self)
        return _forward(known or describe(self), args[0], grpokern_rotation, kwargs["grpokern_layout"])

    vars(forward)["grpokern_routed"] = True
    return forward


def _norm(norm: Norm, x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], norm.module.weight.float(), norm.eps)


def _forward(layer: Layer, hidden: Tensor, rotation: Rotation, layout: Any) -> Tensor:
    attention, mlp, device = layer.attention, layer.mlp, hidden.device.type
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else attention.block.norm.module.weight.dtype
    residual = hidden.squeeze(0).float()

    q, k, v = _project(attention, _norm(attention.block.norm, residual).to(dtype))
    check_dtype(v)
    q = q if attention.q_norm is None else _norm(attention.q_norm, q)
    k = k if attention.k_norm is None else _norm(attention.k_norm, k)
    if attention.rope:
        attended = rotated_attention(q, k, v.to(dtype), rotation, layout, attention.scale)
    else:
        attended = dualkv_attention(q.to(v.dtype), k.to(v.dtype), v, layout, scale=attention.scale)
    residual = _add_output(residual, attention.block, attended.flatten(1))

    gate, up = _products(mlp.block.inputs, _norm(mlp.block.norm, residual).to(dtype))
    return _add_output(residual, mlp.block, _activate(mlp.activation, gate) * up).unsqueeze(0)


def _products(linears: Sequence[Linear], x: Tensor) -> Sequence[Tensor]:
    """Rows of one matrix come in order. It is called once, as in HF's code, so that they share a dropout mask."""
    if linears[0].rows is None:
        return [part.module(x) for part in linears]
    whole: Tensor = linears[0].module(x)
    return whole.split_with_sizes([len(range(whole.shape[1])[part.rows or slice(None)]) for part in linears], 1)


def _activate(module: Any, x: Tensor) -> Tensor:
    """Never by a Hub kernel: the one for evaluation mode may have no backward."""
    kind = type(module)
    return cast(Tensor, kind.forward(module, x) if hasattr(kind, "kernel_layer_name") else module(x))


def _is_matrix(module: Any) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.weight.layout == torch.strided


def _project(attention: Attention, x: Tensor) -> Sequence[Tensor]:
    """q, k and v, each `[tokens, heads, head_dim]`. One product for all three saves two thirds of their launches."""
    inputs, size = attention.block.inputs, attention.head_dim
    parts = [part.module for part in inputs]
    if inputs[0].rows is None and all(map(_is_matrix, parts)) and parts[0].weight.numel() <= _MOST_JOINED:
        weights, biases = [part.weight for part in parts], [part.bias for part in parts if part.bias is not None]
        if len(biases) in (0, len(parts)) and all(w.dtype in (x.dtype, torch.float32) for w in weights + biases):
            joined = linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
            heads = [weight.shape[0] // size for weight in weights]
            q, k, v = joined.view(x.shape[0], -1, size).split_with_sizes(heads, 1)
            return q, k, v.contiguous()  # a saved view would keep q and k too
    return [part.unflatten(1, (-1, size)) for part in _products(inputs, x)]


def _add_output(residual: Tensor, block: Block, x: Tensor) -> Tensor:
    module, scale = block.output.module, block.residual_scale
    # torch has no such product on the CPU.
    if _is_matrix(module) and module.bias is None and x.is_cuda and x.dtype != torch.float32:
        return cast(Tensor, _AddProduct.apply(residual, x, module.weight.to(x.dtype), scale))
    return torch.add(residual, module(x), alpha=scale)


class _AddProduct(torch.autograd.Function):
    """`residual + scale x weight^T`, with the product never rounded. The gradient is that of the rounded one."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return torch.add(residual, torch.mm(x, weight.T, out_dtype=torch.float32), alpha=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        rounded = (gradient if ctx.scale == 1 else gradient * ctx.scale).to(weight.dtype)
        d_x = rounded @ weight if ctx.needs_input_grad[1] else None
        return gradient, d_x, None if x is None else rounded.T @ x, None
