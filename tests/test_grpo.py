import argparse
import copy
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from grpokern import _cli_train, grpo
from models import hf_logprobs, random_prompts, tiny_model

ROWS = [{"prompt": f"Say {index}:", "answer": index} for index in range(40)]
STOPS = list(range(0, 257, 3))  # many EOS ids, so that random completions end


def save_start(folder, target=None):
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    Qwen2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    model = tiny_model("qwen2", target, vocab_size=len(pieces), eos_token_id=STOPS, max_position_embeddings=64)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_start(tmp_path_factory.mktemp("start"))


@pytest.fixture
def config(start, tmp_path):
    sizes = {"steps": 2, "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 8}
    return grpo.Config(model=start, out=tmp_path / "run", learning_rate=1e-3, device="cpu", **sizes)


def low_token(completion_ids, **_):
    return [float(ids[0] < 64) for ids in completion_ids]


def records(folder, name="metrics"):
    rows = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.endswith("seconds")} for row in rows]


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()


def random_batch(model, rewards):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    n = rewards.shape[1]
    prompts = [prompt for prompt in random_prompts(*range(3, 3 + len(rewards))) for _ in range(n)]
    completions = random_prompts(*torch.randint(1, 9, (len(prompts),)).tolist())
    logprobs = hf_logprobs(model, prompts, completions).split([len(row) for row in completions])
    padded = torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True)
    return grpo._Batch(prompts, completions, padded, rewards, [False] * len(prompts))


@pytest.mark.parametrize("kl_coef", [0, 0.3])
@pytest.mark.parametrize("budget", [1, 17, 60, 4096])
def test_gradient_is_dr_grpos_however_it_is_cut(budget, kl_coef):
    model = tiny_model("qwen2")
    reference = copy.deepcopy(model)
    with torch.no_grad():
        reference.model.norm.weight *= 0.8
    batch = random_batch(model, [[1, 0, 0], [0.1, 0.1, 0.1], [0, 0, 0], [0.5, 1, -2], [1, 1, 0]])

    for row, (prompt, completion) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        logprobs = (logits / 0.7).log_softmax(-1)[range(len(completion)), completion]
        ratio = (hf_logprobs(reference, [prompt], [completion], 0.7) - logprobs).exp()
        advantage = (batch.rewards.flatten()[row] - batch.rewards[row // 3].mean()).item()
        ((-advantage * logprobs + kl_coef * (ratio - 1 - ratio.log())).sum() / (15 * 10)).backward()
    expected = [parameter.grad for parameter in model.parameters()]

    model.zero_grad()
    config = grpo.Config(max_new_tokens=10, temperature=0.7, kl_coef=kl_coef, micro_batch_tokens=budget)
    metrics = grpo._accumulate_gradient(model, reference if kl_coef else None, batch, config)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected, atol=2e-5, rtol=1e-4)
    assert metrics["zero_advantage_share"] == pytest.approx(0.4)


def test_equal_reward_groups_are_left_out(monkeypatch):
    model, scored, score = tiny_model("qwen2"), [], grpo.score
    monkeypatch.setattr(grpo, "score", lambda m, prompts, *a, **k: scored.extend(prompts) or score(m, prompts, *a, **k))
    batch = random_batch(model, [[1, 1], [0, 1], [0, 0]])
    grpo._accumulate_gradient(model, None, batch, grpo.Config(max_new_tokens=8))
    assert scored == batch.prompt_ids[2:4]


def test_a_step_without_advantages_still_measures_the_gap():
    model = tiny_model("qwen2")
    batch = random_batch(model, [[0.1, 0.1, 0.1], [0, 0, 0]])
    batch.logprobs[batch.logprobs != 0] += 0.25
    metrics = grpo._accumulate_gradient(model, None, batch, grpo.Config(max_new_tokens=8))
    assert metrics["logprob_gap"] == pytest.approx(0.25, abs=1e-4)
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_clip_stops_the_gradient_only_in_the_favoured_direction():
    logprobs = torch.tensor([0.7, 1.0, 1.3] * 2).log().requires_grad_()
    grpo._clipped_loss(logprobs, torch.zeros(6), torch.tensor([1.0] * 3 + [-1.0] * 3)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.7, -1, 0, 0, 1, 1.3])


@pytest.mark.parametrize("budget", [1, 12, 25, 40, 90, 1000])
def test_micro_batches_keep_groups_whole_where_they_fit(budget):
    batch = random_batch(tiny_model("qwen2"), [[0] * 4] * 8)
    groups = [range(first, first + 4) for first in range(0, 32, 4)]
    cuts = list(grpo._micro_batches(groups, batch, budget))

    def tokens(rows):
        prompts = {tuple(batch.prompt_ids[row]) for row in rows}
        return sum(map(len, prompts)) + sum(len(batch.completion_ids[row]) for row in rows)

    assert [row for rows in cuts for row in rows] == list(range(32))
    assert all(tokens(rows) <= budget or len(rows) == 1 for rows in cuts)
    assert all(any(set(group) <= set(rows) for rows in cuts) for group in groups if tokens(group) <= budget)


