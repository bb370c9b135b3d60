"""DualKV attention as torch ops.

The ops see a layout as a small CPU tensor, so a compiled graph does not depend on its numbers. Plans
live as long as that tensor's storage, which autograd keeps until the backward pass has run.
"""

import operator
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import _grpokern
from grpokern._base.checks import MAX_PACKED, at_most, integer
from grpokern._base.device import queue_of
from grpokern._base.public import public
from grpokern._libraries.torch import below_autograd, mark_length_dynamic


@dataclass
class _Plan:
    native: _grpokern.DualKVPlan
    storage: Tensor
    stream: int
    uploaded: torch.cuda.Event | None


@dataclass
class _Plans:
    segments: _grpokern.Segments
    by_use: dict[tuple[object, ...], _Plan] = field(default_factory=dict)


_plans: WeakKeyDictionary[torch.UntypedStorage, _Plans] = WeakKeyDictionary()


def _integers(name: str, values: Iterable[int]) -> list[int]:
    at_most(name, values, MAX_PACKED, "segments")
    try:
        return [operator.index(value) for value in values]
    except TypeError as error:
        raise TypeError(f"{name} must be a sequence of integers: {error}") from None


@public("grpokern.ops")
class Layout:
    """How packed tokens form trees of segments.

    Segment `s` is the next `lengths[s]` tokens and continues segment `parents[s]`, or nothing if that
    is -1. Segments are in depth-first order and may be empty. A prompt of 5 tokens with responses of
    3 and 2 is `Layout([5, 3, 2], [-1, 0, 0])`. Build it outside compiled code, and give the same
    object to every layer: it keeps the kernels' schedules.

    With `window`, a token sees only the last `window` tokens of its own path, itself included.
    """

    def __init__(self, lengths: Iterable[int], parents: Iterable[int], *, window: int | None = None) -> None:
        lengths, parents = _integers("lengths", lengths), _integers("parents", parents)
        windows = [] if window is None else [min(integer("window", window, 1, sys.maxsize), MAX_PACKED)]
        segments = _grpokern.Segments(lengths, parents, *windows)
        # The two counts keep the size above 1: torch.compile specialises on sizes 0 and 1.
        with torch.inference_mode(False):  # or autograd could never save it
            self._table = torch.tensor([len(lengths), segments.tokens, *lengths, *parents, *windows], device="cpu")
        mark_length_dynamic(self._table)
        _plans[self._table.untyped_storage()] = _Plans(segments)

    def __repr__(self) -> str:
        lengths, parents, window = _read(self._table)
        return f"Layout(lengths={lengths}, parents={parents}{f', window={window}' if window else ''})"


def _read(table: Tensor) -> tuple[list[int], list[int], int]:
    count, _, *numbers = table.tolist()
    return numbers[:count], numbers[count : 2 * count], sum(numbers[2 * count :])


def _plan(
    table: Tensor, q: Tensor, k: Tensor, backward: bool, deterministic: bool, queue: tuple[int, int]
) -> _grpokern.DualKVPlan:
    plans = _plans.get(table.untyped_storage())
    if plans is None:  # a copy of the table, as pickling and saved-tensor hooks make
        plans = _plans[table.untyped_storage()] = _Plans(_grpokern.Segments(*_read(table)))
    stream, threads = queue
    use = (q.device, q.dtype, q.shape, k.shape, backward, deterministic, threads, os.environ.get("GRPOKERN_PORTABLE"))
    plan = plans.by_use.get(use)
    if plan is None:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("layout has no plan yet: run the same call once before capturing it in a CUDA graph")
        native = _grpokern.DualKVPlan(plans.segments, q, k, backward, deterministic, queue)
        storage = q.new_empty(native.bytes, dtype=torch.uint8)
        native.upload(storage, queue)
        uploaded = torch.cuda.current_stream(q.device).record_event() if q.is_cuda else None
        plan = plans.by_use[use] = _Plan(native, storage, stream, uploaded)
    elif plan.stream != stream and plan.uploaded is not None and not torch.cuda.is_current_stream_capturing():
        current = torch.cuda.current_stream(q.device)
        current.wait_event(plan.uploaded)
        plan.storage.record_stream(current)
    return plan.native


