"""The program that runs Math-Verify for `_verify.py`. Its standard input is a two-way connection.

It loads the library once, and forks a child to answer. The kernel's timer ends that child, even in the middle of a
big-integer power, and the next fork takes its place at once.
"""

import logging
import os
import re
import resource
import signal
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

_MEMORY = 2 << 30  # bytes of address space
_IN_BASE = re.compile(r"(?<![\w.])(\d+)_(?:\{(\d+)\}|(\d+))")


def _equal(gold: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    spelling = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=spelling)]
    texts = [_IN_BASE.sub(r"\\text{\1base\2\3}", text) for text in (gold, answer)]  # else 52_8 and 52_9 are both 52
    parsed = [
        parse(rf"\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=None) for text in texts
    ]
    return bool(verify(*parsed, allow_set_relation_comp=True, timeout_seconds=None))


def _serve(parent: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            gold, answer, seconds = parent.recv()
            signal.setitimer(signal.ITIMER_REAL, seconds)
            equal = _equal(gold, answer)
            signal.setitimer(signal.ITIMER_REAL, 0)
            parent.send(equal)


def _limit_memory() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY if soft == resource.RLIM_INFINITY else min(soft, _MEMORY), hard))


def _main() -> None:
    # A scheduler signals every process of a job, and the trainer still needs this step's rewards.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    for number in signal.SIGALRM, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    logging.disable()
    warnings.simplefilter("ignore")

    # SymPy imports, and the parser builds its tables, at first use.
    _equal(r"\frac{\sqrt{2}}{2} + \sin x", r"(x + 1)^2 - 3\pi")
    _equal(r"x = 1", r"y = 0.5")
    _limit_memory()
    parent = Connection(0)
    with suppress(ConnectionError):
        parent.send("ready")
        while child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status != -signal.SIGALRM:
                return
            parent.send("late")
        _serve(parent)


if __name__ == "__main__":
    _main()
