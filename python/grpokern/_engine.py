"""One call of the C rollout engine, on checked arguments."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import _grpokern
from grpokern._device import queue_on
from grpokern._spelling import Packed
from grpokern._weights import Weights

_DRAW = np.dtype([("token", np.int32), ("logprob", np.float32)])


class Sampling(NamedTuple):
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    min_new_tokens: int
    max_new_tokens: int


class Sample(NamedTuple):
    draws: NDArray[np.void]  # of token and logprob
    truncated: bool


def run(
    weights: Weights,
    rows: Sequence[tuple[int, ...]],
    sampling: Sampling,
    eos: Sequence[int],
    stops: Packed,
    spellings: Packed,
    kv_cache_bytes: int | None,
    progress: Callable[[int], object] | None,
) -> tuple[list[Sample], dict[str, int]]:
    """One sample for each row's prompt. Equal prompts share their pages, wherever they stand."""
    device = weights.embedding.device
    counts = Counter(rows)
    ids = np.fromiter(chain.from_iterable(counts), np.int32)
    ends = np.cumsum([len(prompt) for prompt in counts], dtype=np.int32)

    def allocate(size: int) -> torch.Tensor | None:
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError if device.type == "cuda" else RuntimeError:
            return None

    with queue_on(device) as queue:
        samples, counters = _grpokern.rollout(
            *(weights, (ids, ends), np.fromiter(counts.values(), np.int32), sampling),
            *(np.array(eos, np.int32), stops, spellings),
            *(kv_cache_bytes or _spare_bytes(device), kv_cache_bytes is not None, allocate, progress, queue),
        )
    place = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    ordered = []
    for prompt in rows:
        draws, truncated = samples[place[prompt]]
        place[prompt] += 1
        ordered.append(Sample(np.frombuffer(draws, _DRAW), truncated))
    return ordered, counters


def _spare_bytes(device: torch.device) -> int:
    """The most that a growing cache may take, leaving room for scratch and for others."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return int(0.8 * (torch.cuda.mem_get_info(device)[0] + cached))
