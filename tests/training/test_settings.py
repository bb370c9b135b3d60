"""What each of the papers' settings does to a run."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpokern import grpo
from grpokern.training._run import folder as run_folder
from models import hf_logprobs
from runs import ROWS, assert_same_run, low_token, records, weights


def spy(monkeypatch, name):
    """The arguments and the result of each call of a function of the loop."""
    calls, function = [], getattr(grpo, name)

    def recording(*args, **keywords):
        calls.append((args, keywords, result := function(*args, **keywords)))
        return result

    monkeypatch.setattr(grpo, name, recording)
    return calls


@pytest.fixture
def config(config):
    return replace(config, eval_problems=0)


@pytest.fixture
def updates(monkeypatch):
    """For each optimizer step: its rate, and the weights and the gradient that it was given."""
    seen, step = [], torch.optim.AdamW.step

    def recording(optimizer):
        (group,) = optimizer.param_groups
        start, gradient = [p.detach().clone() for p in group["params"]], [p.grad.clone() for p in group["params"]]
        seen.append({"rate": group["lr"], "weights": start, "gradient": gradient})
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    return seen


def constant(completion_ids, **_):
    return [0] * len(completion_ids)


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [
        ("constant", 0, [1, 1, 1, 1, 1]),
        ("constant", 10, [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("linear", 0, [1, 0.8, 0.6, 0.4, 0.2]),
        ("linear", 2, [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", 2, [0.5, 1, 1, 0.75, 0.25]),
        ("cosine", 5, [0.2, 0.4, 0.6, 0.8, 1]),
    ],
)
def test_the_optimizer_follows_the_schedule(config, updates, schedule, warmup, factors):
    folder = grpo.train(replace(config, steps=5, lr_schedule=schedule, warmup_steps=warmup), low_token, ROWS)
    rates = [update["rate"] for update in updates]
    assert rates == pytest.approx([1e-3 * factor for factor in factors])
    assert [row["learning_rate"] for row in records(folder)] == rates


@pytest.mark.filterwarnings("ignore:.*gave no gradient")
def test_weight_decay_shrinks_weights_that_have_no_gradient(config):
    folder = grpo.train(replace(config, weight_decay=50), constant, ROWS)
    expected = {name: weight * 0.95**2 for name, weight in weights(config.model).items()}
    torch.testing.assert_close(weights(folder / "model"), expected)


@pytest.mark.parametrize("limit", [0, 0.01, 1])
def test_the_gradient_is_clipped_to_max_grad_norm(config, updates, limit):
    def large(**columns):
        return [100 * value for value in low_token(**columns)]

    (row,) = records(grpo.train(replace(config, steps=1, max_grad_norm=limit), large, ROWS))
    assert row["grad_norm"] > 2
    norm = torch.nn.utils.get_total_norm(updates[0]["gradient"]).item()
    assert norm == pytest.approx(limit or row["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"mini_batches": 3, "inner_epochs": 2, "kl_coef": 0.2},
        {"mini_batches": 2, "clip_low": 0.05, "clip_high": 0.5, "micro_batch_tokens": 20},
        {"inner_epochs": 2, "clip_low": 0.5, "clip_high": 0.05},
        {"mini_batches": 2, "dynamic_sampling": True},
    ],
    ids=str,
)
def test_each_update_has_the_gradient_of_its_mini_batch(config, updates, monkeypatch, settings):
    """Against the loss as the paper writes it, in a second step, where the policy that sampled is not the start."""
    config, collected = replace(config, prompts_per_step=6, max_grad_norm=0, **settings), spy(monkeypatch, "_collect")
    grpo.train(config, low_token, ROWS)
    count, batch = config.mini_batches * config.inner_epochs, collected[1][2][1]
    assert len(updates) == 2 * count and len(batch.problems) == 6

    def model_at(update):
        model = AutoModelForCausalLM.from_pretrained(config.model)
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(update["weights"]), model.parameters())
        return model

    start, sampler, size, bound = model_at(updates[0]), model_at(updates[count]), 24 // config.mini_batches, set()
    advantages = (batch.rewards - batch.rewards.mean(1, keepdim=True)).flatten().tolist()
    for number, update in enumerate(updates[count:]):
        model, first = model_at(update), number % config.mini_batches * size
        for row in range(first, first + size):
            prompt, completion, advantage = batch.prompt_ids[row], batch.completion_ids[row], advantages[row]
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            logprobs = logits.log_softmax(-1)[range(len(completion)), completion]
            ratio = (logprobs - hf_logprobs(sampler, [prompt], [completion])).exp()
            inverse = (hf_logprobs(start, [prompt], [completion]) - logprobs).exp()
            clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantage
            losses = config.kl_coef * (inverse - 1 - inverse.log()) - torch.minimum(ratio * advantage, clipped)
            (losses.sum() / (size * config.max_new_tokens)).backward()
            bound |= {advantage > 0} if (clipped < ratio * advantage).any() else set()
        torch.testing.assert_close(update["gradient"], [p.grad for p in model.parameters()], atol=5e-5, rtol=1e-3)
    assert bound


def test_a_changed_advantage_decides_which_groups_are_scored(config, monkeypatch, recwarn):
    """Every group has equal rewards, and differs from the batch's mean."""
    monkeypatch.setattr(grpo, "_advantages", lambda batch: batch.rewards - batch.rewards.mean())
    scored, config = spy(monkeypatch, "score"), replace(config, steps=3, reward_truncated=True)
    metrics = records(grpo.train(config, lambda answer, **_: [math.sqrt(value) for value in answer], ROWS))
    assert sum(len(args[1]) for args, *_ in scored) == 3 * 12
    assert all(row["zero_advantage_share"] == 0 and row["grad_norm"] > 0 for row in metrics)
    assert not [found for found in recwarn if "no gradient" in str(found.message)]


