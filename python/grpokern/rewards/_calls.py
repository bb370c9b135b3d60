"""Calls a user's tools and environments, plain or async, so that a slow one holds up only its own episode."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from grpokern.rewards._event_loop import may_hang, submit

_Outcome = tuple[Any, BaseException | None]  # a value, since futures treat some exceptions as their own
_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[_Outcome]] | None]


class TooSlow(TimeoutError):
    """Ours, and never one that the user's code raised."""


class Caller:
    """One for each episode. Its plain calls share a thread, since such things as SQLite's connections keep to one."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._jobs: _Jobs | None = None

    async def __call__(self, name: str, function: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                value, error = await self._on_thread(function)
                if inspect.isawaitable(value):
                    value, error = await asyncio.wrap_future(submit(_awaited(value)))
        except TimeoutError:
            raise TooSlow(f"{name} did not return within {self._seconds:g} s") from None
        if error is None:
            return value
        # `sys.exit()` would end the run as if it had succeeded.
        raise error if isinstance(error, Exception) else RuntimeError(repr(error)).with_traceback(error.__traceback__)

    async def _on_thread(self, function: Callable[[], Any]) -> _Outcome:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), name="grpokern episode", daemon=True).start()
        outcome: Future[_Outcome] = Future()
        self._jobs.put((function, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self.release()  # a thread can't be stopped, so the next call gets another
            raise

    def release(self) -> None:
        """The thread ends once it is idle."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: _Jobs) -> None:
    for function, outcome in iter(jobs.get, None):
        if outcome.set_running_or_notify_cancel():
            try:
                result: _Outcome = function(), None
            except BaseException as error:
                result = None, error
            outcome.set_result(result)


async def _awaited(value: Awaitable[Any]) -> _Outcome:
    may_hang.set(True)
    try:
        return await value, None
    except BaseException as error:
        return None, error
