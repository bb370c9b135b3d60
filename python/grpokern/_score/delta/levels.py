"""The index work for a forest of segments. It is done on the host, at first use, and kept for every layer."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from grpokern._base.device import upload
from grpokern._libraries import fla
from grpokern._score.delta.gather import BLANK, Gather, Indices

CHUNK = 64  # of the plain version. Work inside a chunk grows with it, and the states kept for backward shrink


class Detour(NamedTuple):
    """From one order of rows to another, and back."""

    there: Gather
    back: Gather


class Chunks(NamedTuple):
    """A level's segments, cut and padded to `width`: the first chunk of each, then the second chunks, and so on."""

    width: int
    counts: list[int]  # for each step, the segments that are still running
    padding: Detour


def _within(lengths: Indices) -> Indices:
    """Counts from 0 in each of the runs that have these lengths."""
    starts: Indices = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(starts.size) - starts


def _inverse(sources: Indices, size: int) -> Indices:
    places = np.empty(size, np.int64)
    picks = np.flatnonzero(sources != BLANK)
    places[sources[picks]] = picks
    return places


def _detour(sources: Indices, size: int, device: torch.device) -> Detour:
    return Detour(Gather(sources, size, device), Gather(_inverse(sources, size), sources.size, device))


class Level:
    """The segments that have the same number of ancestors, longest first, with their tokens end to end."""

    def __init__(self, lengths: Indices, inherit: Gather | None, device: torch.device) -> None:
        self.tokens = int(lengths.sum())
        self.inherit = inherit  # from the last states of the level above to the first states of this one
        self._lengths, self._device = lengths, device

    @cached_property
    def chunks(self) -> Chunks:
        lengths = self._lengths
        steps = -(-int(lengths[0]) // CHUNK)
        width = -(-int(lengths[0]) // steps)
        counts = np.searchsorted(-lengths, -width * np.arange(steps))
        segments = _within(counts)[:, None]
        positions = width * np.repeat(np.arange(steps), counts)[:, None] + np.arange(width)
        sources = np.where(positions < lengths[segments], (lengths.cumsum() - lengths)[segments] + positions, BLANK)
        return Chunks(width, counts.tolist(), _detour(sources.ravel(), self.tokens, self._device))

    @cached_property
    def sequences(self) -> fla.Sequences:
        with torch.inference_mode(False):  # or autograd could never save them
            return fla.Sequences(*(upload(table, self._device) for table in fla.sequences(self._lengths)))


class _Forest(NamedTuple):
    """Without the empty segments, whose children go to the nearest ancestor that has tokens."""

    lengths: Indices
    starts: Indices
    parents: Indices
    depths: Indices


class Levels:
    """Segment `s` is the next `lengths[s]` tokens and continues the earlier segment `parents[s]`, or nothing if -1."""

    def __init__(self, lengths: list[int], parents: list[int], device: torch.device | str) -> None:
        self.tokens = sum(lengths)
        self._lengths, self._parents, self._device = lengths, parents, torch.device(device)
        self._contexts: dict[int, Detour] = {}

    @cached_property
    def _forest(self) -> _Forest:
        lengths: list[int] = []
        parents: list[int] = []
        depths: list[int] = []
        kept = {-1: -1}
        for segment, (length, parent) in enumerate(zip(self._lengths, self._parents, strict=True)):
            if length < 0 or parent not in kept:
                raise ValueError(f"segment {segment} can't have length {length} and parent {parent}")
            parent = kept[parent]
            kept[segment] = len(lengths) if length else parent
            if length:
                lengths.append(length)
                parents.append(parent)
                depths.append(0 if parent < 0 else depths[parent] + 1)
        sizes = np.array(lengths, np.int64)
        return _Forest(sizes, sizes.cumsum() - sizes, np.array(parents, np.int64), np.array(depths, np.int64))

    @cached_property
    def _order(self) -> Indices:
        order: Indices = np.lexsort((-self._forest.lengths, self._forest.depths))
        return order

    @cached_property
    def by_level(self) -> Detour:
        """To the tokens of each level in turn."""
        lengths, starts = self._forest.lengths[self._order], self._forest.starts[self._order]
        return _detour(np.repeat(starts, lengths) + _within(lengths), self.tokens, self._device)

    @cached_property
    def each(self) -> list[Level]:
        """From the roots down."""
        forest = self._forest
        sizes = np.bincount(forest.depths)
        ranks = _within(sizes)[_inverse(self._order, self._order.size)]
        levels = []
        for depth, segments in enumerate(np.split(self._order, sizes.cumsum())[:-1]):
            inherit = Gather(ranks[forest.parents[segments]], sizes[depth - 1], self._device) if depth else None
            levels.append(Level(forest.lengths[segments], inherit, self._device))
        return levels

    def with_context(self, reach: int) -> Detour:
        """To each segment behind the last `reach` tokens of its ancestors, and back from windows of `reach` + 1."""
        if reach not in self._contexts:
            lengths, starts, parents, _ = self._forest
            previous = np.arange(-1, self.tokens)
            previous[starts] = np.where(parents < 0, BLANK, (starts + lengths - 1)[parents])
            previous[BLANK] = BLANK  # a spare last entry, so that a walk past the root stays there
            shifts = reach * np.arange(lengths.size)
            windows = np.arange(self.tokens) + np.repeat(shifts, lengths)
            sources = np.empty(self.tokens + reach * lengths.size, np.int64)
            sources[windows + reach] = np.arange(self.tokens)
            earlier = starts
            for slot in reversed(range(reach)):
                sources[starts + shifts + slot] = earlier = previous[earlier]
            there = Gather(sources, self.tokens, self._device)
            self._contexts[reach] = Detour(there, Gather(windows, sources.size - reach, self._device))
        return self._contexts[reach]

    def check(self, **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            if len(tensor) != self.tokens:
                raise ValueError(f"{name} has {len(tensor)} tokens, and the segments have {self.tokens}")
