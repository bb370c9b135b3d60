"""The LM head fused with log-softmax and entropy. Logits exist one chunk of rows at a time.

Forward keeps only each row's log-sum-exp and entropy; backward computes the chunk's logits again.
"""

import math
from collections.abc import Callable
from typing import Any

import _grpokern
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpokern._device import queue_on

# Logits in a chunk. Each chunk reads and writes the whole fp32 weight gradient, which a GPU hides behind
# the products from about 2,000 rows on: 1.5 GiB is 2,650 rows of a 152k vocabulary.
_CHUNK_LOGITS = {"cuda": 3 << 27, "cpu": 1 << 25}
_TILE_ROWS = 128  # chunks are whole tiles of a matrix product where they can be


def _chunks(rows: int, vocab: int, device: torch.device) -> list[slice]:
    most = max(1, _CHUNK_LOGITS[device.type] // vocab)
    even = math.ceil(rows / math.ceil(rows / most)) if rows else 1
    size = min(most, math.ceil(even / _TILE_ROWS) * _TILE_ROWS)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _product(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` in fp32, never rounded to the dtype of the factors."""
    widen: dict[str, Any] = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
    return torch.mm(a, b, **widen) if add_to is None else torch.addmm(add_to, a, b, **widen, out=add_to)


def _factors(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not hidden.is_cuda:  # torch has no CPU product with 16-bit factors and an fp32 result
        dtype = torch.float32
    return hidden.detach().to(dtype), weight.detach().to(dtype)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = _product(hidden, weight.T)
    return logits if bias is None else logits.add_(bias.detach())


def _empty_outputs(hidden: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    logprob, entropy, lse = (hidden.new_empty(hidden.shape[0], dtype=torch.float32) for _ in range(3))
    return logprob, entropy, lse


@torch.library.custom_op("grpokern::head_forward", mutates_args=())
def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, inv_temperature: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    logprob, entropy, lse = _empty_outputs(hidden)
    x, w = _factors(hidden, weight, dtype)
    targets = targets.contiguous()
    with queue_on(x.device) as queue, torch.autocast(x.device.type, enabled=False):
        for at in _chunks(len(x), len(w), x.device):
            logits = _logits(x[at], w, bias)
            _grpokern.logprob_forward(logprob[at], entropy[at], lse[at], logits, targets[at], inv_temperature, queue)
            del logits  # or two chunks would be alive at once
    return logprob, entropy, lse


@torch.library.custom_op("grpokern::head_backward", mutates_args=())
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    needed: list[bool],
    targets: Tensor,
    entropy: Tensor,
    lse: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor | None,
    inv_temperature: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The gradients of those of `hidden`, `weight` and `bias` that are `needed`."""
    inputs = hidden, weight, bias
    d_hidden, d_weight, d_bias = sums = [
        x.new_zeros(x.shape, dtype=torch.float32) if need and x is not None else None
        for x, need in zip(inputs, needed, strict=True)
    ]
    x, w = _factors(hidden, weight, dtype)
    per_row = [None if t is None else t.detach().contiguous() for t in (d_logprob, d_entropy, entropy, lse, targets)]
    with queue_on(x.device) as queue, torch.autocast(x.device.type, enabled=False):
        for at in _chunks(len(x), len(w), x.device):
            chunk: list[Any] = [None if t is None else t[at] for t in per_row]
            logits = _logits(x[at], w, bias)
            d_logits = logits if x.dtype == torch.float32 else torch.empty_like(logits, dtype=x.dtype)
            _grpokern.logprob_backward(
                d_logits, chunk[0], chunk[1], chunk[2], chunk[3], logits, chunk[4], inv_temperature, queue
            )
            if d_hidden is not None:
                d_hidden[at] = _product(d_logits, w)
            if d_weight is not None:
                _product(d_logits.T, x[at], add_to=d_weight)
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del logits, d_logits
    return [d.to(x.dtype) for d, x in zip(sums, inputs, strict=True) if d is not None and x is not None]


def _empty_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needed: list[bool], *_: object
) -> list[Tensor]:
    inputs = hidden, weight, bias
    return [x.new_empty(x.shape) for x, need in zip(inputs, needed, strict=True) if need and x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.inv_temperature, ctx.dtype = inputs
    _, entropy, lse = output
    # A copy, so that the caller may change the entropy in place.
    ctx.save_for_backward(*tensors, entropy.detach().clone(), lse)
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_logprob: Tensor | None, d_entropy: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, targets, entropy, lse = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    if d_logprob is None:
        d_logprob = torch.zeros_like(lse)
    gradients = _backward(
        hidden, weight, bias, needed, targets, entropy, lse, d_logprob, d_entropy, ctx.inv_temperature, ctx.dtype
    )
    return *(gradients.pop(0) if need else None for need in needed), None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)


def linear_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its target, and entropy, under softmax((hidden W^T + bias) / temperature)."""
    device = hidden.device.type
    # The op casts for itself, so the gradient of an fp32 weight is not rounded to the autocast dtype.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    logprob, entropy, _ = _forward(hidden, weight, bias, targets, 1 / temperature, dtype)
    return logprob, entropy


def wrapped_head(
    head: Callable[[Tensor], Tensor], vocab: int, hidden: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """`linear_head` for a head that is more than a matrix, such as one with an adapter."""

    def run(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (head(hidden).float() / temperature).log_softmax(-1)
        entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1)
        return log_p.gather(-1, targets[:, None])[:, 0], entropy

    copies = 4  # of a chunk's logits, that autograd holds at once
    chunks = _chunks(len(hidden), copies * vocab, hidden.device) or [slice(0)]
    parts = [checkpoint(run, hidden[at], targets[at], use_reentrant=False) for at in chunks]
    return torch.cat([logprob for logprob, _ in parts]), torch.cat([entropy for _, entropy in parts])
