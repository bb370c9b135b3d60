"""The bytes and FLOPs of each op of a decode step, counted from shapes and from the engine's plan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from _grpokern import HELD_UPDATES, SUM_TILE
from grpokern._models.quantised import Quantised
from grpokern._models.weights import Attention, Delta, Experts, Projection, Weights
from grpokern._rollout.result import Rollout

_FP32 = 4


@dataclass(frozen=True)
class Cost:
    minimum: float = 0  # bytes that any engine must touch: weights, and live KV with a prompt once
    extra: float = 0  # bytes beyond those: activations, logits and prompts read again
    flops: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.minimum + other.minimum, self.extra + other.extra, self.flops + other.flops)


class _Keys(NamedTuple):
    cached: float
    read_again: float
    attended: float  # summed over the rows


def step_costs(
    weights: Weights,
    prompt_lengths: Sequence[int],
    n: int,
    own: float,
    norms: int = 0,
    head_sums: bool = True,
    prompt_keys: tuple[int, int] | None = None,
    touched: float = 0,
) -> dict[str, Cost]:
    """For `n` rows of each prompt that hold `own` keys of their own.

    The embedding does the first norm, `norms` others are ops of their own, and the products before the rest do theirs.
    With `head_sums`, the head sums its tiles of logits, and a plain draw reads those sums and one tile.
    `prompt_keys` is how many the cache holds, where equal prompts are one, and how many the engine's plan reads for a
    KV head. With None, each prompt is held and read once.
    `touched` is how many of a layer's experts a step reads, on average.
    """
    rows, size = len(prompt_lengths) * n, weights.dtype.itemsize
    vocab, width = len(weights.embedding), weights.embedding.shape[1]
    residual, hidden = rows * width * _FP32, rows * width * size
    shared = sum(length - 1 for length in prompt_lengths)  # a prompt's last token is each row's first own key
    held, read = prompt_keys or (shared, shared)
    keys = _Keys(held + rows * own, read - held, n * shared + rows * own)
    gain = weights.final_norm.gain.nbytes

    costs: dict[str, Cost] = defaultdict(Cost)
    costs["embed"] = Cost(rows * weights.embedding[0].nbytes + gain, residual + hidden, 4 * rows * width)
    costs["norm"] = Cost(norms * gain, norms * (residual + hidden), norms * 4 * rows * width)
    fused = max(0, len(weights.layers) - norms / 2)
    costs["o"] = costs["down"] = Cost(fused * gain, fused * hidden)
    if inputs := weights.layer_inputs:
        costs["token_gate"] = _product(inputs.projection, rows, size) + Cost(rows * inputs.table[0].nbytes)
    for layer in weights.layers:
        mixer, mlp = layer.mixer, layer.mlp
        if gate := layer.token_gate:
            costs["token_gate"] += _product(gate.inputs, rows, size) + _product(gate.output, rows, size)
        costs["qkv"] += _product(mixer.block.inputs, rows, size)
        if isinstance(mixer, Delta):
            costs["delta"] += _delta(mixer, rows, size)
        else:
            costs["attention"] += _attention(mixer, _within(keys, mixer.window, prompt_lengths, n, own), rows, size)
        # It reads and writes the residual, unless a norm follows.
        costs["o"] += _product(mixer.block.output, rows, size if mixer.block.after else 2 * _FP32)
        if mlp.inputs.matrices:
            costs["gate_up"] += _product(mlp.inputs, rows, size / 2)  # SwiGLU halves the output
            costs["down"] += _product(mlp.output, rows, size if mlp.after or layer.experts else 2 * _FP32)
        if layer.experts:
            costs["route"] += _product(layer.experts.router, rows, size)
            costs["experts"] += _experts(layer.experts, rows, size, touched)
    sums = 2 * -(-vocab // SUM_TILE) * head_sums
    read = sums + SUM_TILE if head_sums else vocab
    costs["head"] = _product(weights.head, rows, _FP32) + Cost(extra=rows * sums * _FP32)
    costs["sample"] = Cost(0, rows * read * _FP32, 4 * rows * read)
    return dict(costs)


def _bytes(*tensors: Tensor | Quantised | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _product(projection: Projection, rows: int, output_size: float) -> Cost:
    """The input is read once and the output written once; what blocks read again comes from L2."""
    matrices, lowering = projection.matrices, projection.lowering
    size, inputs = getattr(matrices[0].weight, "itemsize", 2), matrices[0].weight.shape[1]
    factors = [x for x in (lowering, *(m.weight for m in matrices), *(m.adapter for m in matrices)) if x is not None]
    extra = inputs * size + sum(m.weight.shape[0] for m in matrices) * output_size
    if lowering is not None:
        extra += (inputs + 2 * len(lowering)) * size
    return Cost(
        _bytes(*factors, *(m.bias for m in matrices)), rows * extra, 2 * rows * sum(prod(x.shape) for x in factors)
    )


def _experts(experts: Experts, rows: int, size: int, touched: float) -> Cost:
    one = _bytes(*experts.inputs, *experts.output) / experts.number
    pairs, width = rows * experts.top_k, experts.output.weights.shape[1]
    return Cost(
        touched * one, pairs * (3 * width + 2 * experts.inner) * size + 2 * rows * width * _FP32, 2 * pairs * one / size
    )


def experts_touched(rollout: Rollout) -> float:
    """Of rows that ran together to the same length. 0 if the model has no experts."""
    if rollout.experts is None:
        return 0
    steps = len(rollout.completion_ids[0])
    by_step = torch.cat([row[-steps:] for row in rollout.experts], 2).sort().values
    return 1 + (by_step.diff() != 0).sum(2).float().mean().item()


def _delta(delta: Delta, rows: int, size: int) -> Cost:
    """Any engine must read the state. A GPU writes it only now and then."""
    state = rows * delta.value_heads * delta.head_dim**2
    past = rows * delta.value_heads * 3 * (delta.taps.shape[-1] - 1) * delta.head_dim
    writes = 1 / HELD_UPDATES if delta.taps.is_cuda else 1
    activations = rows * (len(delta.taps) + 2 * delta.value_heads * delta.head_dim)
    return Cost(state * _FP32 + _bytes(delta.taps), (writes * state + 2 * past) * _FP32 + activations * size, 7 * state)


def _within(keys: _Keys, window: int, prompt_lengths: Sequence[int], n: int, own: float) -> _Keys:
    """Those that a window leaves, if prompts lose alike wherever they are shared."""
    if not window:
        return keys
    rows, seen = len(prompt_lengths) * n, min(own, window)
    shared = sum(min(length - 1, window - seen) for length in prompt_lengths)
    share = shared / max(1, sum(length - 1 for length in prompt_lengths))
    return _Keys(share * (keys.cached - rows * own) + rows * seen, share * keys.read_again, n * shared + rows * seen)


def _attention(attention: Attention, keys: _Keys, rows: int, size: int) -> Cost:
    head = attention.head_dim * size
    key = 2 * attention.kv_heads * head
    return Cost(
        minimum=keys.cached * key + _bytes(*(norm.gain for norm in (attention.q_norm, attention.k_norm) if norm)),
        extra=keys.read_again * key + rows * (2 * attention.q_heads * head + key),
        flops=4 * attention.q_heads * attention.head_dim * keys.attended,
    )
