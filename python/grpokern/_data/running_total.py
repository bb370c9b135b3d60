"""The built-in task of several turns: a sum that goes on, a term a turn, for as long as the model has it right."""

import random
from typing import Any

from grpokern.rewards import math_reward

_STARTS, _TERMS = range(10, 90), range(1, 10)
_TURNS = 3
_HELD_OUT_SHARE = 8  # one opening question in this many


class RunningTotal:
    """The reward is the share of the totals that the model got right, before its first mistake."""

    def reset(self, start: int, terms: list[int]) -> None:
        self._start, self._terms, self._right = start, terms, 0

    def reply(self, messages: list[dict[str, Any]]) -> str | None:
        if not math_reward([messages], [self._start + sum(self._terms[: self._right + 1])])[0]:
            return None
        self._right += 1
        return f"Add {self._terms[self._right]} to that." if self._right < len(self._terms) else None

    def get_reward(self) -> float:
        return self._right / len(self._terms)


def problems() -> dict[str, list[dict[str, Any]]]:
    """The `train` and `test` splits. Only the first term is in the question."""
    draw = random.Random(0).random  # unlike choice() and shuffle(), the same in every Python version
    rows = []
    for start, first in sorted(((start, first) for start in _STARTS for first in _TERMS), key=lambda _: draw()):
        later = [_TERMS[int(draw() * len(_TERMS))] for _ in range(_TURNS - 1)]
        rows.append({"question": f"What is {start} + {first}?", "start": start, "terms": [first, *later]})
    cut = len(rows) // _HELD_OUT_SHARE
    return {"train": rows[cut:], "test": rows[:cut]}
