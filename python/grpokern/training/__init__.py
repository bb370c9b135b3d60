"""What a training loop is made of. `grpokern.grpo` is written with these names alone."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from grpokern.training._command import run_script
from grpokern.training._config import Config

if _TYPE_CHECKING:
    from grpokern._data.problem import Problem
    from grpokern.training._batch import Batch
    from grpokern.training._clock import Clock
    from grpokern.training._fallback.choice import generate, score
    from grpokern.training._passes import Pass
    from grpokern.training._run.folder import Run
    from grpokern.training._setup import Setup

__all__ = ["Batch", "Clock", "Config", "Pass", "Problem", "Run", "Setup", "generate", "run_script", "score"]

# Loaded at first use, since importing torch takes seconds.
_HOMES = {
    "Batch": "training._batch",
    "Clock": "training._clock",
    "Pass": "training._passes",
    "Problem": "_data.problem",
    "Run": "training._run.folder",
    "Setup": "training._setup",
    "generate": "training._fallback.choice",
    "score": "training._fallback.choice",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'grpokern.training' has no attribute {name!r}")
    return getattr(_import_module(f"grpokern.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
