"""Gathers a model's weights afresh for each rollout, so that none can be stale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _grpokern import UnsupportedError
from grpokern._libraries.peft import active_module
from grpokern._libraries.torch import copy_each, local_part, member
from grpokern._models import description
from grpokern._models.altered import check_unmodified, is_gelu, rounds_output
from grpokern._models.decoder import check_device
from grpokern._models.description import Description
from grpokern._models.lora import Split, Stacked, split_linear, split_parameter, stack_adapters, stack_experts
from grpokern._models.positions import table_of
from grpokern._models.quantised import Quantised, stacked
from grpokern._models.weights import (
    Attention,
    Block,
    Delta,
    Experts,
    Layer,
    LayerInputs,
    Matrix,
    Norm,
    PerExpert,
    Projection,
    Weights,
)

_COMPUTE_DTYPES = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.float32, torch.bfloat16)}


@torch.no_grad()
def read_weights(model: Description, dtype: torch.dtype | None) -> Weights:
    weights = _Reader(model, dtype, None).read()
    return weights._replace(layers=tuple(map(_with_three_matrices, weights.layers))) if model.deltas else weights


@torch.no_grad()
def survey_weights(model: Description, destination: torch.device | None) -> Weights:
    """Refuses what `read_weights` would, with no copy and no communication. The result is good for its shapes alone.

    `destination` is where a trainer will put the model, if it will.
    """
    return _Surveyor(model, None, destination).read()


@torch.no_grad()
def list_weights(model: Description, dtype: torch.dtype | None) -> tuple[list[Tensor], list[object]]:
    """All that `read_weights` would go by, with no copy: each tensor once, and everything else in a comparable form."""
    lister = _Lister(model, dtype, None)
    tensors: dict[Tensor, int] = {}
    structure: list[object] = [lister.dtype, lister.device]
    parts: list[Any] = [lister.read()]
    for part in parts:
        if isinstance(part, Tensor):
            structure.append((tensors.setdefault(part, len(tensors)), part.dtype, part.shape, part.stride()))
        elif isinstance(part, tuple):
            structure.append(len(part))
            parts += part
        else:
            structure.append(part)
    return [tensor.detach() for tensor in tensors if tensor.numel()], structure


def layer_dtype(model: Description) -> torch.dtype:
    """What the layers hand to the head without autocast. `model.dtype` is the embedding's, which may be wider."""
    dtype: torch.dtype = model.frame.final_norm.module.weight.dtype
    return dtype


def _with_three_matrices(layer: Layer) -> Layer:
    """That is the most that a product takes, so the last two, which are tiny, are copied into one."""
    block = layer.mixer.block
    if len(block.inputs.matrices) <= 3:
        return layer
    *others, b, a = block.inputs.matrices
    biases = [x.bias for x in (b, a) if x.bias is not None]
    if biases:
        biases = [torch.zeros_like(biases[0]) if x.bias is None else x.bias for x in (b, a)]
    pair: Any = b.weight, a.weight
    if type(b.weight) is not type(a.weight):
        raise UnsupportedError("model: a recurrent layer with only one of its two gates quantised is not supported")
    adapters = [x.adapter for x in (b, a) if x.adapter is not None]
    joined = Matrix(
        stacked(pair) if isinstance(b.weight, Quantised) else torch.cat(pair),
        *(torch.cat(parts) if parts else None for parts in (biases, adapters)),
    )
    block = block._replace(inputs=block.inputs._replace(matrices=(*others, joined)))
    return layer._replace(mixer=layer.mixer._replace(block=block))


def _dense_part(mlp: description.MLP | description.Experts) -> description.Block:
    return mlp.shared.block if isinstance(mlp, description.Experts) and mlp.shared else mlp.block


def _compute_dtype(weight: Tensor, device: torch.device, asked: torch.dtype | None) -> torch.dtype:
    choices = _COMPUTE_DTYPES[device.type]
    if asked is None:
        return weight.dtype if weight.dtype in choices else choices[0]
    if asked not in choices:
        raise UnsupportedError(f"dtype must be {choices[0]} or {choices[1]} on {device.type}, got {asked!r}")
    return asked


