"""The scheduler and its tree of pages under random moves. scheduler_moves.c holds the invariants."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ["tests/support/scheduler_moves.c", "csrc/engine/cache.c", "kernels/status.c"]
SOURCES += [f"csrc/engine/rollout/{name}.c" for name in ("scheduler", "tree", "request", "buffers", "states")]


def test_no_page_is_lost_or_owned_twice(tmp_path):
    compiler = shutil.which("gcc") or shutil.which("cc")
    if compiler is None or not all((ROOT / source).exists() for source in SOURCES):
        pytest.skip("the scheduler's test needs a C compiler and the sources")
    program = tmp_path / "moves"
    subprocess.run([compiler, "-std=c11", "-O1", "-Icsrc", "-Ikernels", *SOURCES, "-o", program], cwd=ROOT, check=True)
    result = subprocess.run([program, "0", "6000"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    words = result.stdout.split()
    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    assert len(counts) == 14 and min(counts.values()) > 1000, f"a kind of move was hardly made: {counts}"
