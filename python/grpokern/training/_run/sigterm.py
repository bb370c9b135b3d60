"""Puts off SIGTERM, so that a run can save its step first."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STATUS = 128 + signal.SIGTERM  # as a shell reports a process that the signal ended

_forking = threading.local()


class _Handler:
    called = False

    def __call__(self, *_: Any) -> None:
        self.called = True


@contextmanager
def deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a way to ask whether it has come. A program's own handler is left alone.

    A second signal changes nothing: a scheduler and `torchrun` may each send one.
    """
    handler = _Handler()
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handler)
    try:
        yield lambda: handler.called
    finally:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


# A reward's pool ends its forked workers with SIGTERM, perhaps before they have run, so it is blocked over the fork.
def _before_fork() -> None:
    ours = isinstance(signal.getsignal(signal.SIGTERM), _Handler)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if ours else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
