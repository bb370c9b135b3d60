"""Packs (prompt, completion) rows into one sequence in which each distinct prefix occurs once."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpokern._base.checks import MAX_PACKED, at_most
from grpokern._score.tree import Ids, Tree, sortable


@dataclass(frozen=True)
class Packed:
    """A completion's last token predicts nothing, so it is an input only where another row goes on from it."""

    tokens: Ids  # [T]
    positions: Ids  # [T]: a segment continues from its parent
    lengths: list[int]  # of the segments
    parents: list[int]
    predictors: Ids  # [N]: for each target, the packed token whose output predicts it. One may predict several
    targets: Ids  # [N]: the completions' tokens, once for each distinct prefix that they end
    picks: Ids  # for each token of each row in turn, its place in `targets`
    row_lengths: Ids  # [rows]
    prompt_lengths: Ids  # [rows]
    shortest: int  # inputs of a row
    tree: Tree
    rows_through: Ids | None = None  # [T]: how many rows have each token

    def with_own_targets(self) -> "Packed":
        """Rows still share their packed tokens, but each has its own places in the head."""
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
    distinct: list[Ids] = []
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
            distinct.append(ids)
        checked.append(ids)
        before = row
    if checked and (np.concatenate(distinct).view(np.uint64) >= vocab).any():  # negative ids too
        index, token = next((i, token) for i, ids in enumerate(checked) for token in ids if not 0 <= token < vocab)
        raise ValueError(f"{name}[{index}] holds token id {token}, outside the vocabulary of {vocab}")
    return checked


def pack(prompts: list[Ids], completions: list[Ids], *, whole: bool = False) -> Packed:
    """With `whole`, last tokens are inputs too, and the rows through each token are counted."""
    if len(prompts) != len(completions):
        raise ValueError(
            f"prompt_ids has {len(prompts)} rows and completion_ids has {len(completions)}: "
            "give each completion its prompt, repeating the prompts of a group"
        )
    if not prompts:
        raise ValueError("prompt_ids has no rows")
    for row, prompt in enumerate(prompts):
        if not prompt.size:
            raise ValueError(f"prompt_ids[{row}] is empty: nothing would predict the completion's first token")
    rows = list(zip(prompts, completions, strict=True))
    tree = Tree([sortable(prompt, completion if whole else completion[:-1]) for prompt, completion in rows])
    if tree.size > MAX_PACKED:
        raise ValueError(f"the rows pack into {tree.size} tokens, past the limit of {MAX_PACKED}: score them in parts")

    places = [
        place
        for row, (prompt, completion) in enumerate(rows)
        for place in tree.places(row, prompt.size - 1, prompt.size - 1 + completion.size)
    ]
    predictors, targets = _ranges(*np.array(places, np.int64).reshape(-1, 2).T), np.concatenate(completions)
    # Rows that go on from one packed token with the same id share a target. Both numbers fit in 31 bits.
    _, distinct, picks = np.unique(predictors << 32 | targets, return_index=True, return_inverse=True)
    lengths = [segment.size for segment in tree.segments]
    return Packed(
        tokens=np.concatenate(tree.segments),
        positions=_ranges(np.array(tree.first_positions), np.array(lengths)),
        lengths=lengths,
        parents=tree.parents,
        predictors=predictors[distinct],
        targets=targets[distinct],
        picks=picks,
        row_lengths=np.array([completion.size for completion in completions]),
        prompt_lengths=np.array([prompt.size for prompt in prompts]),
        tree=tree,
        shortest=min(prompt.size + max(completion.size - (not whole), 0) for prompt, completion in rows),
        rows_through=_rows_through(tree, [prompt.size + completion.size for prompt, completion in rows])
        if whole
        else None,
    )


def _rows_through(tree: Tree, lengths: list[int]) -> Ids:
    places = np.array([place for row, length in enumerate(lengths) for place in tree.places(row, 0, length)])
    return np.bincount(_ranges(*places.T), minlength=tree.size)


def _ranges(starts: Ids, sizes: Ids) -> Ids:
    """Each range(start, start + size), end to end."""
    shifts: Ids = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return shifts + np.arange(shifts.size)
