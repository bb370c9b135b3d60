"""Fast GRPO on Hugging Face models."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from _grpokern import UnsupportedError

if _TYPE_CHECKING:
    from grpokern import grpo, ops, rewards, training
    from grpokern._patch import patch, unpatch
    from grpokern._patch.generate import PatchedGenerate
    from grpokern._rollout.engine import Engine
    from grpokern._rollout.generate import generate
    from grpokern._rollout.result import Rollout, Stats
    from grpokern._score.result import Scores
    from grpokern._score.score import score
    from grpokern.ops._cache import KVCache

__all__ = [
    "Engine",
    "KVCache",
    "PatchedGenerate",
    "Rollout",
    "Scores",
    "Stats",
    "UnsupportedError",
    "generate",
    "grpo",
    "ops",
    "patch",
    "rewards",
    "score",
    "training",
    "unpatch",
]

# Loaded at first use, since importing torch takes seconds.
_HOMES = {
    "Engine": "_rollout.engine",
    "KVCache": "ops._cache",
    "Rollout": "_rollout.result",
    "PatchedGenerate": "_patch.generate",
    "Scores": "_score.result",
    "Stats": "_rollout.result",
    "generate": "_rollout.generate",
    "patch": "_patch",
    "score": "_score.score",
    "unpatch": "_patch",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'grpokern' has no attribute {name!r}")
    module = _import_module(f"grpokern.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
