"""Training runs that test_train_ranks.py makes both on two ranks and on one. Under torchrun, this makes them all."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from grpokern import grpo
from grpokern.training._setup import choose
from runs import ROWS, low_token, small_config

BASE = {"steps": 2, "prompts_per_step": 4, "group_size": 6}
CASES = {
    "plain": {},
    "uneven": {"prompts_per_step": 3, "micro_batch_tokens": 20, "kl_coef": 0.1, "inner_epochs": 2},
    "lora": {"lora_rank": 2, "gradient_checkpointing": True, "kl_coef": 0.1},
    "papers": {
        **{"dynamic_sampling": True, "group_size": 2, "mini_batches": 2, "kl_coef": 0.1},
        **{"warmup_steps": 2, "top_p": 0.9, "stop": "e", "eval_samples": 3},
    },
    "one problem": {"prompts_per_step": 1, "eval_problems": 1},
    "repeated prompts": {"prompts_per_step": 5},
    "one mixed group": {"steps": 1},
    "no mixed group": {"steps": 1},
}


def run_case(name, start, out, **settings):
    """Returns the gradient of each optimizer step, and the last weights."""
    config, rows = replace(small_config(start, out), **BASE | CASES[name] | settings), ROWS
    if name == "repeated prompts":
        rows = ROWS[:2]
    elif name.endswith("mixed group"):  # if any, the step's last, which is rank 1's
        config, rows = replace(config, eval_problems=0), [{**row, "mixed": False} for row in ROWS]
        rows[choose(len(rows), 1, config)[-1]]["mixed"] = name == "one mixed group"

    def reward(completion_ids, mixed=None, log_metric=None, **_):
        log_metric("first_id", sum(ids[0] for ids in completion_ids) / len(completion_ids))
        return (
            low_token(completion_ids)
            if mixed is None
            else [m * ids[0] for m, ids in zip(mixed, completion_ids, strict=True)]
        )

    gradients, apply, weights = [], grpo._apply_gradient, []

    def recording(state, *others):
        gradients.append([parameter.grad.clone() for parameter in state.parameters])
        weights[:] = state.parameters
        return apply(state, *others)

    with mock.patch.object(grpo, "_apply_gradient", recording):
        grpo.train(config, reward, rows)
    return gradients, weights


def failure(config, reward=low_token):
    try:
        grpo.train(config, reward, ROWS)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(start, folder):
    rank = int(os.environ["RANK"])
    results = {name: run_case(name, start, folder / name) for name in CASES}
    for name in "uneven", "papers":
        run_case(name, start, folder / f"{name} resumed", steps=1)
        run_case(name, start, folder / f"{name} resumed", resume=True)

    def config(name, **settings):
        return replace(small_config(start, folder / name), **BASE | settings)

    results["reward"] = failure(config("reward"), lambda **columns: [1 / (1 - rank) for _ in columns["prompts"]])
    with mock.patch.object(grpo, "score", mock.Mock(side_effect=RuntimeError("broken")) if rank else grpo.score):
        results["update"] = failure(config("update", kl_coef=0.1))
    results["folder"] = failure(config("plain"))
    results["settings"] = failure(config("settings", seed=rank))
    torch.save(results, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    with mock.patch("grpokern.training._run.folder.Run._plot", return_value=None):
        main(sys.argv[1], Path(sys.argv[2]))
