"""Runs async rewards and tools on one loop, since clients bind to theirs; in a thread, since a notebook has its own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

# By process id: a fork copies the loop but not its thread, and closing the copy would disturb the parent's.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
may_hang = ContextVar("may_hang", default=False)  # set in a task that is given up on after a time


class _Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. A hung call would take one of a pool's few threads, which Python waits for at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        call = partial(function, *arguments, **keywords)
        return _in_thread(call) if may_hang.get() else super().submit(call)


def _in_thread(function: Callable[[], T]) -> Future[T]:
    """A thread of its own, which does not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="grpokern", daemon=True).start()
    return future


def run_apart(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a loop of its own, which no code of the user's can block. Ctrl-C cancels it, and lets it clean up."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended = _in_thread(partial(loop.run_until_complete, task))
    try:
        return ended.result()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        wait([ended])
        loop.close()


def submit(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_Executor())
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=_run, args=(loop,), name="grpokern rewards", daemon=True).start()
        else:  # another thread was first
            loop.close()
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[os.getpid()])


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that raises these stops the loop. Whatever awaits that task gets them once the loop runs again.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
