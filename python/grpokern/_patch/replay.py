"""Keeps the experts that a trainer's rollouts chose, for its log-prob passes."""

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
Record = dict[bytes, Choices]  # of a turn's new tokens, by all its tokens
_recording: ContextVar[Record | None] = ContextVar("recording", default=None)


def record(prompts: Sequence[NDArray[np.int32]], drawn: Drawn) -> None:
    if (kept := _recording.get()) is not None and drawn.experts is not None:
        for prompt, tokens, choices, length in zip(prompts, drawn.tokens, drawn.experts, drawn.lengths, strict=True):
            kept[prompt.tobytes() + tokens[:length].tobytes()] = choices[:length]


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
        """For `score`. A completion may hold several turns, and what no rollout sampled is left to the router."""
        policy, kept = self._records.get(model.training, (None, {}))
        if not kept or policy != _policy_of(model):
            return None
        shape, ends = next(iter(kept.values())).shape[1:], {len(key) // 4 for key in kept}
        rows = []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = np.concatenate([prompt, completion]).astype(np.int32)
            row = np.full((len(ids), *shape), -1, np.int16)
            for end in ends:
                if end <= len(ids) and (made := kept.get(ids[:end].tobytes())) is not None:
                    row[end - len(made) : end] = made
            rows.append(row[len(prompt) :])
        return rows