def test_mixed_rewards_with_no_advantage_get_the_warning(config, monkeypatch):
    monkeypatch.setattr(grpo, "_advantages", lambda batch: batch.rewards * 0)
    with pytest.warns(UserWarning, match="steps 1 to 3 gave no gradient"):
        grpo.train(replace(config, steps=3), low_token, ROWS)


def one_in_four(answer, log_metric, **_):
    log_metric("mean_answer", sum(answer) / len(answer))
    return [row % 2 if value % 4 == 0 else 0.1 for row, value in enumerate(answer)]


def test_dynamic_sampling_fills_the_batch_with_groups_that_have_an_advantage(config, monkeypatch):
    config = replace(config, steps=3, dynamic_sampling=True, max_sampling_rounds=30, reward_truncated=True)
    collected, rollouts = spy(monkeypatch, "_collect"), spy(monkeypatch, "generate")
    metrics = records(grpo.train(config, one_in_four, ROWS))
    for row, (*_, (sampled, batch)) in zip(metrics, collected, strict=True):
        answers = [problem.columns["answer"] for problem in sampled.problems]
        useful = [group for group, answer in enumerate(answers) if answer % 4 == 0]
        assert batch.problems == [sampled.problems[group] for group in useful[:3]]
        assert batch.completion_ids == [sampled.completion_ids[4 * g + i] for g in useful[:3] for i in range(4)]
        assert row["sampling_rounds"] == len(answers) / 3 == useful[2] // 3 + 1
        # The logs are of all that was sampled: the kept groups alone would always seem half right.
        assert row["zero_advantage_share"] == pytest.approx(1 - len(useful) / len(answers))
        assert (row["reward"], row["mean_answer"]) == pytest.approx(
            (sampled.rewards.mean().item(), sum(answers) / len(answers))
        )
        assert row["logprob_gap"] < 1e-4
    assert len({keywords["seed"] for _, keywords, _ in rollouts}) == len(rollouts) > 3