def test_each_epoch_visits_every_problem():
    order = [index for step in range(1, 8) for index in grpo._choose(7, step, grpo.Config(prompts_per_step=3))]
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


@pytest.mark.parametrize("stop_at_call", [2, 5], ids=["before any checkpoint", "after one"])
def test_resumed_run_equals_an_unbroken_one(config, tmp_path, stop_at_call):
    config = replace(config, steps=5, save_every=2, kl_coef=0.1)
    unbroken = grpo.train(replace(config, out=tmp_path / "unbroken"), low_token, ROWS)
    calls = iter(range(1, 100))

    def interrupted(**columns):
        if next(calls) == stop_at_call:
            raise KeyboardInterrupt
        return low_token(**columns)

    with pytest.raises(KeyboardInterrupt):
        grpo.train(config, interrupted, ROWS)
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    grpo.train(replace(config, resume=True, steps=3), low_token, ROWS)
    resumed = grpo.train(replace(config, resume=True), low_token, ROWS)
    assert (records(resumed), records(resumed, "eval")) == (records(unbroken), records(unbroken, "eval"))
    torch.testing.assert_close(weights(resumed / "model"), weights(unbroken / "model"), atol=0, rtol=0)


def test_compiled_run_equals_an_eager_one(config, tmp_path):
    eager = grpo.train(replace(config, out=tmp_path / "eager"), low_token, ROWS)
    torch.compiler.reset()
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = grpo.train(replace(config, compile=True), low_token, ROWS)
    assert len(graphs) == 1
    assert records(compiled) == [pytest.approx(row, abs=1e-5) for row in records(eager)]


def test_a_failed_save_keeps_the_last_checkpoint(config, monkeypatch):
    folder = grpo.train(config, low_token, ROWS)
    saved = (folder / "checkpoint.pt").read_bytes()

    def full_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        grpo.train(replace(config, resume=True, steps=3), low_token, ROWS)
    assert (folder / "checkpoint.pt").read_bytes() == saved
    assert not list(folder.glob("*.partial"))


def test_an_old_run_is_never_overwritten(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (grpo.train(replace(config, out=None, seed=seed), low_token, ROWS) for seed in (0, 1))
    assert (str(first), str(second)) == ("runs/1", "runs/2")
    before = records(first)
    assert before != records(second)
    for changes, error, message in [
        ({}, FileExistsError, "--resume"),
        ({"out": "runs", "resume": True}, FileExistsError, "is not empty"),
        ({"out": None, "resume": True}, ValueError, "resume needs out"),
        ({"resume": True, "seed": 5}, ValueError, "seed was 0 and is now 5"),
        ({"resume": True, "steps": 1}, ValueError, "is at step 2"),
    ]:
        with pytest.raises(error, match=message):
            grpo.train(replace(config, **{"out": first, **changes}), low_token, ROWS)
    assert records(first) == before


def test_an_unreadable_checkpoint_is_named(config):
    path = grpo.train(config, low_token, ROWS) / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        grpo.train(replace(config, resume=True), low_token, ROWS)
    torch.save({"format": 2}, path)
    with pytest.raises(ValueError, match="has format 2"):
        grpo.train(replace(config, resume=True), low_token, ROWS)


def test_a_non_finite_gradient_never_reaches_the_weights(config, monkeypatch):
    monkeypatch.setattr(grpo, "_clipped_loss", lambda logprobs, *_: logprobs * torch.inf)
    with pytest.warns(UserWarning, match="not finite"):
        folder = grpo.train(config, low_token, ROWS)
    assert [row["grad_norm"] for row in records(folder)] == [None, None]
    torch.testing.assert_close(weights(folder / "model"), weights(config.model), atol=0, rtol=0)


def test_truncated_completions_get_no_reward(config):
    folder = grpo.train(replace(config, max_new_tokens=2), lambda completions, **_: [1] * len(completions), ROWS)
    for row in records(folder):
        assert 0 < row["reward"] == pytest.approx(1 - row["truncated_share"]) and row["reward"] < 1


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
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(setting))} "):
        grpo.Config(**setting)


def test_command_line(start, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"question": f"{i}+1?", "answer": i + 1}) for i in range(20))
    )
    parser = argparse.ArgumentParser()
    _cli_train.add_arguments(parser)
    flags = ["--model", start, "--data", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "run"), "--seed", "3"]
    flags += ["--max-new-tokens", "4", "--device", "cpu"]
    _cli_train.run(parser.parse_args([*flags, "--steps", "1"]))
    _cli_train.run(parser.parse_args([*flags, "--steps", "2", "--resume"]))
    assert [row["step"] for row in records(tmp_path / "run")] == [1, 2]
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    assert (stored["seed"], stored["learning_rate"], stored["max_new_tokens"]) == (3, 1e-6, 4)


def test_flags_load_without_torch():
    code = "import sys, grpokern._cli_train; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
