"""The training pass as autograd sees it: a node for each decoder layer, which is one call into C each way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import _grpokern
from grpokern._base.device import queue_of
from grpokern._libraries.torch import backward_keeps_graph, versions
from grpokern._models.description import Attention, Block, Delta, Description, Experts
from grpokern._models.positions import table_of
from grpokern._models.trained import TrainedLayer, computes_in
from grpokern._score.attention import Layouts, check_dtype
from grpokern._score.delta import Levels
from grpokern._score.delta.block import mix
from grpokern._score.experts import Routing
from grpokern._score.parameters import Parameters, empty_gradients, readable
from grpokern._score.parking import Parking
from grpokern.ops._dualkv import Layout, plan_for

Observer = Callable[[str | None, str | None, int, int, float, float], object]
_observers: list[Observer] = []  # not a thread's own: backward runs on autograd's


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """It hears (op, kernel, registers, local bytes, flops, bytes) for each op as it begins, then for its kernels."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class _Attention:
    """DualKV's plans for one shape of heads, sooner than the layout would find them. With no layout there are none."""

    def __init__(
        self, layout: Layout | None, positions: Tensor, dtype: torch.dtype, q_heads: int, kv_heads: int, size: int
    ) -> None:
        self.head = positions.new_empty(size, dtype=dtype)
        q, k = (self.head.expand(len(positions), heads, size) for heads in (q_heads, kv_heads))
        self._layout, self._q, self._k = layout, q, k
        self._plans: dict[tuple[object, ...], _grpokern.DualKVPlan] = {}

    def plan(self, backward: bool, queue: tuple[int, int]) -> _grpokern.DualKVPlan | None:
        if self._layout is None:
            return None
        use = backward, backward and torch.are_deterministic_algorithms_enabled(), queue
        if use not in self._plans:
            self._plans[use] = plan_for(self._layout, self._q, self._k, *use)
        return self._plans[use]


class Batch(NamedTuple):
    """The packed rows, as each kind of mixer takes them."""

    layouts: Layouts
    levels: Levels | None
    positions: Tensor
    routing: Routing


class Pass:
    """What the layers of one `score` call share."""

    def __init__(self, model: Description, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self.positions, self.device = readable(batch.positions), batch.positions.device
        self.parking = Parking(self.device)
        self._tables: dict[str | None, tuple[Tensor, float]] = {}
        self._seed: Tensor | None = None
        self._attentions: dict[tuple[object, ...], _Attention] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, layer: TrainedLayer, index: int, hidden: Tensor, own_dtype: torch.dtype) -> Tensor:
        """Returns fp32. Like a rollout, it never rounds the residual. The model's own modules get it in `own_dtype`."""
        mixer, mlp = layer.described.mixer, layer.described.mlp
        if isinstance(mixer, Delta):
            assert self._batch.levels
            hidden = _add_block(hidden, mixer.block, partial(mix, mixer, self._batch.levels), own_dtype, layer)
        if block := layer.attention or layer.mlp:
            hidden = self._run_in_c(layer, index, hidden, computes_in(block.output[0]))
        if layer.mlp:
            return hidden
        inside = partial(self._batch.routing.mix, mlp) if isinstance(mlp, Experts) else mlp.block.module
        return _add_block(hidden, mlp.block, inside, own_dtype, layer)

    def _run_in_c(self, layer: TrainedLayer, index: int, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        kind, mixer = self.device.type, layer.described.mixer
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
        check_dtype(self.device, dtype)
        parameters = Parameters(
            layer, index, dtype, self._rotation(mixer) if isinstance(mixer, Attention) else (None, 1.0)
        )
        if parameters.has_dropout and self._seed is None:
            self._seed = torch.randint(1 << 62, (1,), device=self.device)
        layout = self._batch.layouts[mixer.window] if isinstance(mixer, Attention) else None
        if (key := (dtype, parameters.heads, layout)) not in self._attentions:
            self._attentions[key] = _Attention(layout, self.positions, dtype, *parameters.heads or (1, 1, 1))
        call = _Call(self, parameters.description, self._attentions[key], self._seed)
        residual, tensors = readable(hidden.float()), parameters.tensors
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in (residual, *tensors)):
            return call.run(residual, tuple(tensors))[0]
        out: Tensor = _Layer.apply(call, layer, parameters.siblings, residual, *tensors)
        return out

    def _rotation(self, attention: Attention) -> tuple[Tensor | None, float]:
        name = attention.rope_name
        if name not in self._tables and (table := table_of(self._model, attention)):
            # A copy, which no later change reaches.
            self._tables[name] = table.inv_freq.to(self.device, torch.float32, copy=True), table.scale
        return self._tables[name] if attention.rope else (None, 1.0)

    def allocate(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)


