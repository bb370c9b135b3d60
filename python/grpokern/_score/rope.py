"""RoPE and then DualKV attention, for the layers of `score`.

Run eagerly, torch's ops for RoPE would be a sixth of a layer's launches. Here it is one launch each way, inside the
attention's autograd node. A compiler gets torch's ops, which it fuses.
"""

from typing import Any

import torch
from torch import Tensor

import _grpokern
from grpokern._base.device import queue_of
from grpokern.ops import _dualkv

Rotation = tuple[Tensor, Tensor]  # cosines, and sines with the first half negated: fp32 [tokens, 1, head_dim]


def rotation_of(rotary_emb: Any, positions: Tensor) -> Rotation:
    cos, sin = (x[0, :, None] for x in rotary_emb(positions.float(), positions[None]))
    first, second = sin.chunk(2, -1)
    return cos.contiguous(), torch.cat([-first, second], -1)


def rotated_attention(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, layout: _dualkv.Layout, scale: float
) -> Tensor:
    """`q` and `k` may be fp32. They are rotated in fp32, and then rounded to the dtype of `v`."""
    if not torch.compiler.is_compiling() and not rotation[0].requires_grad:
        out: Tensor = _RotatedAttention.apply(q, k, v, *rotation, layout._table, scale)
        return out
    both = torch.cat([q, k], 1).float()
    both = torch.addcmul(both * rotation[0], both.roll(q.shape[2] // 2, -1), rotation[1])
    q, k = both.to(v.dtype).split([q.shape[1], k.shape[1]], 1)
    return _dualkv.dualkv_attention(q, k, v, layout, scale=scale)


def _empty_rotated(
    q: Tensor, k: Tensor, _cos: Tensor, _sin: Tensor, dtype: torch.dtype, *_: object
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, Tensor]:
    rotated = _empty_rotated(q, k, cos, sin, dtype)
    _grpokern.rotate(*rotated, q, k, cos, sin, transposed, queue_of(q.device))
    return rotated


_rotate_op = _dualkv.define_op("rotate", _rotate, _empty_rotated)


class _RotatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, table: Tensor, scale: float
    ) -> Tensor:
        q, k = _rotate_op(q, k, cos, sin, v.dtype, False)
        out, lse = _dualkv.run_forward(q, k, v, table, scale, False)
        ctx.scale = scale
        ctx.save_for_backward(cos, sin, q, k, v, out, lse, table)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *saved = ctx.saved_tensors
        dq, dk, dv = _dualkv.run_backward(saved, d_out, ctx.scale, False)
        return *_rotate_op(dq, dk, cos, sin, dv.dtype, True), dv, None, None, None, None
