"""How a benchmark reports, alone or under run.py."""

import json
import os
import sys

UNDER_RUNNER = "GRPOKERN_BENCHMARK_RUNNER"
ROW, READY = "[row] ", "[ready]"  # each starts a new line, since a progress bar leaves its own open


def describe(row: dict[str, object]) -> str:
    return ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())


def record(**row: object) -> None:
    """Reports a row of the table at once, so that a later failure can't lose it."""
    print(f"\n{ROW}{json.dumps(row)}" if UNDER_RUNNER in os.environ else describe(row), flush=True)


def wait_for_turn() -> None:
    """Under run.py, all tables import and compile side by side, and each then has the machine to itself."""
    if UNDER_RUNNER not in os.environ:
        return
    import torch

    torch.cuda.empty_cache()
    print(f"\n{READY}", flush=True)
    if not sys.stdin.readline():
        sys.exit("run.py has ended")
