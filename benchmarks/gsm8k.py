"""Trains a real model on GSM8K, and compares its answers to the whole test set before and after.

Flags that it doesn't know go to `grpokern train`, after the README's.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any

from grpokern._cli import main as grpokern
from harness import record, wait_for_turn

SETTINGS = (
    "--prompts-per-step 32 --max-new-tokens 384 --steps 150 --learning-rate 1.5e-5 --warmup-steps 8 "
    "--lr-schedule linear --save-every 150 --eval-problems 1319 --eval-every 30"
)
DECODINGS = {"greedy": "--temperature 0", "sampled": "--samples 4"}
PHASES = ("rollout", "reward", "update", "optimizer", "step")
Z = NormalDist().inv_cdf(0.975)


def lines(path: Path) -> list[dict[str, Any]]:
    with path.open() as file:
        return [json.loads(line) for line in file]


def accuracies(model: str, data: str, decoding: str, out: Path) -> dict[str, float]:
    """The share of right answers for each problem."""
    if grpokern(["eval", "--model", model, "--data", data, "--out", str(out), *DECODINGS[decoding].split()]):
        sys.exit(1)
    rewards: dict[str, list[float]] = {}
    for sample in lines(out):
        rewards.setdefault(sample["problem"], []).append(sample["reward"])
    return {problem: fmean(values) for problem, values in rewards.items()}


def paired(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """The mean of each problem's own change, with a 95% interval. Problems are the independent units."""
    changes = [after[problem] - before[problem] for problem in before]
    gain, margin = fmean(changes), Z * stdev(changes) / math.sqrt(len(changes))
    means = {"problems": len(changes), "before": fmean(before.values()), "after": fmean(after.values())}
    return means | {"gain": gain, "low": gain - margin, "high": gain + margin}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--data", default="gsm8k", help="or a folder with train.jsonl and test.jsonl")
    args, flags = parser.parse_known_args()
    wait_for_turn()

    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), [*SETTINGS.split(), *flags]
        command = ["train", "--model", args.model, "--data", args.data, "--out", str(folder / "run"), *settings]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "grpokern", *command], check=True)
        seconds, metrics = time.perf_counter() - started, lines(folder / "run/metrics.jsonl")
        phases = {f"{phase}_seconds": fmean(step[f"{phase}_seconds"] for step in metrics) for phase in PHASES}
        means = {key: fmean(step[key] for step in metrics) for key in ("length", "zero_advantage_share", "logprob_gap")}
        record(kind="run", settings=" ".join(settings), seconds=seconds, **phases, **means)
        record(kind="training", rewards=" ".join(f"{step['reward']:.3f}" for step in metrics))
        for evaluation in lines(folder / "run/eval.jsonl"):
            record(kind="test", **evaluation)
        for decoding in DECODINGS:
            before, after = (
                accuracies(model, args.data, decoding, folder / f"{decoding}{index}.jsonl")
                for index, model in enumerate([args.model, str(folder / "run/model")])
            )
            record(kind=decoding, **paired(before, after))


if __name__ == "__main__":
    main()
