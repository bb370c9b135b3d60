"""A 4-bit matrix as the kernels read it, where bitsandbytes keeps it. See gk_quantised in kernels/dense.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokern._libraries import bitsandbytes

_BLOCK, _NESTED_BLOCK = 64, 256


class Quantised(NamedTuple):
    codes: Tensor  # [n, k / 2]
    table: Tensor
    scales: Tensor
    nested_table: Tensor | None = None
    nested_scales: Tensor | None = None
    offset: Tensor | None = None
    first_block: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 2 * self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self._blocks * self.scales.itemsize

    @property
    def _blocks(self) -> int:
        return 2 * self.codes.numel() // _BLOCK

    def rows(self, rows: slice) -> "Quantised":
        first = self.first_block + (rows.start or 0) * self.shape[1] // _BLOCK
        return self._replace(codes=self.codes[rows], first_block=first)

    def plain_scales(self) -> Tensor:
        scales = self.scales
        if self.nested_table is not None and self.nested_scales is not None and self.offset is not None:
            factors = self.nested_scales.repeat_interleave(_NESTED_BLOCK)[: len(scales)]
            scales = self.nested_table[scales.long()] * factors + self.offset
        return scales[self.first_block : self.first_block + self._blocks]


def stacked(parts: Sequence[Quantised]) -> Quantised:
    """A copy, for small matrices with one table."""
    return Quantised(torch.cat([x.codes for x in parts]), parts[0].table, torch.cat([x.plain_scales() for x in parts]))


def why_unreadable(module: Any) -> str | None:
    """Of a 4-bit layer, with {} for its name."""
    if not bitsandbytes.is_stock_4bit(module):
        return "the forward of bitsandbytes' 4-bit layer was replaced"
    if (state := bitsandbytes.state_of(module)) is None:
        return "{} is not quantised yet, which bitsandbytes does when it is moved to a device"
    if bitsandbytes.is_repacked(state):
        return "bitsandbytes' own forward has repacked {} for this CPU"
    if state.blocksize != _BLOCK or (state.nested and state.state2.blocksize != _NESTED_BLOCK):
        return f"{{}} has blocks of {state.blocksize} weights, not {_BLOCK} (nested by {_NESTED_BLOCK})"
    if module.in_features % _BLOCK:
        return f"{{}} has {module.in_features} inputs, which is no multiple of {_BLOCK}"
    if hasattr(module.weight, "placements") or 2 * module.weight.nbytes != module.in_features * module.out_features:
        return "{} is both quantised and sharded"
    return None


def read_quantised(module: Any) -> Quantised:
    state = bitsandbytes.state_of(module)
    codes = module.weight.data.as_subclass(Tensor).view(-1).view(torch.uint8).view(module.out_features, -1)
    if not state.nested:
        return Quantised(codes, _floats(state.code, codes), _floats(state.absmax, codes))
    nested = (_floats(x, codes) for x in (state.state2.code, state.state2.absmax, state.offset))
    return Quantised(codes, _floats(state.code, codes), state.absmax, *nested)  # type: ignore[arg-type]


def _floats(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.device, torch.float32).view(-1)