def test_when_the_rounds_run_out_a_step_trains_on_what_it_has(config, monkeypatch):
    calls = []

    def once(answer, **_):
        calls.append(answer)
        return [float(len(calls) == 2 and row == 4) for row in range(len(answer))]

    config = replace(config, steps=1, dynamic_sampling=True, max_sampling_rounds=3, reward_truncated=True)
    collected = spy(monkeypatch, "_collect")
    with pytest.warns(UserWarning, match="too few groups with an advantage in max_sampling_rounds = 3"):
        (row,) = records(grpo.train(config, once, ROWS))
    assert (len(calls), row["sampling_rounds"]) == (3, 3) and row["grad_norm"] > 0
    assert collected[0][2][1].rewards.sum(1).tolist() == [0, 0, 1]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_resuming_is_exact_with_dynamic_sampling_and_a_schedule(config, tmp_path, lora_rank):
    config = replace(config, steps=5, save_every=2, prompts_per_step=4, group_size=2, eval_problems=4, eval_samples=2)
    config = replace(config, dynamic_sampling=True, lr_schedule="cosine", warmup_steps=1, weight_decay=0.1)
    config = replace(config, mini_batches=2, lora_rank=lora_rank, stop=["e", "t"], max_sampling_rounds=20)

    def interrupted(trainer_state, **columns):
        if trainer_state.global_step == 3:
            raise KeyboardInterrupt
        return low_token(**columns)

    with pytest.raises(KeyboardInterrupt):
        grpo.train(config, interrupted, ROWS)
    with pytest.raises(ValueError, match="steps was 5 and is now 6, but lr_schedule decays over it"):
        grpo.train(replace(config, resume=True, steps=6), low_token, ROWS)
    resumed = grpo.train(replace(config, resume=True), low_token, ROWS)
    assert_same_run(resumed, grpo.train(replace(config, out=tmp_path / "unbroken"), low_token, ROWS))
    assert max(row["sampling_rounds"] for row in records(resumed)[2:]) > 1


def test_top_p_narrows_sampling_and_leaves_the_log_probs_whole(config):
    folder = grpo.train(replace(config, top_p=1e-6, log_samples=12), low_token, ROWS)
    samples = records(folder, "samples")
    assert len({(row["step"], row["problem"], row["completion"]) for row in samples}) == 6 == len(samples) / 4
    assert all(row["logprob_gap"] < 1e-4 for row in records(folder))


def test_a_stop_string_ends_a_completion_which_keeps_its_reward(config):
    stops = [chr(code) for code in range(ord("A"), ord("z"))]
    config = replace(config, stop=stops, log_samples=24, group_size=8, max_new_tokens=3)
    samples = records(grpo.train(config, lambda completions, **_: [1] * len(completions), ROWS), "samples")
    assert not any(stop in row["completion"][:-1] for row in samples for stop in stops)
    stopped = [row for row in samples if row["completion"][-1:] in stops]
    assert len(stopped) > 5 and all(row["reward"] == 1 and not row["truncated"] for row in stopped)


def test_chat_template_keywords_reach_training_and_evaluation(config, tmp_path, monkeypatch):
    start, rollouts = shutil.copytree(config.model, tmp_path / "start"), spy(monkeypatch, "generate")
    (start / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '!' if enable_thinking is false }}")
    config = replace(config, model=start, steps=1, eval_problems=2, chat_template_kwargs={"enable_thinking": False})
    grpo.train(config, low_token, [{"question": row["prompt"]} for row in ROWS])
    texts = AutoTokenizer.from_pretrained(start).batch_decode([ids for args, *_ in rollouts for ids in args[1]])
    assert len(texts) == 7 and all(text.endswith(":!") for text in texts)

    with pytest.warns(UserWarning, match="chat_template_kwargs has no effect"):
        grpo.train(replace(config, out=tmp_path / "plain", steps=0), low_token, ROWS)
    with pytest.raises(ValueError, match="chat_template_kwargs has 'tokenize'"):
        grpo.train(replace(config, model="absent", out=None, chat_template_kwargs={"tokenize": False}), low_token, ROWS)


