"""Finds the rewards, the tools and the environment that settings name."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokern.rewards import boxed_reward, math_reward

Function = Callable[..., Any]
Reward = Function | Sequence[Function]  # several are summed

_NAME = r"\s*(.+?):([\w.]+)\s*(?:,|$)"
_FORMS = {
    "reward": "MODULE:FUNCTION or FILE.py:FUNCTION, as in my_rewards:score",
    "tools": "MODULE:FUNCTION or FILE.py:FUNCTION, as in my_tools:search",
    "environment": "one MODULE:CLASS or FILE.py:CLASS, as in my_games:Maze",
}


def functions_of(reward: Reward | None) -> list[Function]:
    functions = [math_reward] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    checked = [function for function in functions if callable(function)]
    if not functions or len(checked) < len(functions):
        raise TypeError(f"reward must be a function or a list of functions, not {reward!r:.80}")
    return checked


def needs_answers(reward: Reward | None) -> bool:
    """Whether every row must have a gold answer that the built-in rewards can read."""
    return any(function is math_reward or function is boxed_reward for function in functions_of(reward))


def load_named(specs: Mapping[str, str]) -> dict[str, list[Function]]:
    """For each setting, what `module:name` or `path/file.py:name` stands for, or several with commas between.

    A file is run once, so that a reward and a tool in it share its globals.
    """
    modules: dict[str | Path, ModuleType] = {}
    found: dict[str, list[Function]] = {}
    for setting, spec in specs.items():
        names = re.findall(_NAME, spec)
        if not names or re.sub(_NAME, "", spec).strip() or (setting == "environment" and len(names) > 1):
            raise ValueError(f"{setting} must be {_FORMS[setting]}, not {spec!r}")
        for source, name in names:
            path = Path(source).expanduser().resolve() if source.endswith(".py") or "/" in source else None
            if (key := path or source) not in modules:
                modules[key] = _module(setting, source, path)
            found.setdefault(setting, []).append(_member(setting, modules[key], source, name))
    return found


def raised_at(error: BaseException) -> str:
    """The error with its innermost line, for a message that is shown with no traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    while len(frames) > 1 and frames[-1].name == "exit":  # W&B puts a function of its own in place of sys.exit
        frames.pop()
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{'' if isinstance(error, SyntaxError) else place}: {error}".removesuffix(": ")


def _module(setting: str, source: str, path: Path | None) -> ModuleType:
    if path and not (path.suffix == ".py" and path.is_file()):
        raise ValueError(f"{setting}: there is no Python file {path}")
    try:
        with _importing_from(path.parent if path else Path.cwd()):
            return _run_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not path and f"{source}.".startswith(f"{error.name}."):
            raise ValueError(f"{setting}: there is no module {source!r}, installed or in {Path.cwd()}") from None
        raise ValueError(f"{setting}: importing {source} raised {raised_at(error)}") from error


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


def _member(setting: str, module: ModuleType, source: str, name: str) -> Function:
    wants_class = setting == "environment"
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        kinds, is_one = ("classes", inspect.isclass) if wants_class else ("functions", inspect.isfunction)
        known = [key for key, value in vars(module).items() if is_one(value) and key[0] != "_"]
        file = getattr(module, "__file__", None) or f"the built-in module {source}"
        raise ValueError(f"{setting}: {file} has no {name!r}; its {kinds} are {known!r:.200}") from None
    except SystemExit as error:  # a lazy module imports here
        raise ValueError(f"{setting}: importing {source}:{name} raised {raised_at(error)}") from error
    if wants_class and not inspect.isclass(function.func if isinstance(function, partial) else function):
        raise ValueError(f"{setting}: {source}:{name} must be a class, but is of type {type(function).__name__}")
    if not wants_class and (not callable(function) or inspect.isclass(function)):
        kind = "a class: name an instance of it" if callable(function) else f"of type {type(function).__name__}"
        raise ValueError(f"{setting}: {source}:{name} must be a function, but is {kind}")
    found: Function = function
    return found
