"""Packs (prompt, completion) rows into one sequence in which each distinct prompt occurs once."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpokern._base.checks import MAX_PACKED, at_most

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Packed:
    """A completion's last token predicts nothing, so it is a target and never an input."""

    tokens: Ids  # [T]
    positions: Ids  # [T]: a completion continues from its prompt
    lengths: list[int]  # of the segments
    parents: list[int]
    predictors: Ids  # [N]: for each target, the packed token whose output predicts it
    targets: Ids  # [N]: the tokens of the distinct (prompt, completion) pairs
    picks: Ids  # for each token of each row in turn, its place in `targets`
    row_lengths: Ids  # [rows]

    def with_own_targets(self) -> "Packed":
        """Equal rows still share their packed tokens, but each has its own place in the head."""
        picks = self.picks
        return replace(
            self, predictors=self.predictors[picks], targets=self.targets[picks], picks=np.arange(picks.size)
        )


def read_rows(name: str, rows: Any, vocab: int) -> list[Ids]:
    """Checks a batch of token-id sequences."""
    at_most(name, rows, MAX_PACKED, "rows")
    if hasattr(rows, "tolist"):
        at_most(f"{name}[0]", rows[0] if getattr(rows, "ndim", 0) == 2 and len(rows) else None, MAX_PACKED, "tokens")
        rows = rows.tolist()
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(f"{name} must be a list of token-id lists, not {type(rows).__name__}")
    checked = []
    for index, row in enumerate(rows):
        at_most(f"{name}[{index}]", row, MAX_PACKED, "tokens")
        try:
            ids = np.array(array("q", list(row.tolist() if hasattr(row, "tolist") else row)), np.int64)
        except (TypeError, OverflowError) as error:
            raise TypeError(f"{name}[{index}] must be a list of token ids: {error}") from None
        outside = ids[(ids < 0) | (ids >= vocab)]
        if outside.size:
            raise ValueError(f"{name}[{index}] holds token id {outside[0]}, outside the vocabulary of {vocab}")
        checked.append(ids)
    return checked


def pack(prompts: list[Ids], completions: list[Ids]) -> Packed:
    if len(prompts) != len(completions):
        raise ValueError(
            f"prompt_ids has {len(prompts)} rows and completion_ids has {len(completions)}: "
            "give each completion its prompt, repeating the prompts of a group"
        )
    if not prompts:
        raise ValueError("prompt_ids has no rows")
    groups: dict[bytes, dict[bytes, list[int]]] = {}
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        if not prompt.size:
            raise ValueError(f"prompt_ids[{row}] is empty: nothing would predict the completion's first token")
        groups.setdefault(prompt.tobytes(), {}).setdefault(completion.tobytes(), []).append(row)
    total = sum(
        prompts[next(iter(group.values()))[0]].size + sum(completions[rows[0]][:-1].size for rows in group.values())
        for group in groups.values()
    )
    if total > MAX_PACKED:
        raise ValueError(f"the rows pack into {total} tokens, past the limit of {MAX_PACKED}: score them in parts")

    segments: list[Ids] = []
    positions, parents, predictors, targets = [], [], [], []
    picks: dict[int, Ids] = {}
    token_count = target_count = 0
    for prompt_bytes, group in groups.items():
        prompt, root = np.frombuffer(prompt_bytes, np.int64), len(segments)
        segments.append(prompt)
        positions.append(np.arange(prompt.size))
        parents.append(-1)
        token_count += prompt.size
        prompt_end = token_count - 1
        for rows in group.values():
            completion = completions[rows[0]]
            inputs, steps = completion[:-1], np.arange(completion.size)
            segments.append(inputs)
            positions.append(prompt.size + steps[:-1])
            parents.append(root)
            predictors.append(np.where(steps == 0, prompt_end, token_count + steps - 1))
            targets.append(completion)
            picks.update(dict.fromkeys(rows, target_count + steps))
            token_count += inputs.size
            target_count += completion.size

    return Packed(
        tokens=np.concatenate(segments),
        positions=np.concatenate(positions),
        lengths=[segment.size for segment in segments],
        parents=parents,
        predictors=np.concatenate(predictors),
        targets=np.concatenate(targets),
        picks=np.concatenate([picks[row] for row in range(len(prompts))]),
        row_lengths=np.array([completion.size for completion in completions]),
    )