def test_evaluation_averages_its_samples_at_its_own_temperature(config, tmp_path, monkeypatch):
    config, batches = replace(config, steps=0, eval_problems=4, eval_samples=16), spy(monkeypatch, "_evaluate")
    (row,) = records(grpo.train(config, low_token, ROWS), "eval")
    means = batches[0][2].rewards.mean(1)
    assert (row["problems"], row["samples"], batches[0][2].rewards.shape) == (4, 16, (4, 16))
    assert 0 < row["reward"] == pytest.approx(means.mean().item())
    assert row["reward_stderr"] == pytest.approx(means.std().item() / 2)

    for seed in 1, 2:
        grpo.train(
            replace(config, out=tmp_path / str(seed), seed=seed, eval_samples=1, eval_temperature=0), low_token, ROWS
        )
    assert batches[1][2].completion_ids == batches[2][2].completion_ids


def kept(folder):
    return sorted(path.name for path in (folder / "models").iterdir())


@pytest.mark.parametrize(("lora_rank", "saved"), [(0, "model"), (2, "adapter")])
def test_the_last_models_are_kept(config, tmp_path, lora_rank, saved):
    config = replace(config, steps=5, save_every=2, keep_models=2, lora_rank=lora_rank)
    folder = grpo.train(config, low_token, ROWS)
    shorter = grpo.train(replace(config, steps=4, keep_models=0, out=tmp_path / "shorter"), low_token, ROWS)
    assert kept(folder) == ["step-4", "step-5"] and not (shorter / "models").exists()
    for name, expected in ("step-4", shorter), ("step-5", folder):
        torch.testing.assert_close(weights(folder / "models" / name), weights(expected / saved), atol=0, rtol=0)


def test_only_the_run_s_own_models_are_removed(config, tmp_path):
    config = replace(config, steps=3, save_every=1, keep_models=3)
    models = grpo.train(config, low_token, ROWS) / "models"
    other = grpo.train(replace(config, steps=0, out=tmp_path / "other"), low_token, ROWS) / "models"
    shutil.copytree(other / "step-0", models / "step-0")
    shutil.copytree(models / "step-1", models / "step-01")
    shutil.copytree(models / "step-1", models / "best")
    (models / "step-2" / "scores.txt").write_text("mine")
    (models / "step-5").symlink_to(other / "step-0")
    before = weights(other / "step-0")

    with pytest.warns(UserWarning, match="step-5 is not as this run wrote it"):
        grpo.train(replace(config, steps=6, keep_models=1, resume=True), low_token, ROWS)
    assert kept(models.parent) == ["best", "step-0", "step-01", "step-2", "step-5", "step-6"]
    assert (models / "step-2" / "scores.txt").exists() and weights(models / "step-2")
    torch.testing.assert_close(weights(other / "step-0"), before, atol=0, rtol=0)


@pytest.mark.parametrize("failing", ["keeping", "removing"])
def test_a_crash_leaves_whole_models_and_resuming_mends_the_rest(config, monkeypatch, failing):
    config, keep, rmtree = replace(config, steps=4, save_every=1, keep_models=2), run_folder.keep_model, shutil.rmtree

    def keeping(models, step, *others):
        if step == 3:
            raise KeyboardInterrupt
        keep(models, step, *others)

    def removing(path, **options):
        if path.name == "step-1.partial" and path.exists():
            (path / "model.safetensors").unlink()
            raise KeyboardInterrupt
        rmtree(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((run_folder, "keep_model", keeping) if failing == "keeping" else (shutil, "rmtree", removing)))
        grpo.train(config, low_token, ROWS)
    whole = list(Path(config.out).glob("models/step-?"))
    assert len(whole) == 2 and all(map(weights, whole))
    assert kept(grpo.train(replace(config, resume=True), low_token, ROWS)) == ["step-3", "step-4"]
