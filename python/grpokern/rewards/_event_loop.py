"""Runs async rewards on one loop, since clients bind to theirs; in a thread, since a notebook's is already running."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

# By process id: a fork copies the loop but not its thread, and closing the copy would disturb the parent's.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def submit(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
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
