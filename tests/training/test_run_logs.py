"""What a run reports: metrics, samples, the plot and trackers."""

import json
from dataclasses import replace

import pytest
import torch
from accelerate import PartialState

from grpokern import grpo
from grpokern.training._run import logs
from runs import ROWS, low_token, records, weights


def test_every_metric_is_logged(config):
    def reward(completions, log_metric, log_extra, **columns):
        log_metric("characters", sum(map(len, completions)))
        log_metric("loss", 99)
        log_extra("echo", completions)
        return low_token(**columns)

    config = replace(config, kl_coef=0.1, inner_epochs=3, learning_rate=3e-3, prompts_per_step=6)
    folder = grpo.train(config, reward, ROWS)
    phases = [f"{phase}_seconds" for phase in ("rollout", "reward", "update", "optimizer")]
    positive = ["reward", "length", "entropy", "kl", "clip_fraction", "grad_norm", "characters", *phases]
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        assert all(row[key] > 0 for key in positive) and row["loss"] != 99
        assert row.keys() >= {"step", "truncated_share", "zero_advantage_share", "logprob_gap"}
        assert sum(row[key] for key in phases) <= row["step_seconds"]
    assert torch.load(folder / "checkpoint.pt")["optimizer"]["state"][0]["step"] == 6

    samples = records(folder, "samples")
    assert [(row["step"], row["reward"]) for row in samples] == [(1, 1), (1, 0), (2, 1), (2, 0)]
    for row in samples:
        assert row["extra"] == {"echo": row["completion"]}
        assert row["prompt"] == ROWS[int(row["problem"].removeprefix("dataset[")[:-1])]["prompt"]


def test_evaluations_come_when_due_and_leave_training_alone(config, tmp_path):
    often = grpo.train(replace(config, steps=5, eval_every=2, log_samples=0), low_token, ROWS)
    twice = grpo.train(replace(config, steps=5, out=tmp_path / "twice"), low_token, ROWS)
    assert [row["step"] for row in records(often, "eval")] == [0, 2, 4, 5]
    assert records(often, "eval")[::3] == records(twice, "eval") and not (often / "samples.jsonl").exists()
    torch.testing.assert_close(weights(often / "model"), weights(twice / "model"), atol=0, rtol=0)


@pytest.fixture
def own_accelerate_state(monkeypatch):
    monkeypatch.setattr(PartialState, "_shared_state", {})


def test_tensorboard_shows_each_step_once_after_a_resume(config, own_accelerate_state):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = replace(config, steps=4, save_every=2, report_to="tensorboard", stop=["a", "b"])

    def interrupted(trainer_state, **columns):
        if trainer_state.global_step == 3:
            raise KeyboardInterrupt
        return low_token(**columns)

    with pytest.raises(KeyboardInterrupt):
        grpo.train(config, interrupted, ROWS)
    folder = grpo.train(replace(config, resume=True), low_token, ROWS)
    board = events.EventAccumulator(str(folder / "tensorboard")).Reload()
    for tag, log in ("train/reward", "metrics"), ("eval/reward", "eval"):
        expected = [(row["step"], pytest.approx(row["reward"])) for row in records(folder, log)]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected


def test_wandb_offline(config, own_accelerate_state, tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    for name, value in (settings | {f"{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    seen, finish = {}, logs.WandBTracker.finish

    def reading(tracker):
        tracker.run.log({}, commit=True)
        seen.update(dict(tracker.run.summary), group_size=tracker.run.config["group_size"])
        finish(tracker)

    monkeypatch.setattr(logs.WandBTracker, "finish", reading)
    try:
        folder = grpo.train(replace(config, report_to="wandb"), low_token, ROWS)
    finally:
        wandb.teardown()
    expected = records(folder)[-1]["entropy"], records(folder, "eval")[-1]["length"], 4
    assert (seen["train/entropy"], seen["eval/length"], seen["group_size"]) == pytest.approx(expected)
    assert list(folder.glob("wandb/offline-run-*/*.wandb"))


def test_a_missing_tracker_is_named_before_the_run(config, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "get_available_trackers", list)
    with pytest.raises(ValueError, match="pip install wandb"):
        grpo.train(replace(config, report_to="wandb"), low_token, ROWS)
    assert not (tmp_path / "run").exists()
