"""The tilings that `grpokern tune` has measured, kept in the user's cache folder: a file for each kind of GPU."""

import hashlib
import json
import os
import re
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path

import _grpokern


# Together these two are a gk_tuned.
class Shape(NamedTuple):
    kind: int
    rows: int
    k: int
    n: int


class Tiling(NamedTuple):
    route: int
    rows: int
    columns: int
    splits: int
    stages: int


Table = dict[Shape, Tiling]


def as_array(table: Table) -> NDArray[np.int32]:
    width = len(Shape._fields) + len(Tiling._fields)
    return np.array([shape + tiling for shape, tiling in table.items()], np.int32).reshape(-1, width)


def stored_table(device: torch.device) -> NDArray[np.int32]:
    used = device.type == "cuda" and os.environ.get("GRPOKERN_TUNED") != "0" and "cuda" in _grpokern.backends()
    return as_array(load(path_for(device)) if used else {})


def path_for(device: torch.device) -> Path:
    return user_cache_path("grpokern") / _file_name(device.index, os.environ.get("GRPOKERN_PORTABLE"))


@cache
def _file_name(index: int, _portable: str | None) -> str:
    gpu = _grpokern.describe("cuda", index, (0, 1)).partition(", built with")[0]
    return "tuned-" + re.sub(r"\W+", "-", gpu).lower() + ".json"


def load(path: Path) -> Table:
    """Empty if there is no such file; and, with a warning, if it is stale or damaged."""
    try:
        status = path.stat()
    except OSError:
        return {}
    return _load(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=8)
def _load(path: Path, _version: tuple[int, ...]) -> Table:
    try:
        stored = json.loads(path.read_bytes())
        if stored["edition"] != _grpokern.TILING_EDITION:
            fault = "was measured with other kernels"
        elif stored["sha256"] != _digest(stored["tilings"]):
            fault = "is damaged (its checksum is wrong)"
        else:
            return {Shape(*shape): Tiling(*tiling) for shape, tiling in stored["tilings"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fault = f"is damaged ({type(error).__name__}: {error})"
    warnings.warn(f"{path} {fault}, so it is ignored: run `grpokern tune` again, or delete it", stacklevel=2)
    return {}


def save(path: Path, table: Table) -> None:
    tilings = sorted(table.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps({"edition": _grpokern.TILING_EDITION, "sha256": _digest(tilings), "tilings": tilings}))
    draft.replace(path)


def _digest(tilings: object) -> str:
    return hashlib.sha256(json.dumps(tilings).encode()).hexdigest()
