"""The prefix tree of token sequences, as segments in depth-first order. Python works per row, never per token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
_ID_BYTES = 8


class _Run(NamedTuple):
    """A row's tokens from position `first` on, as far as they lie side by side in the layout."""

    first: int
    shift: int  # from a position to its place in the layout
    earlier: "_Run | None"


@dataclass(slots=True)
class _Node:
    """A segment. It ends only where rows part: a row that stops inside it makes no cut."""

    end: int  # the position after its last token
    rows: list[int] = field(default_factory=list)  # a leaf's: its own row last, after those that begin it
    children: list["_Node"] = field(default_factory=list)
    through: int = -1  # any row that holds all of it
    below: int = 0  # the tokens of its descendants


def sortable(*parts: Ids) -> bytes:
    """The parts end to end. Sorting such rows brings those with a common prefix together."""
    return b"".join(part.data for part in parts)


def shared_lengths(rows: Sequence[bytes]) -> list[int]:
    """For each row, how many of its first tokens are those of the row before it."""
    lengths = [0] if rows else []
    for before, row in pairwise(np.frombuffer(row, np.int64) for row in rows):
        differs = before[: row.size] != row[: before.size]
        first = int(differs.argmax()) if differs.size else 0
        lengths.append(first if differs.size and differs[first] else differs.size)
    return lengths


class Tree:
    """Of rows from `sortable`, none empty. The layout does not depend on their order.

    A segment's largest child comes first. It then adjoins its parent, and DualKV reads the two as one span of keys.
    So a token sees no more spans than the tree's size has bits, however many segments lie above it.
    """

    def __init__(self, rows: Sequence[bytes]) -> None:
        self.segments: list[Ids] = []
        self.first_positions: list[int] = []
        self.parents: list[int] = []
        self.size = 0
        self._last_runs: dict[int, _Run] = {}
        pending: list[tuple[_Node, int, int, _Run | None]] = [(node, -1, 0, None) for node in _by_size(_grow(rows))]
        while pending:
            node, parent, first, run = pending.pop()
            if run is None or first + run.shift != self.size:
                run = _Run(first, self.size - first, run)
            for row in node.rows:
                self._last_runs[row] = run
            if node.children:
                pending += [(child, len(self.parents), node.end, run) for child in _by_size(node)]
            self.segments.append(np.frombuffer(rows[node.through], np.int64)[first : node.end])
            self.first_positions.append(first)
            self.parents.append(parent)
            self.size += node.end - first

    def places(self, row: int, first: int, end: int) -> Iterator[tuple[int, int]]:
        """Where a row's tokens from position `first` up to `end` lie in the layout, as (start, size) pairs."""
        found = []
        run: _Run | None = self._last_runs[row]
        while run is not None and first < end:
            if (start := max(run.first, first)) < end:
                found.append((start + run.shift, end - start))
                end = start
            run = run.earlier
        return reversed(found)


def _by_size(node: _Node) -> list[_Node]:
    return sorted(node.children, key=lambda child: child.end + child.below)


def _grow(rows: Sequence[bytes]) -> _Node:
    """Returns a root that has no tokens."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    path = [_Node(0)]  # down to the last row's leaf. A node joins its parent when it leaves the path
    for row, shared in zip(order, shared_lengths([rows[row] for row in order]), strict=True):
        _close(path, shared)
        if not path[-1].rows:  # or else the row before is a prefix of this one, whose leaf grows
            path.append(_Node(shared))
        leaf = path[-1]
        leaf.end, leaf.through = len(rows[row]) // _ID_BYTES, row
        leaf.rows.append(row)
    _close(path, 0)
    return path[0]


def _close(path: list[_Node], position: int) -> None:
    """Makes the path end at `position`, and cuts the segment that reaches across it."""
    while path[-1].end > position:
        node = path.pop()
        if path[-1].end < position:
            path.append(_Node(position, through=node.through))
        parent = path[-1]
        parent.children.append(node)
        parent.below += node.end - parent.end + node.below
