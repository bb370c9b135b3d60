"""Packs (prompt, completion) rows into one sequence in which each distinct prompt occurs once."""

import struct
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
    checked: list[Ids] = []
    before = None
    is_list = isinstance(rows, list)  # a generator may fill one list again and again
    for index, row in enumerate(rows):
        if not (is_list and index > 0 and row is before):  # a group repeats its prompt
            at_most(f"{name}[{index}]", row, MAX_PACKED, "tokens")
            try:
                numbers = list(row.tolist() if hasattr(row, "tolist") else row)
                ids = np.frombuffer(
                    struct.pack(f"{len(numbers)}q", *numbers), np.int64
                )  # the fastest way that takes no float
            except (TypeError, struct.error) as error:
                raise TypeError(f"{name}[{index}] must be a list of token ids: {error}") from None
        checked.append(ids)
        before = row
    if checked and (np.concatenate(checked).view(np.uint64) >= vocab).any():  # negative ids too
        index, token = next((i, token) for i, ids in enumerate(checked) for token in ids if not 0 <= token < vocab)
        raise ValueError(f"{name}[{index}] holds token id {token}, outside the vocabulary of {vocab}")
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
    targets: list[Ids] = []
    parents = []
    first_positions, starts, prompt_ends = [], [], []  # of each segment; and of each distinct completion
    distinct = np.empty(len(prompts), np.int64)  # each row's number among those
    token_count = 0
    for prompt_bytes, group in groups.items():
        prompt, root = np.frombuffer(prompt_bytes, np.int64), len(segments)
        segments.append(prompt)
        first_positions.append(0)
        parents.append(-1)
        token_count += prompt.size
        prompt_ends += [token_count - 1] * len(group)
        for rows in group.values():
            for row in rows:
                distinct[row] = len(targets)
            targets.append(completions[rows[0]])
            segments.append(targets[-1][:-1])
            first_positions.append(prompt.size)
            parents.append(root)
            starts.append(token_count)
            token_count += segments[-1].size

    lengths, sizes = [segment.size for segment in segments], np.array([target.size for target in targets])
    first_targets, row_lengths = sizes.cumsum() - sizes, sizes[distinct]
    predictors = _ranges(np.array(starts) - 1, sizes)
    predictors[first_targets[sizes > 0]] = np.array(prompt_ends)[sizes > 0]
    return Packed(
        tokens=np.concatenate(segments),
        positions=_ranges(np.array(first_positions), np.array(lengths)),
        lengths=lengths,
        parents=parents,
        predictors=predictors,
        targets=np.concatenate(targets),
        picks=_ranges(first_targets[distinct], row_lengths),
        row_lengths=row_lengths,
    )


def _ranges(starts: Ids, sizes: Ids) -> Ids:
    """Each range(start, start + size), end to end."""
    shifts: Ids = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return shifts + np.arange(shifts.size)