def plan_for(
    layout: Layout, q: Tensor, k: Tensor, backward: bool, deterministic: bool, queue: tuple[int, int]
) -> _grpokern.DualKVPlan:
    """For the training pass. Only the shapes of `q` and `k` are read."""
    return _plan(layout._table, q, k, backward, deterministic, queue)


def _empty_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float | None, deterministic: bool
) -> tuple[Tensor, Tensor]:
    queue = queue_of(q.device)
    plan = _plan(table, q, k, False, False, queue)
    out, lse = _empty_outputs(q)
    scratch = q.new_empty(plan.scratch_bytes, dtype=torch.uint8)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    plan.forward(out, lse, q, k, v, scratch, scale, queue)
    return out, lse


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    table: Tensor,
    scale: float | None,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if not d_out.is_contiguous() or d_out.data_ptr() % 16:  # autograd chose its strides, not the caller
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    queue = queue_of(q.device)
    plan = _plan(table, q, k, True, deterministic, queue)
    dq, dk, dv = _empty_gradients(q, k, v)
    scratch = q.new_empty(plan.scratch_bytes, dtype=torch.uint8)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    plan.backward(dq, dk, dv, d_out, out, lse, q, k, v, scratch, scale, queue)
    return dq, dk, dv


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float | None, deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        with below_autograd():
            out, lse = _forward_op(q, k, v, table, scale, deterministic)
        ctx.scale, ctx.deterministic = scale, deterministic
        ctx.save_for_backward(q, k, v, out, lse, table)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradients[0] is None:
            return (None,) * 6
        if torch.is_grad_enabled():
            raise RuntimeError("dualkv_attention has no second derivative: create_graph must be False")
        *tensors, table = ctx.saved_tensors
        deterministic = ctx.deterministic or torch.are_deterministic_algorithms_enabled()
        return *_backward_op(*tensors, gradients[0], table, ctx.scale, deterministic), None, None, None


def _define_op(
    name: str, kernel: Callable[..., object], fake: Callable[..., object]
) -> Callable[..., tuple[Tensor, ...]]:
    """Does what `torch.library.custom_op` does, without the wrappers that add half to the host time of a call."""
    # A CUDA graph made by torch.compile would replay one layout's plan for every other.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    torch.library.define(f"grpokern::{name}", torch.library.infer_schema(kernel, mutates_args=()), tags=tags)
    torch.library.impl(f"grpokern::{name}", "default", kernel)
    torch.library.register_fake(f"grpokern::{name}", fake)
    op: Callable[..., tuple[Tensor, ...]] = getattr(torch.ops.grpokern, name).default
    return op


_forward_op = _define_op("dualkv_forward", _forward, _empty_outputs)
_backward_op = _define_op("dualkv_backward", _backward, _empty_gradients)
torch.library.impl("grpokern::dualkv_forward", "Autograd", _Attention.apply)


def dualkv_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, *, scale: float | None = None, deterministic: bool = False
) -> Tensor:
    """Attention in which a token sees its segment's ancestors whole and its own segment causally.

    `q` and the result are `[tokens, q_heads, head_dim]`; `k` and `v` are `[tokens, kv_heads, head_dim]`.
    Views are read in place if their last dimension is dense. `scale` defaults to `head_dim ** -0.5`.
    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients are the same bit
    for bit in every run. Under autocast the inputs are cast to its dtype.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a grpokern.ops.Layout, not {type(layout).__name__}")
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if x.ndim != 3:
            raise ValueError(f"{name} must have 3 dimensions (tokens, heads, head_dim), not shape {tuple(x.shape)}")
        if x.device != q.device:
            raise ValueError(f"{name} is on device {x.device}, but q is on {q.device}")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    if q.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _forward_op(q, k, v, layout._table, scale, deterministic)[0]
