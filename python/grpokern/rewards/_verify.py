"""Compares two expressions with Math-Verify, in a process of its own, under a time limit.

Math-Verify's own limit works only in the main thread, and can't stop arithmetic that runs in C.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

SECONDS = 5.0  # for one comparison


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("_verify_worker.py")],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # out of reach of Ctrl-C, and of signals to the trainer's group
            )
        self.is_ready = False

    def compare(self, gold: str, answer: str) -> bool | str:
        """The verdict, or "late"."""
        if not self.is_ready:
            self.is_ready = bool(self.connection.recv())
        self.connection.send((gold, answer, SECONDS))
        reply: bool | str = self.connection.recv()
        return reply

    def stop(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


_lock = threading.Lock()
_worker: _Worker | None = None


def equal(gold: str, answer: str) -> bool:
    """Whether two pieces of LaTeX mean the same. False, with a warning, if that can't be decided."""
    with _lock:
        reply = _compare(gold, answer)
    if isinstance(reply, bool):
        return reply
    cause = f"took more than {SECONDS:g} s" if reply == "late" else "crashed"
    warnings.warn(f"Math-Verify {cause} on {answer!r:.80} against {gold!r:.80}, so its reward is 0", stacklevel=4)
    return False


def _compare(gold: str, answer: str) -> bool | str:
    global _worker
    for _ in range(2):  # a worker may be killed for a cause other than this answer
        worker = _worker = _worker or _Worker()
        try:
            return worker.compare(gold, answer)
        except (EOFError, ConnectionError):
            _stop()
        except BaseException:  # such as Ctrl-C; the reply that is due would be taken for the next answer's
            _stop()
            raise
    if not worker.is_ready:
        raise ChildProcessError(f"Math-Verify did not start under {sys.executable}; its error is printed above")
    return "crashed"


@atexit.register
def _stop() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker:
        worker.stop()


def _forget() -> None:
    """A forked process starts its own worker, and must not keep its parent's alive."""
    global _lock, _worker
    if _worker:
        _worker.connection.close()
        _worker.process.poll()  # finds that it is no child of ours, so that nothing warns of it
    _lock, _worker = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)
