import itertools
import json
import math
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

from grpokern import grpo
from grpokern._cli import main
from grpokern.training._evaluation import pass_at
from runs import ROWS, low_token, records


@pytest.mark.parametrize("k", [1, 2, 5, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(k):
    rewards = np.random.default_rng(0).choice([0, 0.5, 1], (30, 6), p=[0.5, 0.3, 0.2])
    expected = np.mean([max(subset) == 1 for row in rewards for subset in itertools.combinations(row, k)])
    assert pass_at(k, rewards)["value"] == pytest.approx(expected)


@pytest.mark.parametrize("right", [0, 1, 17, 40])
@pytest.mark.parametrize("copies", [1, 8])
def test_the_interval_is_wilsons_and_copies_of_a_sample_do_not_narrow_it(right, copies):
    result = pass_at(1, (np.arange(40.0) < right)[:, None].repeat(copies, 1).astype(float))
    assert (result["low"], result["high"]) == pytest.approx(binomtest(right, 40).proportion_ci(method="wilson"))


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize(("a", "b"), [(0.3, 0.6), (4, 8), (0.2, 6)], ids=["split", "alike", "hard"])
def test_the_interval_covers_the_truth_95_times_in_100(a, b, k):
    rng = np.random.default_rng(0)
    truth = 1 - math.prod((b + i) / (a + b + i) for i in range(k))  # with each problem's chance drawn from Beta(a, b)
    results = [pass_at(k, 1.0 * (rng.random((60, 8)) < rng.beta(a, b, (60, 1)))) for _ in range(500)]
    assert 0.92 < np.mean([result["low"] <= truth <= result["high"] for result in results]) < 0.99


def test_samples_with_no_reward_are_left_out():
    rewards = np.array([[1, np.nan, 0], [np.nan] * 3, [1, np.nan, np.nan]])
    assert (pass_at(1, rewards)["value"], pass_at(2, rewards)["value"]) == (0.75, 1)
    assert math.isnan(pass_at(3, rewards)["value"])


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return ["--data", str(tmp_path / "rows.jsonl"), "--reward", "runs:low_token", "--max-new-tokens", "8"]


def test_the_command_reports_what_it_sampled(start, flags, tmp_path, capsys):
    command = ["eval", "--model", start, *flags, "--device", "cpu", "-n", "6"]
    assert main([*command, "--json", "--out", str(tmp_path / "all.jsonl")]) == 0
    result = json.loads(capsys.readouterr().out)
    rewards = np.array([row["reward"] for row in records(tmp_path, "all")]).reshape(40, 6)
    assert (result["problems"], list(result["pass_at_k"])) == (40, ["1", "2", "4", "6"])
    assert 0 < result["accuracy"]["low"] < result["accuracy"]["value"] == pytest.approx(rewards.mean())
    assert result["pass_at_k"]["6"]["value"] == pytest.approx(rewards.max(1).mean())

    assert main([*command, "-k", "6"]) == 0
    assert f"pass@6        {rewards.max(1).mean():.3f}" in capsys.readouterr().out
    for more, message in [
        (["--out", str(tmp_path / "all.jsonl")], "exists"),
        (["-k", "7"], "k must be between 1 and 6"),
        (["--temperature", "0"], "samples must be 1"),
    ]:
        assert main([*command, *more]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("lora_rank", "saved"), [(0, "model"), (2, "adapter")])
def test_held_out_repeats_the_last_evaluation_of_a_run(config, flags, capsys, lora_rank, saved):
    folder = grpo.train(grpo.Config(**vars(config) | {"data": flags[1], "lora_rank": lora_rank}), low_token)
    capsys.readouterr()
    assert main(["eval", "--model", str(folder / saved), *flags, "--device", "cpu", "--held-out", "--json"]) == 0
    result = json.loads(capsys.readouterr().out) | {"step": 2}
    assert records(folder, "eval")[-1].items() <= result.items()


def test_the_command_takes_training_s_sampling_and_template_settings(start, flags, tmp_path):
    model = shutil.copytree(start, tmp_path / "chat")
    (model / "chat_template.jinja").write_text("{{ raise_exception('no') if not fine }}{{ messages[0].content }}")
    command = ["eval", "--model", str(model), *flags, "--device", "cpu", "-n", "2", "--system-prompt", "Be brief"]
    assert main(command) == 1
    command += ["--chat-template-kwargs", '{"fine": true}']

    def completions(name, *more):
        assert main([*command, *more, "--out", str(tmp_path / f"{name}.jsonl")]) == 0
        return [row["completion"] for row in records(tmp_path, name)]

    plain = completions("plain")
    assert len(set(plain)) > 1 == len(set(completions("narrow", "--top-p", "1e-6")))  # the prompts are all one
    stop = next(letter for text in plain for letter in text[:-1] if letter.isascii())
    assert completions("stopped", f"--stop={stop}") == ["".join(text.partition(stop)[:2]) for text in plain]
