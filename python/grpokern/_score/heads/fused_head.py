"""The head where the back end finishes its own products, so that no logit reaches memory."""

from typing import Any

import torch
from torch import Tensor

import _grpokern
from grpokern._base.device import queue_of
from grpokern._score.heads import chunks
from grpokern._score.parameters import readable

_NARROWEST_SLICE = 1024  # words. Any fewer, and rewriting the hidden states' gradient for each would show


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    """`weight` may have any dtype."""
    if (
        not x.is_cuda
        or x.dtype == torch.float32
        or x.shape[1] % _grpokern.WIDTH_STEP
        or len(weight) % _grpokern.WIDTH_STEP
    ):
        return False
    return _grpokern.head_scratch(x, x.new_empty(_grpokern.WIDTH_STEP, x.shape[1]), queue_of(x.device)) > 0


def forward(outputs: list[Tensor], x: Tensor, w: Tensor, targets: Tensor, inv_temperature: float) -> None:
    """Fills in the log-probs, entropies and log-sum-exps, and the slopes if there is a fourth output."""
    queue, w = queue_of(x.device), readable(w)
    row_bytes = _grpokern.head_scratch(x, w, queue)
    logprob, entropy, lse, *more = outputs
    factors = torch.empty_like(lse) if more else None
    for at in chunks.of_rows(len(x), (row_bytes + 2 * len(w) * len(more)) // 4, x.device, tile=256):
        rows = x[at]
        scratch = x.new_empty(len(rows) * row_bytes, dtype=torch.uint8)
        d_logits, scales = (None, None) if factors is None else (x.new_empty(len(rows), len(w)), factors[at])
        written = logprob[at], entropy[at], lse[at], d_logits, scales
        _grpokern.head_forward(*written, rows, w, targets[at], inv_temperature, chunks.SLOPE_SCALE, scratch, queue)
        if d_logits is not None:
            torch.mm(d_logits, w, out_dtype=torch.float32, out=more[0][at])
        del scratch, d_logits, written  # or two chunks would be alive at once
    if factors is not None:
        more[0] *= factors[:, None]


def backward(
    x: Tensor, weight: Tensor, needed: list[bool], targets: Tensor, per_row: list[Any], inv_temperature: float
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x`, in fp32, and of `weight`. A slice of the words takes all rows, so each is written once."""
    queue, vocab = queue_of(x.device), len(weight)
    d_x = x.new_zeros(x.shape, dtype=torch.float32) if needed[0] else None
    d_weight = (
        x.new_empty(weight.shape, dtype=x.dtype if weight.dtype == x.dtype else torch.float32) if needed[1] else None
    )
    width = max(_NARROWEST_SLICE, chunks.LOGITS["cuda"] // len(x) // 256 * 256)
    for start in range(0, vocab, width):
        w = readable(weight[start : start + width].detach().to(x.dtype))
        d_logits = x.new_empty(len(x), len(w))
        d_logprob, d_entropy, entropy, lse = per_row
        _grpokern.head_backward(
            d_logits, d_logprob, d_entropy, entropy, lse, x, w, targets, start, vocab, inv_temperature, queue
        )
        if d_x is not None:
            torch.addmm(d_x, d_logits, w, out_dtype=torch.float32, out=d_x)
        if d_weight is not None:
            torch.mm(d_logits.T, x, out_dtype=d_weight.dtype, out=d_weight[start : start + width])
        del d_logits
    return d_x, d_weight
