"""Checks of scalar arguments, with messages that name them."""

from numbers import Integral, Real


def integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return int(value)


def number(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:  # NaN fails too
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")
    return float(value)
