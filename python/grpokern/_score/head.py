"""The LM head fused with log-softmax and entropy. Logits exist one chunk at a time.

Forward keeps only each row's log-sum-exp and entropy. With those, backward can compute the logits again a slice
of the vocabulary at a time, so it neither copies the whole weight nor rewrites its whole gradient for each chunk.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

import _grpokern
from grpokern._base.device import queue_on

# Logits in a chunk of the forward pass. On a GPU that is 512 MiB: 883 rows of a 152k vocabulary.
_CHUNK_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 25}
_SPARE_COLUMNS = 8  # at least one is needed, and 8 keep 16-bit rows aligned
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


def _factor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # torch has no CPU product with 16-bit factors and an fp32 result.
    return tensor.detach().to(dtype if tensor.is_cuda else torch.float32)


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
    x, w = _factor(hidden, dtype), _factor(weight, dtype)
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
    x = _factor(hidden, dtype)
    d_logprob = d_logprob.masked_fill((targets < 0) | (targets >= len(weight)), torch.nan)
    per_row = [None if t is None else t.detach().contiguous() for t in (d_logprob, d_entropy, entropy, lse)]
    # Squarish tiles of half a chunk at most, since their gradient and the weight's exist beside them.
    width = max(1, math.isqrt(_CHUNK_LOGITS[x.device.type]) // _TILE_ROWS) * _TILE_ROWS - _SPARE_COLUMNS
    row_chunks = _chunks(len(x), 2 * (min(width, len(weight)) + _SPARE_COLUMNS), x.device)
    with queue_on(x.device) as queue, torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(weight), width):
            words = slice(start, start + width)
            # The kernel wants each target inside the tile: the others point at a spare column of probability 0.
            w = pad(_factor(weight[words], dtype), (0, 0, 0, _SPARE_COLUMNS))
            b = None if bias is None else pad(bias[words], (0, _SPARE_COLUMNS))
            spare = len(w) - _SPARE_COLUMNS
            local = (targets - start).masked_fill_(targets < start, spare).clamp_(max=spare)
            for at in row_chunks:
                chunk: list[Any] = [None if t is None else t[at] for t in per_row]
                logits = _logits(x[at], w, b)
                logits[:, spare:] = -torch.inf
                d_logits = logits if x.dtype == torch.float32 else torch.empty_like(logits, dtype=x.dtype)
                _grpokern.logprob_backward(
                    d_logits, chunk[0], chunk[1], chunk[2], chunk[3], logits, local[at], inv_temperature, queue
                )
                if d_hidden is not None:
                    _product(d_logits, w, add_to=d_hidden[at])
                if d_weight is not None:
                    _product(d_logits[:, :spare].T, x[at], add_to=d_weight[words])
                if d_bias is not None:
                    d_bias[words] += d_logits[:, :spare].sum(0, dtype=torch.float32)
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
    head: Callable[[Tensor], Tensor],
    adapter_state: Callable[[], object],
    vocab: int,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """`linear_head` for a head that is more than a matrix, such as one with an adapter."""

    state = adapter_state()

    def run(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if adapter_state() != state:  # backward runs the head again
            raise RuntimeError("lm_head's adapters were switched between score() and backward: call backward first")
        log_p = (head(hidden).float() / temperature).log_softmax(-1)
        entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1)
        return log_p.gather(-1, targets[:, None])[:, 0], entropy

    copies = 4  # of a chunk's logits, that autograd holds at once
    chunks = _chunks(len(hidden), copies * vocab, hidden.device) or [slice(0)]
    parts = [checkpoint(run, hidden[at], targets[at], use_reentrant=False) for at in chunks]
    return torch.cat([logprob for logprob, _ in parts]), torch.cat([entropy for _, entropy in parts])
