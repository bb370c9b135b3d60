"""Finds the reward functions that a setting names."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokern.rewards import boxed_reward, math_reward

Function = Callable[..., Any]
Reward = Function | Sequence[Function]  # several are summed

_NAME = r"\s*(.+?):([\w.]+)\s*(?:,|$)"


def functions_of(reward: Reward | None) -> list[Function]:
    functions = [math_reward] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    checked = [function for function in functions if callable(function)]
    if not functions or len(checked) < len(functions):
        raise TypeError(f"reward must be a function or a list of functions, not {reward!r:.80}")
    return checked


def needs_answers(reward: Reward | None) -> bool:
    """Whether every row must have a gold answer that the built-in rewards can read."""
    return any(function is math_reward or function is boxed_reward for function in functions_of(reward))


def load_reward(spec: str) -> list[Function]:
    """The functions of `module:function` or `path/file.py:function`, or of several with commas between."""
    names = re.findall(_NAME, spec)
    if not names or re.sub(_NAME, "", spec).strip():
        raise ValueError(f"reward must be MODULE:FUNCTION or FILE.py:FUNCTION, as in my_rewards:score, not {spec!r}")
    modules = {source: _module(source) for source in dict(names)}
    return [_function(modules[source], source, name) for source, name in names]


def raised_at(error: BaseException) -> str:
    """The error with its innermost line, for a message that is shown with no traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    while len(frames) > 1 and frames[-1].name == "exit":  # W&B puts a function of its own in place of sys.exit
        frames.pop()
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{'' if isinstance(error, SyntaxError) else place}: {error}".removesuffix(": ")


def _module(source: str) -> ModuleType:
    is_file = source.endswith(".py") or "/" in source
    path = Path(source).expanduser().resolve() if is_file else None
    if path and not (path.suffix == ".py" and path.is_file()):
        raise ValueError(f"reward: there is no Python file {path}")
    try:
        with _importing_from(path.parent if path else Path.cwd()):
            return _run_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not path and f"{source}.".startswith(f"{error.name}."):
            raise ValueError(f"reward: there is no module {source!r}, installed or in {Path.cwd()}") from None
        raise ValueError(f"reward: importing {source} raised {raised_at(error)}") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder then stays last on the path, where it serves the reward's later imports and hides no library."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("_reward_" + re.sub(r"\W", "_", str(path)), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # pickle and dataclasses look there
    spec.loader.exec_module(module)
    return module


def _function(module: ModuleType, source: str, name: str) -> Function:
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        file = getattr(module, "__file__", None) or f"the built-in module {source}"
        raise ValueError(f"reward: {file} has no {name!r}; its functions are {known!r:.200}") from None
    except SystemExit as error:  # a lazy module imports here
        raise ValueError(f"reward: importing {source}:{name} raised {raised_at(error)}") from error
    if not callable(function) or inspect.isclass(function):
        kind = "a class: name an instance of it" if callable(function) else f"of type {type(function).__name__}"
        raise ValueError(f"reward: {source}:{name} must be a function, but is {kind}")
    found: Function = function
    return found
