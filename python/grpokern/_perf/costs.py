"""The bytes and FLOPs of each op of a decode step, counted from shapes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpokern._models.weights import Projection, Weights

_FP32 = 4
_SUM_TILE = 128  # GK_SUM_TILE
# These follow csrc/engine/batch.c: each row reads a short prompt, and each tile of queries a long one.
_SHORT_PROMPT = 256
_TILE_QUERIES, _NARROW_QUERIES, _NARROW_KEYS = 64, 16, 2560


@dataclass(frozen=True)
class Cost:
    minimum: float = 0  # bytes that any engine must touch: weights, and live KV with a prompt once
    extra: float = 0  # bytes beyond those: activations, logits and prompts read again
    flops: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.minimum + other.minimum, self.extra + other.extra, self.flops + other.flops)


def step_costs(
    weights: Weights, prompt_lengths: Sequence[int], n: int, own: float, norms: int = 0, head_sums: bool = True
) -> dict[str, Cost]:
    """For `n` rows of each prompt that hold `own` keys of their own.

    The embedding does the first norm, `norms` others are ops of their own, and the products before the rest do theirs.
    With `head_sums`, the head sums its tiles of logits, and a plain draw reads those sums and one tile.
    """
    rows, size = len(prompt_lengths) * n, weights.dtype.itemsize
    vocab, width = len(weights.head.matrices[0].weight), weights.embedding.shape[1]
    residual, hidden = rows * width * _FP32, rows * width * size
    attention = _attention(weights, prompt_lengths, n, own)
    gain = weights.final_gain.nbytes

    costs: dict[str, Cost] = defaultdict(Cost)
    costs["embed"] = Cost(rows * weights.embedding[0].nbytes + gain, residual + hidden, 4 * rows * width)
    costs["norm"] = Cost(norms * gain, norms * (residual + hidden), norms * 4 * rows * width)
    fused = max(0, len(weights.layers) - norms / 2)
    costs["o"] = costs["down"] = Cost(fused * gain, fused * hidden)
    for layer in weights.layers:
        costs["qkv"] += _product(layer.qkv, rows, size)
        costs["attention"] += attention + Cost(_bytes(layer.q_gain, layer.k_gain))
        costs["o"] += _product(layer.o, rows, 2 * _FP32)  # it reads and writes the residual
        costs["gate_up"] += _product(layer.gate_up, rows, size / 2)  # SwiGLU halves the output
        costs["down"] += _product(layer.down, rows, 2 * _FP32)
    sums = 2 * -(-vocab // _SUM_TILE) * head_sums
    read = sums + _SUM_TILE if head_sums else vocab
    costs["head"] = _product(weights.head, rows, _FP32) + Cost(extra=rows * sums * _FP32)
    costs["sample"] = Cost(0, rows * read * _FP32, 4 * rows * read)
    return dict(costs)


def _bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _product(projection: Projection, rows: int, output_size: float) -> Cost:
    """The input is read once and the output written once; what blocks read again comes from L2."""
    matrices, lowering = projection.matrices, projection.lowering
    size, inputs = matrices[0].weight.itemsize, matrices[0].weight.shape[1]
    multiplied = _bytes(lowering, *(m.weight for m in matrices), *(m.adapter for m in matrices))
    extra = inputs * size + sum(len(m.weight) for m in matrices) * output_size
    if lowering is not None:
        extra += (inputs + 2 * len(lowering)) * size
    return Cost(multiplied + _bytes(*(m.bias for m in matrices)), rows * extra, 2 * rows * multiplied / size)


def _attention(weights: Weights, prompt_lengths: Sequence[int], n: int, own: float) -> Cost:
    head = weights.head_dim * weights.dtype.itemsize
    key, rows = 2 * weights.kv_heads * head, len(prompt_lengths) * n
    shared = [length - 1 for length in prompt_lengths]  # a prompt's last token is each row's first own key
    group = weights.q_heads // weights.kv_heads
    narrow, tiles = (-(-n // max(1, queries // group)) for queries in (_NARROW_QUERIES, _TILE_QUERIES))
    if weights.embedding.is_cuda:
        processors = torch.cuda.get_device_properties(weights.embedding.device).multi_processor_count
        long = sum(keys for keys in shared if keys > _SHORT_PROMPT)
        tiles = narrow if long * narrow * weights.kv_heads < _NARROW_KEYS * processors else tiles
    again = sum(keys * ((n if keys <= _SHORT_PROMPT else tiles) - 1) for keys in shared)
    return Cost(
        minimum=(sum(shared) + rows * own) * key,
        extra=again * key + rows * (2 * weights.q_heads * head + key),
        flops=4 * weights.q_heads * weights.head_dim * (n * sum(shared) + rows * own),
    )
