"""A layer's parameters as `_grpokern.run_layer` takes them, and room for their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpokern._libraries.bitsandbytes import is_linear_4bit
from grpokern._libraries.torch import member
from grpokern._models.description import Attention, Norm, shape_of
from grpokern._models.quantised import Quantised, read_quantised
from grpokern._models.trained import Matrix, TrainedBlock, TrainedLayer

_ALIGNMENT = 16  # bytes
_NARROW = 2048  # hidden size


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that is dense and aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Parameters:
    """`description` names each of `tensors` by its place. What must be converted first goes through autograd."""

    def __init__(self, layer: TrainedLayer, index: int, dtype: torch.dtype, rope: tuple[Tensor | None, float]) -> None:
        self.tensors: list[Tensor] = []
        self.siblings: list[list[int]] = []  # the places of weights that share an input
        self.has_dropout = False
        self._dtypes = dtype, torch.float32
        self.heads: tuple[int, int, int] | None = None
        attention = self._attention(layer, layer.attention, rope) if layer.attention else None
        if layer.mlp is None:
            self.description: tuple[object, ...] = index, attention, None, False, False
            return
        # Frozen weights mean that memory is short. But a narrow model's product can't hide writing it again.
        down = layer.mlp.output[0]
        keeps_mixed = member(down, "weight").requires_grad or shape_of(down)[0] < _NARROW
        self.description = index, attention, self._block(layer.mlp), layer.gelu, keeps_mixed

    def _attention(
        self, layer: TrainedLayer, trained: TrainedBlock, rope: tuple[Tensor | None, float]
    ) -> tuple[Any, ...]:
        described, block = layer.described.mixer, self._block(trained)
        assert isinstance(described, Attention)
        q_width = shape_of(trained.output[0])[1]
        kv_width = (sum(shape_of(linear)[0] for linear, _ in trained.inputs) - (q_width << described.gated)) // 2
        self.heads = q_width // described.head_dim, kv_width // described.head_dim, described.head_dim
        norms = map(self._norm, layer.head_norms or (None, None))
        return block, *self.heads, described.scale, *norms, *rope, described.gated

    def _norm(self, norm: Norm | None) -> tuple[int, float, bool] | None:
        return (self._place(member(norm.module, "weight")), norm.eps, norm.from_one) if norm else None

    def _place(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return -1
        tensors = self.tensors
        tensors.append(readable(tensor if tensor.dtype in self._dtypes else tensor.float()))
        return len(tensors) - 1

    def _block(self, block: TrainedBlock) -> tuple[Any, ...]:
        inputs = tuple(map(self._matrix, block.inputs))
        if places := [weight for weight, _, _ in inputs if isinstance(weight, int)]:
            self.siblings.append(places)
        return (
            self._norm(block.norm),
            inputs,
            (self._matrix(block.output),),
            block.residual_scale,
            self._norm(block.after),
        )

    def _matrix(self, matrix: Matrix) -> tuple[int | Quantised, int, tuple[Any, ...]]:
        linear, terms = matrix
        bias, adapters = member(linear, "bias"), []
        for a, b, scale, dropout in terms:
            adapters.append((self._place(member(a, "weight")), self._place(member(b, "weight")), scale, dropout))
            self.has_dropout |= dropout > 0
            if (added := member(b, "bias")) is not None:
                bias = scale * added if bias is None else bias + scale * added
        weight = read_quantised(linear) if is_linear_4bit(linear) else self._place(member(linear, "weight"))
        return weight, self._place(bias), tuple(adapters)


def empty_gradients(
    tensors: Sequence[Tensor], needed: Sequence[bool], siblings: Sequence[Sequence[int]]
) -> tuple[Tensor | None, ...]:
    """Those of siblings lie end to end, so that one product writes them."""
    found: list[Tensor | None] = [None] * len(tensors)
    for places in siblings:
        first = tensors[places[0]]
        if all(needed[place] and tensors[place].dtype == first.dtype for place in places):
            rows = [tensors[place].shape[0] for place in places]
            for place, part in zip(
                places, first.new_empty(sum(rows), first.shape[1]).split_with_sizes(rows), strict=True
            ):
                found[place] = part
    return tuple(
        [
            torch.empty_like(x) if need and made is None else made
            for x, need, made in zip(tensors, needed, found, strict=True)
        ]
    )
