"""Picks rows of a tensor by indices that the host knows in advance."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokern._base.device import upload

Indices = NDArray[np.int64]
BLANK = -1  # as a source: a row of zeros


class Gather:
    """Row `i` of the result is row `sources[i]` of a tensor of `size` rows.

    Backward is a gather too. Only rows that were picked twice or more need a sum, and that is taken in fp32, where
    `index_select` would round a parent's gradient to 16 bits once for each child.
    """

    def __init__(self, sources: Indices, size: int, device: torch.device) -> None:
        self._is_identity = np.array_equal(sources, np.arange(size))
        if self._is_identity:
            return
        picks = np.flatnonzero(sources != BLANK)
        counts = np.bincount(sources[picks], minlength=size)
        readers = np.zeros(size, np.int64)
        readers[sources[picks]] = picks
        shared = np.flatnonzero(counts > 1)
        copies = picks[counts[sources[picks]] > 1]
        forward = sources.clip(0), np.flatnonzero(sources == BLANK)
        backward = readers, np.flatnonzero(counts == 0), shared, copies, np.searchsorted(shared, sources[copies])
        parts = forward + backward
        uploaded = upload(torch.from_numpy(np.concatenate(parts)), device).split([part.size for part in parts])
        self.sources, self.blanks, self.readers, self.unread, self.shared, self.copies, self.copy_of = uploaded

    def __call__(self, x: Tensor) -> Tensor:
        picked: Tensor = x if self._is_identity else _Gather.apply(x, self)
        return picked


def _pick(x: Tensor, rows: Tensor, blanks: Tensor) -> Tensor:
    picked = x.index_select(0, rows)
    return picked.index_fill_(0, blanks, 0) if len(blanks) else picked


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Gather) -> Tensor:
        ctx.plan = plan
        return _pick(x, plan.sources, plan.blanks)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        plan: Gather = ctx.plan
        grad = grad.contiguous()
        result = _pick(grad, plan.readers, plan.unread)
        if len(plan.shared):
            terms = grad.index_select(0, plan.copies).to(torch.promote_types(grad.dtype, torch.float32))
            sums = terms.new_zeros(len(plan.shared), *grad.shape[1:]).index_add_(0, plan.copy_of, terms)
            result.index_copy_(0, plan.shared, sums.to(grad.dtype))
        return result, None