class _Reader:
    """Passes on tensors that the engine can read where they lie, and stages a copy of the others.

    It reads one part of all the layers at a time, so that their adapters are stacked together.
    """

    def __init__(self, model: Description, dtype: torch.dtype | None, destination: torch.device | None) -> None:
        check_unmodified(model)
        self.model, self.embedding = model, active_module(model.frame.embedding).weight
        device = destination or self.embedding.device
        check_device(device, "its embedding")
        first = getattr(model.layers[0].mixer.block.inputs[0].module, "weight", self.embedding)
        self.dtype = _compute_dtype(self.embedding if hasattr(first, "quant_state") else first, device, dtype)
        self.device = None if destination else device
        # By identity, so that a tied head is staged once.
        self.staged: dict[tuple[Tensor, torch.dtype], Tensor] = {}
        self.kv_heads: dict[int | None, int] = {}  # of the latest layer with keys, by window
        self.rotations: dict[tuple[bool, str | None], tuple[Tensor | None, float]] = {}

    def read(self) -> Weights:
        frame, layers = self.model.frame, self.model.layers
        mixers = self.blocks([layer.mixer.block for layer in layers])
        mlps = self.blocks([_dense_part(layer.mlp) for layer in layers])
        if rounds_output(frame.embedding):
            embedding = self.tensor(self.embedding, frame.embedding, self.dtype)
        else:
            embedding = self.values(self.embedding, frame.embedding)
        weights = Weights(
            embedding=embedding,
            embedding_scale=self.scale(frame.embedding_scale, self.embedding.dtype),
            layers=tuple(map(self.layer, layers, mixers, mlps, self.token_gates())),
            final_norm=self.norm(frame.final_norm),
            head=self.projections([(frame.head,)])[0],
            logit_scale=frame.logit_scale,
            logit_cap=frame.logit_cap or 0.0,
            layer_inputs=self.layer_inputs(frame.layer_inputs) if frame.layer_inputs else None,
            like=self.embedding.new_empty(0, dtype=self.dtype) if self.device else torch.empty(0, dtype=self.dtype),
        )
        if self.staged:
            copy_each(list(self.staged.values()), [source for source, _ in self.staged])
        return weights

    def scale(self, scale: Any, dtype: torch.dtype) -> Any:
        return self.number(scale, dtype) if isinstance(scale, Tensor) else scale

    def number(self, scale: Tensor, dtype: torch.dtype) -> Any:
        return scale.to(dtype).item()

    def layer_inputs(self, inputs: description.LayerInputs) -> LayerInputs:
        table, norm = active_module(inputs.embedding).weight, self.norm(inputs.norm)
        return LayerInputs(
            projection=self.projections([(inputs.projection,)])[0],
            table=self.values(table, inputs.embedding),
            norm=norm._replace(eps=norm.eps / inputs.projection_scale**2),
            width=len(norm.gain),
            scale=inputs.scale,
            table_scale=self.scale(inputs.embedding_scale, table.dtype),
        )

    def token_gates(self) -> Sequence[Block | None]:
        if not (gates := [layer.token_gate for layer in self.model.layers if layer.token_gate]):
            return [None] * len(self.model.layers)
        inputs, outputs = self.projections([(x.gate,) for x in gates]), self.projections([(x.output,) for x in gates])
        return [
            Block(None, first, last, 1.0, self.norm(x.after))
            for x, first, last in zip(gates, inputs, outputs, strict=True)
        ]

    def table(self, inv_freq: Tensor) -> Tensor:
        return inv_freq.to(self.device, torch.float32)

    def layer(self, layer: description.Layer, block: Block, mlp: Block, token_gate: Block | None) -> Layer:
        mixer = (
            self.delta(layer.mixer, block)
            if isinstance(layer.mixer, description.Delta)
            else self.attention(layer.mixer, block)
        )
        experts = self.experts(layer.mlp) if isinstance(layer.mlp, description.Experts) else None
        scale = 1.0 if layer.output_scale is None else self.number(layer.output_scale, torch.float32)
        return Layer(mixer, mlp, is_gelu(layer.mlp.activation), isinstance(mixer, Delta), token_gate, scale, experts)

    def experts(self, experts: description.Experts) -> Experts:
        router = [self.readable(split_parameter(self.model, experts.router, "weight"), experts.router)]
        router += [self.split(experts.shared_gate)] if experts.shared_gate else []
        number, _, inner = experts.shape
        inputs, output = (
            self.per_expert(self.readable(split_parameter(self.model, experts.stacked, name), experts.stacked))
            for name in experts.matrices
        )
        (joined,) = self.joined([router])
        return Experts(joined, inputs, output, number, experts.top_k, inner, experts.normalises, len(router) > 1)

    def per_expert(self, split: Split) -> Any:
        weights: Any = split.weight
        lowering, adapter = stack_experts(split.adapters, len(weights), self.dtype) if split.adapters else (None, None)
        return PerExpert(weights, lowering, adapter)

    def delta(self, delta: description.Delta, block: Block) -> Delta:
        module = delta.block.module
        log_rate, step_bias = (self.values(member(module, name), module) for name in (delta.log_rate, delta.step_bias))
        taps = self.values(member(delta.convolution, "weight"), delta.convolution)
        return Delta(
            block, delta.key_heads, delta.value_heads, delta.head_dim, taps, log_rate, step_bias, self.norm(delta.norm)
        )

    def rotation(self, attention: description.Attention) -> tuple[Tensor | None, float]:
        if (key := (attention.rope, attention.rope_name)) not in self.rotations:
            table = table_of(self.model, attention)
            self.rotations[key] = (self.table(table.inv_freq), table.scale) if table else (None, 1.0)
        return self.rotations[key]

    def attention(self, attention: description.Attention, block: Block) -> Attention:
        q, *keys = block.inputs.matrices
        q_norm, k_norm, size = attention.q_norm, attention.k_norm, attention.head_dim
        for norm in k_norm, attention.v_norm:
            if q_norm and norm and q_norm.eps != norm.eps:
                name = self.model.name_of(norm.module)
                raise UnsupportedError(f"model: {name} has an epsilon other than the queries', which is not supported")
        if keys:
            self.kv_heads[attention.window] = keys[0].weight.shape[0] // size
        inv_freq, rope_scale = self.rotation(attention)
        return Attention(
            block=block,
            q_heads=q.weight.shape[0] // (size << attention.gated),
            kv_heads=self.kv_heads.get(attention.window, 1),
            head_dim=size,
            scale=attention.scale,
            q_norm=self.norm(q_norm) if q_norm else None,
            k_norm=self.norm(k_norm) if k_norm else None,
            inv_freq=inv_freq,
            rope_scale=rope_scale,
            window=attention.window or 0,
            gated=attention.gated,
            norms_v=attention.v_norm is not None,
            borrows=attention.borrows,
        )

    def blocks(self, blocks: list[description.Block]) -> list[Block]:
        inputs = self.projections([block.inputs for block in blocks])
        outputs = self.projections([(block.output,) if block.inputs else () for block in blocks])
        return [
            Block(
                self.norm(block.norm),
                first,
                last,
                block.residual_scale,
                self.norm(block.after) if block.after else None,
            )
            for block, first, last in zip(blocks, inputs, outputs, strict=True)
        ]

    def norm(self, norm: description.Norm) -> Norm:
        return Norm(self.values(member(active_module(norm.module), "weight"), norm.module), norm.eps, norm.from_one)

    def projections(self, groups: list[tuple[description.Linear, ...]]) -> list[Projection]:
        return self.joined([[self.split(linear) for linear in group] for group in groups])

    def joined(self, splits: list[list[Split]]) -> list[Projection]:
        if not any(part.adapters for parts in splits for part in parts):  # the GPU waits for this in every call
            return [
                Projection(tuple([Matrix(part.weight, part.bias, None) for part in parts]), None) for parts in splits
            ]
        return [
            Projection(
                tuple(Matrix(part.weight, part.bias, b) for part, b in zip(parts, adapters, strict=True)), lowering
            )
            for parts, (lowering, adapters) in zip(splits, self.stack(splits), strict=True)
        ]

    def split(self, linear: description.Linear) -> Split:
        whole = self.readable(split_linear(self.model, linear.module), linear.module)
        return whole if linear.rows is None else self.rows_of(whole, linear.rows)

    def readable(self, split: Split, module: Any) -> Split:
        weight, bias, adapters = split
        for a, b, _ in adapters:
            self.check(a, module)
            self.check(b, module)
        bias = None if bias is None else self.tensor(bias, module, self.dtype)
        if isinstance(weight, Quantised):
            self.check(weight.table, module)
        return Split(
            weight if isinstance(weight, Quantised) else self.tensor(weight, module, self.dtype), bias, adapters
        )

    def rows_of(self, whole: Split, rows: slice) -> Split:
        adapters = [adapter._replace(b=adapter.b[rows]) for adapter in whole.adapters]
        weight = whole.weight.rows(rows) if isinstance(whole.weight, Quantised) else whole.weight[rows]
        return Split(weight, None if whole.bias is None else whole.bias[rows], adapters)

    def stack(self, groups: Sequence[Sequence[Split]]) -> list[Stacked]:
        return stack_adapters(groups, self.dtype)

    def values(self, tensor: Tensor, owner: Any) -> Tensor:
        """A gain or an embedding in fp32 stays so, as under a trainer's autocast."""
        return self.tensor(tensor, owner, torch.float32 if tensor.dtype == torch.float32 else self.dtype)

    def tensor(self, tensor: Tensor, owner: Any, dtype: torch.dtype) -> Tensor:
        if type(tensor) is not torch.nn.Parameter or tensor.dtype is not dtype or tensor.device != self.device:
            self.check(tensor, owner)
        if tensor.dtype is dtype and tensor.is_contiguous() and (tensor.data_ptr() % 16 == 0 or tensor.is_cpu):
            return tensor.data  # which keeps the memory, should the parameter's be replaced meanwhile
        copy = self.staged.get((tensor, dtype))
        if copy is None:
            copy = torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
            self.staged[tensor, dtype] = copy
        return copy

    def check(self, tensor: Tensor, owner: Any) -> None:
        """Comes before any address is read."""
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_floating_point() or tensor.itemsize < 2:
            name, kind = self.model.name_of(owner), f"{type(tensor).__name__} of {tensor.dtype}"
            raise UnsupportedError(
                f"model: {name} is a {kind}. Quantised and sharded weights are not supported, "
                "but for bitsandbytes' 4 bits"
            )
        if self.device is not None and tensor.device != self.device:
            check_device(tensor.device, name := self.model.name_of(owner))
            raise UnsupportedError(
                f"model: {name} is on {tensor.device} and the embedding on {self.device}: use one device"
            )


