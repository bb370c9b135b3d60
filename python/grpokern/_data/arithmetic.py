"""The built-in task of one turn: sums of two numbers, generated, so that a run needs no data download."""

import random

_TERMS = range(10, 100)
_HELD_OUT_SHARE = 8  # one sum in this many


def problems() -> dict[str, list[dict[str, str]]]:
    """The `train` and `test` splits. `a + b` and `b + a` are always in the same one."""
    pairs = [(a, b) for a in _TERMS for b in _TERMS if a <= b]
    order = random.Random(0)
    pairs.sort(key=lambda _: order.random())  # unlike shuffle(), random() is the same in every Python version
    cut = len(pairs) // _HELD_OUT_SHARE
    return {"train": _rows(pairs[cut:]), "test": _rows(pairs[:cut])}


def _rows(pairs: list[tuple[int, int]]) -> list[dict[str, str]]:
    swapped = [(b, a) for a, b in pairs if a != b]
    return [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs + swapped]
