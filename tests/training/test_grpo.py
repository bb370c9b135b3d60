import argparse
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from grpokern import grpo
from grpokern._cli import train
from grpokern.training._setup import choose
from runs import ROWS, low_token, records, save_start, weights


def test_each_epoch_visits_every_problem():
    order = [index for step in range(1, 8) for index in choose(7, step, grpo.Config(prompts_per_step=3))]
    epochs = order[:7], order[7:14], order[14:]
    assert [sorted(epoch) for epoch in epochs] == [list(range(7))] * 3
    assert epochs[0] != epochs[1]


def test_learns_and_saves(backend, config, tmp_path):
    start = save_start(tmp_path / "start", backend)
    config = replace(config, model=start, device=backend.device.type, steps=12, prompts_per_step=8, kl_coef=0.01)
    held_out = [{"prompt": f"Say {index}:"} for index in range(40, 240)]
    folder = grpo.train(config, low_token, {"train": ROWS, "test": held_out})

    before, after = records(folder, "eval")
    assert (before["step"], after["step"], after["problems"]) == (0, 12, 200)
    assert after["reward"] > before["reward"] + 0.25
    metrics = records(folder)
    assert [row["step"] for row in metrics] == list(range(1, 13))
    assert metrics[0]["kl"] < 1e-6 < metrics[-1]["kl"]
    # A rollout from stale weights would be far off.
    assert max(row["logprob_gap"] for row in metrics) < 1e-4 + 16 * torch.finfo(backend.dtype).eps
    trained = torch.load(folder / "checkpoint.pt", map_location="cpu")["model"]
    torch.testing.assert_close(weights(folder / "model"), trained, atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(folder / "model").encode("a") == AutoTokenizer.from_pretrained(start).encode(
        "a"
    )


@pytest.mark.parametrize("on_modules", [False, True], ids=["on the pass", "on the model's modules"])
def test_compiled_run_equals_an_eager_one(config, tmp_path, monkeypatch, on_modules):
    monkeypatch.setattr("grpokern._models.trained.has_global_hooks", lambda: on_modules)
    eager = grpo.train(replace(config, out=tmp_path / "eager"), low_token, ROWS)
    torch.compiler.reset()
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = grpo.train(replace(config, compile=True), low_token, ROWS)
    assert len(graphs) == on_modules
    assert records(compiled) == [pytest.approx(row, abs=1e-5) for row in records(eager)]


def test_a_non_finite_gradient_never_reaches_the_weights(config, monkeypatch):
    monkeypatch.setattr(grpo, "_clipped_loss", lambda logprobs, *_: (logprobs * torch.inf, logprobs > 0))
    with pytest.warns(UserWarning, match="not finite"):
        folder = grpo.train(config, low_token, ROWS)
    assert [row["grad_norm"] for row in records(folder)] == [None, None]
    torch.testing.assert_close(weights(folder / "model"), weights(config.model), atol=0, rtol=0)


def test_truncated_completions_get_no_reward(config):
    folder = grpo.train(replace(config, max_new_tokens=2), lambda completions, **_: [1] * len(completions), ROWS)
    for row in records(folder):
        assert 0 < row["reward"] == pytest.approx(1 - row["truncated_share"]) and row["reward"] < 1


def test_truncated_completions_can_keep_their_reward(config):
    config = replace(config, max_new_tokens=2, reward_truncated=True)
    for row in records(grpo.train(config, lambda completions, **_: [1] * len(completions), ROWS)):
        assert row["reward"] == 1 and row["truncated_share"] > 0


def test_reward_is_called_as_trl_calls_it(config, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_start(tmp_path / "chat"))
    tokenizer.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "chat")
    chat, calls = [{"role": "user", "content": "Hi"}], []
    config = replace(config, model=tmp_path / "chat", steps=1, prompts_per_step=1)
    grpo.train(config, lambda **columns: calls.append(columns) or [0] * 4, [{"prompt": chat, "topic": "cats"}])
    (call,) = calls
    assert (call["prompts"], call["topic"]) == ([chat] * 4, ["cats"] * 4)
    texts = tokenizer.batch_decode(call["completion_ids"], skip_special_tokens=True)
    assert call["completions"] == [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, **_: [float("nan")] * len(completions), r"reward gave nan for dataset\[\d+\], completion"),
        (lambda completions, **_: [None] * len(completions), "reward gave None"),
        (lambda **_: 1.0, "one number for each of 4 completions"),
    ],
)
def test_a_bad_reward_stops_the_run(config, reward, message):
    with pytest.raises(ValueError, match=message):
        grpo.train(config, reward, ROWS)


def test_a_long_prompt_is_reported_before_anything_is_written(config, tmp_path):
    with pytest.raises(ValueError, match=r"dataset\[40\]: the prompt has 70 tokens"):
        grpo.train(config, dataset=[*ROWS, {"prompt": "x" * 70, "answer": 1}])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "setting",
    [
        {"steps": -1},
        {"steps": 2.5},
        {"group_size": 1},
        {"temperature": 0},
        {"learning_rate": float("nan")},
        {"kl_coef": "0.1"},
        {"seed": None},
        {"resume": "no"},
        {"out": ""},
        {"device": "gpu"},
        {"inner_epochs": 0},
        {"lora_rank": -1},
        {"report_to": "tensorboard,mlflow"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(setting))} "):
        grpo.Config(**setting)


def test_command_line(config, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"question": f"{i}+1?", "answer": i + 1}) for i in range(20))
    )
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    flags = ["--model", config.model, "--data", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "run")]
    flags += ["--seed", "3", "--max-new-tokens", "4", "--device", "cpu"]
    train.run(parser.parse_args([*flags, "--steps", "1"]))
    train.run(parser.parse_args([*flags, "--steps", "2", "--resume"]))
    assert [row["step"] for row in records(tmp_path / "run")] == [1, 2]
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    assert (stored["seed"], stored["learning_rate"], stored["max_new_tokens"]) == (3, 1e-6, 4)


def test_flags_load_without_torch():
    code = "import sys, grpokern._cli.train, grpokern._cli.evaluate; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_later_step_may_have_no_reward_also_after_a_resume(config):
    def reward(completion_ids, trainer_state, **_):
        return [None if trainer_state.global_step == 1 else float(ids[0] < 64) for ids in completion_ids]

    folder = grpo.train(replace(config, steps=1, eval_problems=0), reward, ROWS)
    grpo.train(replace(config, steps=3, eval_problems=0, resume=True), reward, ROWS)
    assert [row["reward"] is None for row in records(folder)] == [False, True, False]
