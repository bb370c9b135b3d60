"""Keeps the experts that a trainer's rollouts chose, for its log-prob passes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpokern._libraries.peft import adapter_state
from grpokern._libraries.torch import children
from grpokern._models.decoder import inner_model
from grpokern._rollout.request import Drawn

Choices = NDArray[np.int16]
Record = dict[bytes, Choices]  # by all of a turn's tokens: its choices from where the turn before it left off
_recording: ContextVar[Record | None] = ContextVar("recording", default=None)


def record(prompts: Sequence[NDArray[np.int32]], drawn: Drawn) -> None:
    if (kept := _recording.get()) is None or drawn.experts is None:
        return
    ends = _ends(kept)
    for prompt, tokens, choices, length in zip(prompts, drawn.tokens, drawn.experts, drawn.lengths, strict=True):
        known, _ = next(_turns_in(prompt, kept, ends), (0, None))
        kept[prompt.tobytes() + tokens[:length].tobytes()] = choices[known:].copy()


def _ends(kept: Record) -> list[int]:
    return sorted({len(key) // 4 for key in kept}, reverse=True)


def _turns_in(ids: NDArray[np.int32], kept: Record, ends: list[int]) -> Iterator[tuple[int, Choices]]:
    """For each that `ids` begins with, latest first: the position before which its choices stop, and those."""
    for end in ends:
        if end <= len(ids) and (made := kept.get(ids[:end].tobytes())) is not None:
            yield end - 1, made


def _cut_turn(ids: NDArray[np.int32], kept: Record, keys: list[bytes]) -> Iterator[tuple[int, Choices]]:
    """Likewise for a turn that `ids` ends within: TRL samples a whole one, and then cuts the row to its limit."""
    row = ids.tobytes()
    for key in keys[(at := bisect_left(keys, row)) : at + 1]:
        if key.startswith(row) and (lost := (len(key) - len(row)) // 4):
            yield len(ids) - 1, kept[key][:-lost]


def _policy_of(model: Any) -> object:
    """Tells the model that sampled from a reference, which may be the same one with other adapters."""
    decoder = inner_model(model)
    parts = decoder.modules() if hasattr(decoder, "peft_config") else ()
    return id(decoder), next((adapter_state(part) for part in parts if "lora_A" in children(part)), None)


class Replay:
    def __init__(self) -> None:
        # An evaluation may come between two steps on one generation, so each mode has its own.
        self._records: dict[bool, tuple[object, Record]] = {}

    @contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        kept: Record = {}
        self._records[model.training] = _policy_of(model), kept
        outer = _recording.set(kept)
        try:
            yield
        finally:
            _recording.reset(outer)

    def choices(self, model: Any, prompts: Sequence[Any], completions: Sequence[Any]) -> list[Choices] | None:
        """For `score`. A completion may hold several turns, and what no rollout computed is left to the router."""
        policy, kept = self._records.get(model.training, (None, {}))
        if not kept or policy != _policy_of(model):
            return None
        shape, ends, keys, rows = next(iter(kept.values())).shape[1:], _ends(kept), sorted(kept), []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = np.concatenate([prompt, completion]).astype(np.int32)
            rows.append(row := np.full((len(ids), *shape), -1, np.int16))
            # Earlier turns go last: they sampled what a later one may have computed again.
            for stop, made in *_cut_turn(ids, kept, keys), *_turns_in(ids, kept, ends):
                row[stop - len(made) : stop] = made
        return rows