class _Lister(_Reader):
    """Leaves the model's own tensors in place, and a layer's adapters in place of their stack."""

    def number(self, scale: Tensor, dtype: torch.dtype) -> Any:
        return scale.to(self.device)

    def per_expert(self, split: Split) -> Any:
        return split.weight, *split.adapters

    def table(self, inv_freq: Tensor) -> Tensor:
        return inv_freq.to(self.device)

    def stack(self, groups: Sequence[Sequence[Split]]) -> list[Stacked]:
        terms: Any = [[tuple(linear.adapters) for linear in group] for group in groups]
        return [Stacked(None, adapters) for adapters in terms]

    def tensor(self, tensor: Tensor, owner: Any, dtype: torch.dtype) -> Tensor:
        self.check(tensor, owner)
        return tensor


class _Surveyor(_Reader):
    """Makes the reader's checks, and reads no values."""

    def number(self, scale: Tensor, dtype: torch.dtype) -> Any:
        return 1.0

    def per_expert(self, split: Split) -> Any:
        return super().per_expert(split._replace(adapters=[]))

    def table(self, inv_freq: Tensor) -> Tensor:
        return inv_freq.to("meta")

    def check(self, tensor: Tensor, owner: Any) -> None:
        # A shard is FSDP2's, which a rollout gathers: `sharded_units` refuses the others.
        super().check(local_part(tensor), owner)

    def rows_of(self, whole: Split, rows: slice) -> Split:
        return super().rows_of(whole._replace(adapters=[]), rows)  # slicing a shard would gather it

    def stack(self, groups: Sequence[Sequence[Split]]) -> list[Stacked]:
        return [Stacked(None, [None] * len(group)) for group in groups]

    def tensor(self, tensor: Tensor, owner: Any, dtype: torch.dtype) -> Tensor:
        self.check(tensor, owner)
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
