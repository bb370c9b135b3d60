"""The search of `grpokern tune`: one product at a time, timed within a whole decode step.

Neighbouring kernels overlap and compete for shared memory, so a product timed alone would mislead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from grpokern._rollout.tuned import Shape, Table, Tiling

_TILES = 48  # of a product's, the likeliest that are tried
_FINALISTS = 4  # tiles that are tried with every length of ring
_REPEATS = 3
_MARGIN = 0.003  # of the time, which a change must save to count as more than noise


def search(
    candidates: Mapping[Shape, Sequence[Tiling]],
    measure: Callable[[Table], float],
    is_right: Callable[[Shape, Tiling], bool],
) -> Table:
    """The fastest table found. Each product's first candidate is its default, which stays unless it is beaten."""
    table = {shape: tilings[0] for shape, tilings in candidates.items()}

    def ranked(shape: Shape, tilings: Iterable[Tiling]) -> list[Tiling]:
        right = [tiling for tiling in dict.fromkeys(tilings) if is_right(shape, tiling)]
        return sorted(right, key=lambda tiling: measure({**table, shape: tiling}))

    def challenge(shape: Shape, rivals: list[Tiling]) -> None:
        contest = [table[shape], *rivals[:2]]
        rounds = [[measure({**table, shape: tiling}) for tiling in contest] for _ in range(_REPEATS)]
        times = [median(column) for column in zip(*rounds, strict=True)]
        if min(times) < (1 - _MARGIN) * times[0]:
            table[shape] = contest[times.index(min(times))]

    finalists = {}
    for shape, tilings in candidates.items():
        tiles: dict[tuple[int, ...], Tiling] = {}
        for tiling in tilings:
            tiles.setdefault(tiling[:-1], tiling)
        best = ranked(shape, list(tiles.values())[:_TILES])
        challenge(shape, best)
        finalists[shape] = {tiling[:-1] for tiling in best[:_FINALISTS]}
    for shape, tilings in candidates.items():
        challenge(shape, ranked(shape, (tiling for tiling in tilings if tiling[:-1] in finalists[shape])))
    return table
