"""Checks of plain arguments, with messages that name them."""

import re
from collections.abc import Iterable, Sized
from numbers import Integral, Real
from typing import Any

MAX_ROWS = 1 << 24  # prompts x samples in one call
MAX_NEW_TOKENS = 1 << 24  # fp32 positions are exact up to here
ROWS_AT_ONCE = {"cuda": 1024, "cpu": 256}  # that the engine decodes
MAX_PACKED = 1 << 30  # tokens or segments in one pass: GK_MAX_TOKENS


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


def check_device_name(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {device!r}")


def at_most(name: str, items: object, limit: int, unit: str) -> None:
    """Refuses by length alone, before anything is copied."""
    if isinstance(items, Sized) and getattr(items, "ndim", None) != 0 and len(items) > limit:
        raise ValueError(f"{name} has {len(items)} {unit}, past the limit of {limit}")


def listed(ids: Any) -> list[Any]:
    """None, one id or several, as a list."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
