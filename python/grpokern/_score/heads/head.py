"""The LM head fused with log-softmax and entropy. Logits exist one chunk at a time.

Forward keeps only each row's log-sum-exp and entropy. With those, backward can compute the logits again a slice
of the vocabulary at a time, so it neither copies the whole weight nor rewrites its whole gradient for each chunk.

If the weight is frozen, forward also finds each log-prob's gradient, its slope, and backward only scales that.

The plain case scores one target a row. With `Others`, a row also gives the log-probs of more tokens.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

import _grpokern
from grpokern._base.device import queue_on
from grpokern._score.heads import chunks, fused_head
from grpokern._score.parameters import readable

_SPARE_COLUMNS = 8  # at least one is needed, and 8 keep 16-bit rows aligned


class Others(NamedTuple):
    """The tokens whose log-probs a row gives beside its target's: its likeliest, then its candidates."""

    top_k: int
    candidates: Tensor | None  # ids [rows, k]


def _product(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` in fp32, never rounded to the dtype of the factors."""
    widen: dict[str, Any] = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
    return torch.mm(a, b, **widen) if add_to is None else torch.addmm(add_to, a, b, **widen, out=add_to)


def _factor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # torch has no CPU product with 16-bit factors and an fp32 result.
    return readable(tensor.detach().to(dtype if tensor.is_cuda else torch.float32))


def _weight_factor(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded on the CPU too, as a rollout's is."""
    return _factor(weight.detach().to(dtype), dtype)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float) -> Tensor:
    logits = _product(hidden, weight.T)
    logits = logits if bias is None else logits.add_(bias.detach())
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _cap_slopes(capped: Tensor, cap: float) -> Tensor | None:
    return capped.square().mul_(-1 / cap**2).add_(1) if cap else None


def _empty_outputs(
    hidden: Tensor,
    _weight: Tensor,
    _bias: Tensor | None,
    _targets: Tensor,
    top_k: int,
    candidates: Tensor | None,
    sloped: bool,
    *_: object,
) -> list[Tensor]:
    rows = hidden.shape[0]
    outputs = [hidden.new_empty(rows, dtype=torch.float32) for _ in range(3)]
    if top_k or candidates is not None:
        count = top_k + (0 if candidates is None else candidates.shape[1])
        outputs += [hidden.new_empty(rows, count, dtype=dtype) for dtype in (torch.float32, torch.int64)]
    elif sloped:
        outputs.append(hidden.new_empty(hidden.shape, dtype=torch.float32))
    return outputs


def _other_ids(logits: Tensor, top_k: int, candidates: Tensor | None) -> Tensor:
    parts = [logits.detach().topk(top_k).indices] if top_k else []
    return torch.cat(parts if candidates is None else [*parts, candidates], 1)


def _logprobs_of(ids: Tensor, logits: Tensor, best: Tensor, inv_temperature: float, queue: tuple[int, int]) -> Tensor:
    """Counted down from the likeliest token's, since logit / temperature - lse cancels at a low temperature."""
    highest, lse = (logits.new_empty(len(logits)) for _ in range(2))
    _grpokern.logprob_forward(highest, None, lse, logits, best, inv_temperature, queue)
    return (logits.gather(1, ids) - logits.gather(1, best[:, None])).mul_(inv_temperature).add_(highest[:, None])


@torch.library.custom_op("grpokern::head_forward", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    top_k: int,
    candidates: Tensor | None,
    sloped: bool,
    inv_temperature: float,
    cap: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Each row's log-prob, entropy and log-sum-exp. Then the others' log-probs and ids, or if plain and `sloped`,
    the slopes, times SLOPE_SCALE * temperature."""
    outputs = _empty_outputs(hidden, weight, bias, targets, top_k, candidates, sloped)
    logprob, entropy, lse, *more = outputs
    others, slopes = (more, None) if len(more) != 1 else ([], more[0])
    x, w = _factor(hidden, dtype), _weight_factor(weight, dtype)
    targets = targets.contiguous()
    with queue_on(x.device) as queue, torch.autocast(x.device.type, enabled=False):
        if not others and bias is None and not cap and fused_head.can_fuse(x, w):
            fused_head.forward(outputs, x, w, targets, inv_temperature)
            return outputs
        for at in chunks.of_rows(len(x), len(w) if slopes is None else len(w) * (5 if cap else 3) // 2, x.device):
            logits = _logits(x[at], w, bias, cap)
            _grpokern.logprob_forward(logprob[at], entropy[at], lse[at], logits, targets[at], inv_temperature, queue)
            if others:
                ids = _other_ids(logits, top_k, None if candidates is None else candidates[at])
                best = ids[:, 0].contiguous() if top_k else logits.argmax(1)
                others[0][at], others[1][at] = _logprobs_of(ids, logits, best, inv_temperature, queue), ids
            if slopes is not None:
                through_cap = _cap_slopes(logits, cap)
                d_logits = logits if x.dtype == torch.float32 or cap else torch.empty_like(logits, dtype=x.dtype)
                unit = torch.full_like(lse[at], chunks.SLOPE_SCALE / inv_temperature)
                _grpokern.logprob_backward(
                    d_logits, unit, None, None, lse[at], logits, targets[at], inv_temperature, queue
                )
                slopes[at] = _product(d_logits if through_cap is None else d_logits.mul_(through_cap).to(x.dtype), w)
                del d_logits, through_cap
            del logits  # or two chunks would be alive at once
    return outputs


def _in_tile(ids: Tensor, start: int, spare: int) -> Tensor:
    """Ids outside the tile point at a spare column, of probability 0 and with no weight."""
    return (ids - start).masked_fill_(ids < start, spare).clamp_(max=spare)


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
    other_ids: Tensor | None,
    d_others: Tensor | None,
    inv_temperature: float,
    cap: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The gradients of those of `hidden`, `weight` and `bias` that are `needed`. Plain if `d_others` is None."""
    inputs = hidden, weight, bias
    x = _factor(hidden, dtype)
    d_logprob = d_logprob.masked_fill((targets < 0) | (targets >= len(weight)), torch.nan)
    hits = None
    if other_ids is not None and d_others is not None:
        # Each log-prob gives its gradient times (one-hot - p). The kernel takes their sum for the p, and the one-hots
        # are scattered. Its own goes to the spare column, as it would have the whole sum.
        d_all = torch.cat([d_logprob[:, None], d_others], 1)
        hits = torch.cat([targets[:, None], other_ids], 1), d_all * inv_temperature
        d_logprob, targets = d_all.sum(1), torch.full_like(targets, -1)
    per_row = [None if t is None else t.detach().contiguous() for t in (d_logprob, d_entropy, entropy, lse)]
    if hits is None and bias is None and not cap and fused_head.can_fuse(x, weight):
        with torch.autocast(x.device.type, enabled=False):
            found = fused_head.backward(x, weight, needed, targets.contiguous(), per_row, inv_temperature)
        return [d.to(like.dtype) for d, like in zip(found, (hidden, weight), strict=True) if d is not None]

    d_hidden, d_weight, d_bias = sums = [
        x.new_zeros(x.shape, dtype=torch.float32) if need and x is not None else None
        for x, need in zip(inputs, needed, strict=True)
    ]
    # Squarish tiles of half a chunk at most, since their gradient and the weight's exist beside them.
    width = max(1, math.isqrt(chunks.LOGITS[x.device.type]) // chunks.TILE_ROWS) * chunks.TILE_ROWS - _SPARE_COLUMNS
    row_chunks = chunks.of_rows(len(x), 2 * (min(width, len(weight)) + _SPARE_COLUMNS), x.device)
    with queue_on(x.device) as queue, torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(weight), width):
            words = slice(start, start + width)
            w = pad(_weight_factor(weight[words], dtype), (0, 0, 0, _SPARE_COLUMNS))
            b = None if bias is None else pad(bias[words], (0, _SPARE_COLUMNS))
            spare = len(w) - _SPARE_COLUMNS
            local = _in_tile(targets, start, spare)  # the kernel wants each target inside the tile
            for at in row_chunks:
                chunk: list[Any] = [None if t is None else t[at] for t in per_row]
                logits = _logits(x[at], w, b, cap)
                through_cap = _cap_slopes(logits, cap)
                logits[:, spare:] = -torch.inf
                in_place = x.dtype == torch.float32 or hits is not None or cap
                d_logits = logits if in_place else torch.empty_like(logits, dtype=x.dtype)
                _grpokern.logprob_backward(
                    d_logits, chunk[0], chunk[1], chunk[2], chunk[3], logits, local[at], inv_temperature, queue
                )
                if hits is not None:
                    d_logits.scatter_add_(1, _in_tile(hits[0][at], start, spare), hits[1][at])
                    d_logits[:, spare] = 0  # it might overflow float16
                d_logits = (d_logits if through_cap is None else d_logits.mul_(through_cap)).to(x.dtype)
                if d_hidden is not None:
                    _product(d_logits, w, add_to=d_hidden[at])
                if d_weight is not None:
                    _product(d_logits[:, :spare].T, x[at], add_to=d_weight[words])
                if d_bias is not None:
                    d_bias[words] += d_logits[:, :spare].sum(0, dtype=torch.float32)
                del logits, d_logits, through_cap
    return [d.to(x.dtype) for d, x in zip(sums, inputs, strict=True) if d is not None and x is not None]


def _empty_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needed: list[bool], *_: object
) -> list[Tensor]:
    inputs = hidden, weight, bias
    return [x.new_empty(x.shape) for x, need in zip(inputs, needed, strict=True) if need and x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, _, _, _, ctx.inv_temperature, ctx.cap, ctx.dtype = inputs
    _, entropy, lse, *more = output
    other_ids, slopes = more[1] if len(more) == 2 else None, more[0] if len(more) == 1 else None
    # A copy, so that the caller may change the entropy in place.
    ctx.save_for_backward(*tensors, entropy.detach().clone(), lse, other_ids, slopes)
    ctx.mark_non_differentiable(lse, *([] if slopes is None else [slopes]))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, targets, entropy, lse, other_ids, slopes = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    d_logprob = torch.zeros_like(lse) if d_outputs[0] is None else d_outputs[0]
    if slopes is not None and d_outputs[1] is None and needed == [True, False, False]:
        scales = d_logprob.masked_fill((targets < 0) | (targets >= len(weight)), torch.nan) * ctx.inv_temperature
        gradients = [(slopes * (scales[:, None] / chunks.SLOPE_SCALE)).to(hidden.dtype)]
    else:
        per_row = targets, entropy, lse, d_logprob, d_outputs[1], other_ids, None if other_ids is None else d_outputs[3]
        gradients = _backward(hidden, weight, bias, needed, *per_row, ctx.inv_temperature, ctx.cap, ctx.dtype)
    return *(gradients.pop(0) if need else None for need in needed), *[None] * 7


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)


def linear_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    others: Others | None = None,
    rounded_to: torch.dtype = torch.float32,
    cap: float = 0.0,
) -> tuple[Tensor, ...]:
    """Each row's log-prob of its target, and entropy, under softmax((hidden W^T + bias) / temperature).

    With `others`, then their log-probs and the ids of the likeliest. An fp32 weight is multiplied in the dtype of
    autocast, or else in `rounded_to`. A `cap` other than 0 is a soft one on the logits, before the temperature.
    """
    device = hidden.device.type
    # The op casts for itself, so the gradient of an fp32 weight is not rounded to the autocast dtype.
    dtype = rounded_to if weight.dtype == torch.float32 else weight.dtype
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    top_k, candidates = others or (0, None)
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    sloped = frozen and hidden.requires_grad and torch.is_grad_enabled()
    outputs = _forward(hidden, weight, bias, targets, top_k, candidates, sloped, 1 / temperature, cap, dtype)
    logprob, entropy, _, *more = outputs
    return (logprob, entropy, more[0], more[1][:, :top_k]) if len(more) == 2 else (logprob, entropy)


def wrapped_head(
    head: Callable[[Tensor], Tensor],
    adapter_state: Callable[[], object],
    vocab: int,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    others: Others | None = None,
    cap: float = 0.0,
) -> tuple[Tensor, ...]:
    """`linear_head` for a head that is more than a matrix, such as one with an adapter."""
    state = adapter_state()
    top_k, candidates = others or (0, None)

    def run(hidden: Tensor, targets: Tensor, candidates: Tensor | None) -> tuple[Tensor, ...]:
        if adapter_state() != state:  # backward runs the head again
            raise RuntimeError("lm_head's adapters were switched between score() and backward: call backward first")
        logits = head(hidden).float()
        log_p = (((logits / cap).tanh() * cap if cap else logits) / temperature).log_softmax(-1)
        entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1)
        logprob = log_p.gather(-1, targets[:, None])[:, 0]
        if not top_k and candidates is None:
            return logprob, entropy
        ids = _other_ids(log_p, top_k, candidates)
        return logprob, entropy, log_p.gather(-1, ids), ids[:, :top_k]

    copies = 4  # of a chunk's logits, that autograd holds at once
    row_chunks = chunks.of_rows(len(hidden), copies * vocab, hidden.device) or [slice(0)]
    parts = [
        checkpoint(run, hidden[at], targets[at], None if candidates is None else candidates[at], use_reentrant=False)
        for at in row_chunks
    ]
    return tuple(torch.cat(each) for each in zip(*parts, strict=True))
