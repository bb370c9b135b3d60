"""Calls reward functions as TRL does, and names the sample on which one fails."""

import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from grpokern._base.texts import folded
from grpokern.rewards._event_loop import submit
from grpokern.rewards._functions import Function, raised_at
from grpokern.rewards._trl import for_trl, is_from_trl

Lists = dict[str, list[Any]]  # keywords with an item for each completion
Describe = Callable[[int], str]  # names the sample at an index

_SAMPLE_KEYWORDS = ("prompts", "completions", "completion_ids")
_RUN_KEYWORDS = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Grades:
    values: list[float]  # NaN where every function gave None
    metrics: dict[str, float]
    extras: Lists


class Grader:
    """Sums the functions' rewards. A function gives None where it does not apply."""

    def __init__(self, functions: list[Function], columns: Iterable[str]) -> None:
        offered = [*_SAMPLE_KEYWORDS, *columns]
        self._callers = [_Caller(function, offered) for function in functions]
        names = [caller.name for caller in self._callers]
        for index, caller in enumerate(self._callers):
            caller.name += f"_{index + 1}" if names.count(caller.name) > 1 else ""

    def grade(self, lists: Lists, describe: Describe, step: int, steps: int) -> Grades:
        from transformers import TrainerState  # slow to import

        logged: defaultdict[str, list[float]] = defaultdict(list)
        extras: Lists = {}
        run = {
            "trainer_state": TrainerState(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda column, values: extras.setdefault(column, []).extend(values),
        }
        with ExitStack() as pending:  # Ctrl-C or an error cancels the async ones, which run side by side
            waits = [caller.start(lists, run, describe, pending) for caller in self._callers]
            results = [wait() for wait in waits]
        given = [[value for value in row if value is not None] for row in zip(*results, strict=True)]
        if len(results) > 1:
            for caller, values in zip(self._callers, results, strict=True):
                logged[f"rewards/{caller.name}"] += [value for value in values if value is not None]
        return Grades(
            values=[math.fsum(row) if row else math.nan for row in given],
            metrics={name: fmean(values) for name, values in logged.items() if values},
            extras={column: values for column, values in extras.items() if len(values) == len(given)},
        )


class _Caller:
    def __init__(self, function: Function, offered: list[str]) -> None:
        self._function, self._is_new, self._is_trl = function, True, is_from_trl(function)
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._keywords = {name: name for name in (*offered, *_RUN_KEYWORDS)}  # to the list or object that each gets
        try:
            # A decorator may add or fill arguments, so the function that it wraps says nothing certain.
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):  # a built-in
            return
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        spelt = {folded(name): name for name in offered}
        if self._is_trl and "answer" in spelt:
            spelt.setdefault("solution", spelt["answer"])
        for p in named:
            if p.name not in self._keywords and p.default is p.empty:
                if folded(p.name) not in spelt:
                    raise ValueError(f"reward {self.name} takes {p.name!r}, but the data gives it only {offered}")
                self._keywords[p.name] = spelt[folded(p.name)]
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            self._keywords = {p.name: self._keywords[p.name] for p in named if p.name in self._keywords}

    def start(
        self, lists: Lists, run: dict[str, Any], describe: Describe, pending: ExitStack
    ) -> Callable[[], list[float | None]]:
        """Calls the function, and returns a way to wait for its checked result."""
        wait = self._call(lists, run, pending)

        def finish() -> list[float | None]:
            try:
                result = self._without_run_if_needed(wait, lists)
            except Exception as error:
                error.add_note(
                    f"reward {self.name} raised {raised_at(error)}\n{self._blame(error, lists, run, describe)}"
                )
                raise
            return self._checked(result, len(lists["completions"]), describe)

        return finish

    def _call(self, lists: Lists, run: dict[str, Any], pending: ExitStack) -> Callable[[], Any]:
        # Copies, since a function may sort or empty the lists that the next one is to get.
        given = run | {name: list(values) for name, values in lists.items()}
        keywords = {name: given[key] for name, key in self._keywords.items() if key in given}
        try:
            result = self._function(**(for_trl(keywords) if self._is_trl else keywords))
            if inspect.isawaitable(result):
                future = submit(_awaited(result, self.name))
                pending.callback(future.cancel)
                return future.result
            result = list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
        except (Exception, SystemExit) as error:
            failure: Future[Any] = Future()
            failure.set_exception(error if isinstance(error, Exception) else _as_error(error, self.name))
            return failure.result
        return lambda: result

    def _call_and_wait(self, lists: Lists, run: dict[str, Any]) -> Any:
        with ExitStack() as pending:
            return self._call(lists, run, pending)()

    def _without_run_if_needed(self, wait: Callable[[], Any], lists: Lists) -> Any:
        """A function that treats all of its `**keywords` as lists gets only those that are."""
        is_new, self._is_new = self._is_new, False
        try:
            return wait()
        except TypeError:
            if is_new and self._keywords.keys() >= set(_RUN_KEYWORDS):
                with suppress(Exception):
                    result = self._call_and_wait(lists, {})
                    self._keywords = {name: key for name, key in self._keywords.items() if key in lists}
                    return result
            raise

    def _blame(self, error: Exception, lists: Lists, run: dict[str, Any], describe: Describe) -> str:
        """Halves the batch while a half raises the same error."""

        def raises(part: range) -> bool:
            try:
                self._call_and_wait({name: values[part.start : part.stop] for name, values in lists.items()}, run)
            except Exception as again:
                return (type(again), _line_of(again)) == (type(error), _line_of(error))
            return False

        rows = range(len(lists["completions"]))
        while len(rows) > 1:
            half = next(filter(raises, (rows[: len(rows) // 2], rows[len(rows) // 2 :])), None)
            if half is None:
                return f"on {len(rows)} completions together but on neither half of them, from {describe(rows[0])}"
            rows = half
        return f"on {describe(rows[0])}"

    def _checked(self, result: Any, count: int, describe: Describe) -> list[float | None]:
        result = result.tolist() if hasattr(result, "tolist") and getattr(result, "ndim", 1) < 2 else result
        if isinstance(result, str | Mapping | set) or not hasattr(result, "__len__") or len(result) != count:
            raise ValueError(
                f"reward {self.name} must return one number for each of {count} completions, not {result!r:.80}"
            )
        values: list[float | None] = []
        for index, value in enumerate(result):
            if value is not None and not _is_finite(value):
                raise ValueError(f"reward gave {value!r:.80} for {describe(index)} (from {self.name})")
            values.append(None if value is None else float(value))
        return values


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # not one number
        return False


def _line_of(error: Exception) -> list[tuple[str, int | None]]:
    return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)[-1:]]


async def _awaited(result: Awaitable[Any], name: str) -> Any:
    try:
        return await result
    except (SystemExit, KeyboardInterrupt) as error:
        raise _as_error(error, name) from error


def _as_error(error: BaseException, name: str) -> RuntimeError:
    """`sys.exit()` in a reward would end the run as if it had succeeded."""
    return RuntimeError(f"reward {name} raised {error!r}").with_traceback(error.__traceback__)
