"""A request as the C engine takes it, and what comes back. csrc/binding/request.c reads these tuples by position."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from grpokern._base.checks import MAX_NEW_TOKENS, integer, listed, number
from grpokern._rollout.spelling import Packed, pack, spellings

TINY = 1e-30  # it and its inverse fit in fp32
MOST_BIAS = 1e30  # it still does when divided by a model's scale of the logits

Ids = NDArray[np.int32]
_Value = TypeVar("_Value")

# The number that keys the first row's noise, so that a rank draws its share of one large call's samples.
first_row: ContextVar[int] = ContextVar("first_row", default=0)


class Rules(NamedTuple):
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    min_new_tokens: int


class Sampling(NamedTuple):
    """A list has a value for each prompt."""

    seed: int | list[int]
    temperature: float | list[float]
    max_new_tokens: int | list[int]
    rules: Rules


class Endings(NamedTuple):
    eos: list[int]
    stops: list[bytes]
    tokenizer: PreTrainedTokenizerBase | None  # needed if there are stops


class Rows(NamedTuple):
    prompt: Ids
    seed: NDArray[np.int64]
    number: Ids  # keys the noise, with the seed
    temperature: NDArray[np.float32]
    max_new_tokens: Ids


class Request(NamedTuple):
    prompts: tuple[Ids, Ids]  # the distinct ones end to end, each after its padding, and where each ends
    paddings: Ids  # how many masked-out ids, which HF's repetition penalty counts
    rows: Rows
    rules: Rules
    eos: Ids
    bias: tuple[Ids, NDArray[np.float32]]
    stops: Packed
    spellings: Packed

    @property
    def prompt_lengths(self) -> Any:
        """Of each row."""
        return (np.diff(self.prompts[1], prepend=0) - self.paddings)[self.rows.prompt]

    @property
    def positions(self) -> int:
        """That the longest row may take."""
        return int((self.prompt_lengths + self.rows.max_new_tokens).max()) - 1

    @property
    def most_tokens(self) -> int:
        return int(self.rows.max_new_tokens.sum())


class Drawn(NamedTuple):
    tokens: Ids  # [rows, longest], zero past a row's end
    logprobs: NDArray[np.float32]  # likewise
    lengths: Ids
    truncated: NDArray[np.bool_]
    counters: dict[str, int]
    step_ns: int  # in the fastest burst
    experts: list[NDArray[np.int16]] | None  # as a Rollout has them

    @property
    def mask(self) -> NDArray[np.bool_]:
        return np.arange(self.tokens.shape[1]) < self.lengths[:, None]


def check_sampling(
    prompts: int,
    *,
    seed: int | Sequence[int] | None,
    max_new_tokens: int | Sequence[int],
    temperature: float | Sequence[float] = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    min_new_tokens: int = 0,
) -> Sampling:
    longest = _one_or_each("max_new_tokens", max_new_tokens, prompts, partial(integer, low=1, high=MAX_NEW_TOKENS))
    temperatures = _one_or_each("temperature", temperature, prompts, _temperature)
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    seeds = _one_or_each("seed", seed, prompts, _seed)
    rules = Rules(
        top_k=integer("top_k", top_k, 0, (1 << 31) - 1),
        top_p=number("top_p", top_p, TINY, 1),
        min_p=number("min_p", min_p, 0, 1),
        repetition_penalty=number("repetition_penalty", repetition_penalty, TINY, 1 / TINY),
        min_new_tokens=integer("min_new_tokens", min_new_tokens, 0, min(listed(longest))),
    )
    return Sampling(seeds, temperatures, longest, rules)


def _one_or_each(name: str, given: Any, prompts: int, check: Callable[[str, Any], _Value]) -> _Value | list[_Value]:
    if not isinstance(given, list | tuple | range) and getattr(given, "ndim", 0) != 1:
        return check(name, given)
    if len(given) != prompts:
        raise ValueError(f"{name} has {len(given)} values for {prompts} prompts: give one for each, or a single number")
    return [check(f"{name}[{index}]", value) for index, value in enumerate(listed(given))]


def _temperature(name: str, value: object) -> float:
    temperature = number(name, value, 0, 1 / TINY)
    return temperature if temperature >= TINY else 0.0


def _seed(name: str, value: object) -> int:
    return integer(name, value, -(1 << 63), (1 << 64) - 1) % (1 << 64)


def check_stops(stop: str | Iterable[str]) -> list[bytes]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
    if "" in stops:
        raise ValueError("stop holds an empty string")
    return [text.encode() for text in stops]


def check_bias(bias: Mapping[int, float] | None, vocab: int) -> dict[int, float]:
    if bias is None:
        return {}
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, got {bias!r:.80}")
    return {
        integer("logit_bias: a token id", token, 0, vocab - 1): (
            -math.inf
            if value == -math.inf
            else number(f"logit_bias[{token}], unless -inf,", value, -MOST_BIAS, MOST_BIAS)
        )
        for token, value in bias.items()
    }


def build(
    prompts: Sequence[Ids],
    n: int,
    sampling: Sampling,
    endings: Endings,
    bias: Mapping[int, float],
    paddings: Sequence[Ids] | None = None,
) -> Request:
    """`n` rows for each prompt. Equal prompts are sent once, wherever they stand."""
    heads = [b""] * len(prompts) if paddings is None else [padding.tobytes() for padding in paddings]
    distinct: dict[tuple[bytes, bytes], int] = {}
    which = [
        distinct.setdefault((head, ids.tobytes()), len(distinct)) for head, ids in zip(heads, prompts, strict=True)
    ]
    ends = np.cumsum([len(head) + len(ids) for head, ids in distinct]) // 4
    if ends[-1] >= 1 << 31:
        raise ValueError(f"prompts: the distinct ones have {ends[-1]} tokens, past the limit of {(1 << 31) - 1}")

    def for_rows(values: object, dtype: type) -> Any:
        return np.full(len(prompts), np.array(values, dtype)).repeat(n)

    row_prompts = for_rows(which, np.int32)
    if isinstance(sampling.seed, list):
        numbers = np.tile(np.arange(n), len(prompts))
    else:  # equal prompts are numbered together
        numbers = row_prompts.argsort(kind="stable").argsort() + first_row.get()
    return Request(
        prompts=(
            np.frombuffer(bytearray().join(head + ids for head, ids in distinct), np.int32),
            ends.astype(np.int32),
        ),
        paddings=np.array([len(head) // 4 for head, _ in distinct], np.int32),
        rows=Rows(
            prompt=row_prompts,
            seed=for_rows(sampling.seed, np.uint64).view(np.int64),
            number=numbers.astype(np.int32),
            temperature=for_rows(sampling.temperature, np.float32),
            max_new_tokens=for_rows(sampling.max_new_tokens, np.int32),
        ),
        rules=sampling.rules,
        eos=np.array(endings.eos, np.int32),
        bias=(np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)),
        stops=pack(endings.stops),
        spellings=spellings(endings.tokenizer) if endings.tokenizer is not None and endings.stops else pack([]),
    )
