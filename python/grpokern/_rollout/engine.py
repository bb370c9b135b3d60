"""One call of the C rollout engine, for `generate` and for the hook in HF's."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

import _grpokern
from grpokern._base.checks import MAX_NEW_TOKENS, integer, number
from grpokern._base.device import available_bytes, queue_on
from grpokern._models.decoder import check_positions, describe
from grpokern._models.sharding import gathered
from grpokern._models.weights import Weights, read_weights
from grpokern._rollout.spelling import pack, spellings
from grpokern._rollout.storage import held_in_place
from grpokern._rollout.tuned import stored_table

TINY = 1e-30  # it and its inverse fit in fp32
_DRAW = np.dtype([("token", np.int32), ("logprob", np.float32)])

# Called while a decode step is issued, with the fields of kernels.h's gk_event.
Observer = Callable[[str | None, str | None, int, int, int], object]
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
# The number that keys the first row's noise, so that a rank draws its share of one large call's samples.
first_row: ContextVar[int] = ContextVar("first_row", default=0)


class Sampling(NamedTuple):
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    min_new_tokens: int
    max_new_tokens: int


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    padding: tuple[int, ...] = ()  # masked-out ids, which HF's repetition penalty counts


class Endings(NamedTuple):
    eos: list[int]
    stops: list[bytes]
    tokenizer: PreTrainedTokenizerBase | None  # needed if there are stops


class Sample(NamedTuple):
    draws: NDArray[np.void]  # of token and logprob
    truncated: bool


def check_sampling(
    seed: int | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
    min_new_tokens: int,
    max_new_tokens: int,
) -> Sampling:
    max_new_tokens = integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    temperature = number("temperature", temperature, 0, 1 / TINY)
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    return Sampling(
        seed=integer("seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64),
        temperature=temperature if temperature >= TINY else 0.0,
        top_k=integer("top_k", top_k, 0, (1 << 31) - 1),
        top_p=number("top_p", top_p, TINY, 1),
        min_p=number("min_p", min_p, 0, 1),
        repetition_penalty=number("repetition_penalty", repetition_penalty, TINY, 1 / TINY),
        min_new_tokens=integer("min_new_tokens", min_new_tokens, 0, max_new_tokens),
        max_new_tokens=max_new_tokens,
    )


def check_stops(stop: str | Iterable[str]) -> list[bytes]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
    if "" in stops:
        raise ValueError("stop holds an empty string")
    return [text.encode() for text in stops]


def run(
    model: torch.nn.Module,
    rows: Sequence[Prompt],
    sampling: Sampling,
    endings: Endings,
    dtype: torch.dtype | None = None,
    kv_cache_bytes: int | None = None,
    progress: bool | None = False,
) -> tuple[list[Sample], dict[str, int]]:
    """One sample for each row. Equal prompts share their pages, wherever they stand."""
    counts, described = Counter(rows), describe(model)
    decoder = described.decoder
    check_positions(described, max(len(prompt.ids) for prompt in counts) + sampling.max_new_tokens - 1)
    if (total := sum(len(prompt.padding) + len(prompt.ids) for prompt in counts)) >= 1 << 31:
        raise ValueError(f"prompts: the distinct ones have {total} tokens, past the limit of {(1 << 31) - 1}")
    with (
        gathered(model),
        held_in_place(decoder) if decoder.device.type == "cpu" else nullcontext(),
        _progress_bar(len(rows) * sampling.max_new_tokens, progress) as report,
    ):
        weights = read_weights(described, dtype)
        tuned = stored_table(weights.embedding.device)
        samples, counters, _ = call(weights, tuned, counts, sampling, endings, kv_cache_bytes, report)
    place = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    ordered = []
    for prompt in rows:
        draws, truncated = samples[place[prompt]]
        place[prompt] += 1
        ordered.append(Sample(np.frombuffer(draws, _DRAW), truncated))
    return ordered, counters


def call(
    weights: Weights,
    tuned: NDArray[np.int32],
    counts: Mapping[Prompt, int],
    sampling: Sampling,
    endings: Endings,
    kv_cache_bytes: int | None = None,
    report: Callable[[int], object] | None = None,
) -> tuple[list[tuple[bytes, bool]], dict[str, int], int]:
    """`_grpokern.rollout`, with a prompt's samples adjacent."""
    lists, device = [prompt.padding + prompt.ids for prompt in counts], weights.embedding.device
    with queue_on(device) as queue:
        return _grpokern.rollout(
            weights,
            tuned,
            (np.fromiter(chain.from_iterable(lists), np.int32), np.cumsum([len(x) for x in lists], dtype=np.int32)),
            np.array([len(prompt.padding) for prompt in counts], np.int32),
            np.fromiter(counts.values(), np.int32),
            sampling,
            first_row.get(),
            np.array(endings.eos, np.int32),
            pack(endings.stops),
            spellings(endings.tokenizer) if endings.tokenizer is not None and endings.stops else pack([]),
            kv_cache_bytes or _spare_bytes(device),
            kv_cache_bytes is not None,
            partial(_allocate, device),
            report,
            observer.get(),
            queue,
        )


@contextmanager
def _progress_bar(total: int, shown: bool | None) -> Iterator[Callable[[int], object] | None]:
    hidden = None if shown is None else not shown  # tqdm's None: only in a terminal or a notebook
    with tqdm(desc="generate", total=total, unit="tok", leave=False, disable=hidden, delay=0 if shown else 2) as bar:
        yield None if bar.disable else lambda done: bar.update(done - bar.n)


def _allocate(device: torch.device, size: int) -> torch.Tensor | None:
    refusal = torch.OutOfMemoryError if device.type == "cuda" else RuntimeError
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except refusal:
        return None


def _spare_bytes(device: torch.device) -> int:
    """The most that a growing cache may take, leaving room for scratch and for others."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return int(0.8 * available_bytes(device))
