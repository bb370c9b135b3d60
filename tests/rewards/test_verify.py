"""The process that runs Math-Verify: its limits, and its life beside threads, forks and signals."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from grpokern.rewards import _verify, math_reward

pytestmark = pytest.mark.timeout(120)

TOWER = r"\boxed{9^{9^{9^9}}}"  # one power in C, which no Python signal handler can stop


def check(n=2):
    assert math_reward([rf"\boxed{{{n} + x}}", rf"\boxed{{{n} - x}}"], [f"x + {n}"] * 2) == [1, 0]


def processes():
    check()
    first = psutil.Process(_verify._worker.process.pid)
    return [first, *first.children()]


def run(source, tmp_path):
    (tmp_path / "main.py").write_text(f"import os, signal, sys\nfrom grpokern.rewards import math_reward\n{source}")
    # The worker shares the pipe for errors, so this returns only once the worker is gone too.
    return subprocess.run(
        [sys.executable, tmp_path / "main.py"], capture_output=True, text=True, start_new_session=True
    )


def test_the_limit_holds_in_any_thread_and_needs_no_new_start(monkeypatch):
    first = processes()[0]
    monkeypatch.setattr(_verify, "SECONDS", 0.5)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match=r"more than 0.5 s on '9\^") as caught:
        assert pool.submit(math_reward, [TOWER, "#### 9^{9^{9^9}}", "9"], [9] * 3).result() == [0, 0, 1]
    monkeypatch.undo()
    assert len(caught) == 1 and processes()[0] == first


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 17)))


def test_the_worker_is_small():
    for process in processes():
        assert process.rlimit(resource.RLIMIT_AS)[0] <= 2 << 30
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


def test_a_fork_starts_its_own_worker_even_while_the_lock_is_held():
    before = processes()
    with _verify._lock:
        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
    child.join()
    assert child.exitcode == 0 and processes() == before


def test_the_worker_outlasts_a_scheduler_s_signal_and_is_replaced_if_killed():
    before = processes()
    for process in before:
        process.terminate()
    assert processes() == before
    before[1].kill()
    assert processes()[0] != before[0]


def test_ctrl_c_leaves_no_reply_behind(monkeypatch):
    check()
    monkeypatch.setattr(_verify, "SECONDS", 600)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        math_reward([TOWER], [9])
    check()


def test_a_worker_that_cannot_start_is_an_error(tmp_path, monkeypatch, capfd):
    (tmp_path / "math_verify.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    _verify._stop()
    with pytest.raises(ChildProcessError, match="did not start"):
        check()
    assert "a broken install" in capfd.readouterr().err


def test_a_script_runs_once_and_keeps_its_rewards_under_sigterm_to_its_group(tmp_path):
    source = """
from grpokern.rewards import _verify
print(math_reward(["4"], [4]), _verify._worker)
signal.signal(signal.SIGTERM, lambda *_: None)
signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGTERM))
math_reward(["x"], ["y"])
signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
print(sum(math_reward([f"{n} + x" for n in range(40)], [f"x + {n}" for n in range(40)])), "sympy" in sys.modules)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    result = run(source, tmp_path)
    assert (result.stdout, result.stderr, result.returncode) == ("[1.0] None\n40.0 False\n", "", 0)


@pytest.mark.parametrize("work", ["signal.pause()", f"math_reward([{TOWER!r}], [9])"], ids=["idle", "busy"])
@pytest.mark.slow
def test_the_worker_ends_with_its_parent(tmp_path, work):
    result = run(f"math_reward(['x'], ['y'])\nsignal.alarm(1)\n{work}", tmp_path)
    assert (result.stderr, result.returncode) == ("", -signal.SIGALRM)