def _add_block(
    residual: Tensor, block: Block, inside: Callable[[Tensor], Tensor], dtype: torch.dtype, layer: TrainedLayer
) -> Tensor:
    """A block that runs on the model's own modules, added in fp32. `inside` gets the norm's output in `dtype`."""

    def branch(x: Tensor) -> Tensor:
        return inside(block.norm.module(x.to(dtype)))

    if layer.checkpoints and torch.is_grad_enabled():
        with save_on_cpu(pin_memory=True) if layer.offloads and residual.is_cuda else nullcontext():
            out = checkpoint(branch, residual, use_reentrant=False)
    else:
        out = branch(residual)
    return residual.float().add(out, alpha=block.residual_scale)


class _Call(NamedTuple):
    shared: Pass
    description: tuple[object, ...]
    attention: _Attention
    seed: Tensor | None

    def run(
        self,
        residual: Tensor,
        tensors: tuple[Tensor, ...],
        saved: Tensor | Literal[True] | None = None,
        d_out: Tensor | None = None,
        gradients: tuple[Tensor | None, ...] | None = None,
    ) -> tuple[Tensor, Any]:
        shared, attention, queue = self.shared, self.attention, queue_of(self.shared.device)
        plans = attention.plan(False, queue), None if d_out is None else attention.plan(True, queue)
        out = torch.empty_like(residual)
        layer, batch = (self.description, tensors, gradients), (attention.head, shared.positions, self.seed, *plans)
        observer = _observers[-1] if _observers else None
        return out, _grpokern.run_layer(out, residual, d_out, saved, *layer, batch, shared.allocate, observer, queue)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, layer: TrainedLayer, siblings: list[list[int]], residual: Tensor, *tensors: Tensor
    ) -> Tensor:
        parks = layer.offloads and residual.is_cuda
        with call.shared.parking.leaving(residual) if parks else nullcontext() as parked:
            out, saved = call.run(residual, tensors, None if layer.checkpoints else True)
        # Saved-tensor hooks get neither the weights, which they would copy about, nor a copy that is still under way.
        ctx.call, ctx.siblings, ctx.held = call, siblings, (tensors, versions(tensors), parked)
        ctx.save_for_backward(None if parks else residual, saved)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("score has no second derivative: create_graph must be False")
        kept, saved = ctx.saved_tensors
        if ctx.held is None:
            raise RuntimeError("Trying to backward through the graph a second time: the first needs retain_graph=True")
        tensors, before, parked = ctx.held
        if versions(tensors) != before:
            raise RuntimeError("a layer's parameter was modified by an inplace operation between score() and backward")
        if not backward_keeps_graph():
            ctx.held = None
        _, _, _, more, *needed = ctx.needs_input_grad
        gradients = empty_gradients(tensors, needed, ctx.siblings)
        with ctx.call.shared.parking.returning(*parked, more=more) if parked else nullcontext(kept) as residual:
            d_residual, _ = ctx.call.run(readable(residual), tensors, saved, readable(d_out), gradients)
        return None, None, None, d_residual if more else None, *gradients
