"""A mixture of experts on packed rows: the choices that a rollout made, and the router's auxiliary loss.

The router and the experts are the model's own modules, so their adapters act as PEFT applies them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpokern._base.device import upload
from grpokern._models.description import Description, Experts
from grpokern._score.packing import Packed

Choices = Tensor | NDArray[np.integer[Any]] | Sequence[Tensor | NDArray[np.integer[Any]]]


class Routing:
    """What the sparse layers of one `score` call share."""

    def __init__(self, model: Description, packed: Packed, given: Choices | None, device: torch.device) -> None:
        self._places = {id(mixture.block.module): place for place, mixture in enumerate(model.mixtures)}
        self._given = None if given is None else upload(torch.from_numpy(_by_token(model, packed, given)), device)
        self._rows = (
            None if packed.rows_through is None else upload(torch.from_numpy(packed.rows_through), device).float()
        )
        self._loads: list[tuple[Tensor, Tensor]] | None = []

    @property
    def is_used(self) -> bool:
        return self._given is not None or self._rows is not None

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        """From [1, tokens, width] to the same."""
        x = x.squeeze(0)
        results = experts.router(x)
        logits = (results[0] if results[0].is_floating_point() else results[2]).float()  # some older routers' come last
        choices = logits.topk(experts.top_k).indices
        if self._given is not None:
            given = self._given[:, self._places[id(experts.block.module)]]
            choices = given.long().where((given >= 0).all(1, keepdim=True), choices)
        weights = logits.gather(1, choices).softmax(1) if experts.normalises else logits.softmax(1).gather(1, choices)
        out: Tensor = experts.stacked(x, choices, weights.to(x.dtype))
        if experts.shared and experts.shared_gate:
            out = out + experts.shared_gate.module(x).sigmoid() * experts.shared.block.module(x)
        if self._rows is not None:
            load = _load(logits, choices, self._rows[:, None])
            if self._loads is not None:  # or a checkpoint is running it again, and must save the same tensors
                self._loads.append(load)
        return out[None]

    def finish(self) -> Tensor | None:
        """The auxiliary loss, as transformers defines it, if that was asked for."""
        loads, self._loads = self._loads, None
        if self._rows is None:
            return None
        if not loads:
            return self._rows.new_zeros(())
        chosen, likely = (torch.stack(each).mean(0) / self._rows.sum() for each in zip(*loads, strict=True))
        return len(chosen) * (chosen * likely).sum()


def _load(logits: Tensor, choices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each expert's choices and probabilities, summed over every row's tokens."""
    return (torch.zeros_like(logits).scatter_(1, choices, 1) * rows).sum(0), (logits.softmax(1) * rows).sum(0)


def _by_token(model: Description, packed: Packed, given: Choices) -> NDArray[np.int16]:
    """[packed tokens, layers, top_k], with -1 where the router chooses."""
    if not (mixtures := model.mixtures):
        raise ValueError("experts were given, but the model has none")
    shape, count = (len(mixtures), mixtures[0].top_k), min(mixture.shape[0] for mixture in mixtures)
    if len(given) != len(packed.row_lengths):
        raise ValueError(f"experts has {len(given)} rows and completion_ids has {len(packed.row_lengths)}")
    rows, last_prompts = [], packed.prompt_lengths - 1
    for index, (row, length) in enumerate(zip(given, last_prompts + packed.row_lengths, strict=True)):
        row = np.asarray(row.cpu() if isinstance(row, Tensor) else row)
        if row.dtype.kind not in "iu":
            raise TypeError(f"experts[{index}] must hold integers, not {row.dtype}")
        if row.shape[1:] != shape or len(row) < length:
            raise ValueError(
                f"experts[{index}] has shape {list(row.shape)}, and needs at least {[int(length), *shape]}: "
                "a line for each token of the prompt and the completion but the last"
            )
        if length and not -1 <= row[:length].min() <= row[:length].max() < count:
            raise ValueError(f"experts[{index}] holds a number that is neither -1 nor one of the {count} experts")
        rows.append(row[:length])
    table = np.full((len(packed.tokens), *shape), -1, np.int16)
    # Completions come second, so that a row which was only given a shared token yields to one that sampled it.
    for firsts, ends in (0 * last_prompts, last_prompts), (last_prompts, map(len, rows)):
        for index, (row, first, end) in enumerate(zip(rows, firsts, ends, strict=True)):
            for start, size in packed.tree.places(index, first, end):
                part = row[first : (first := first + size)]
                np.copyto(table[start : start + size], part, "unsafe", where=(part >= 0).all(2, keepdims=True))
    return table
