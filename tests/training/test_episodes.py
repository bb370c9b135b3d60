"""Training and evaluating on episodes, with a tiny model on the engine."""

import asyncio
import copy
import json
import random
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import episodes
import grpokern
from episodes import ROWS, Echo
from grpokern import grpo
from grpokern._cli import main
from grpokern._data import running_total
from grpokern.training import Batch
from grpokern.training._ranks import Ranks
from grpokern.training._setup import prepare
from runs import flags_of, records, weights

ROOT = Path(__file__).parents[2]
LIMITS = {"max_new_tokens": 90, "max_turn_tokens": 6, "max_turns": 3, "eval_problems": 2}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), episodes.chat_tokenizer()
    tokenizer.save_pretrained(folder)
    episodes.chat_model(tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def config(config, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return replace(config, **LIMITS, data=str(tmp_path / "rows.jsonl"), environment="episodes:Echo")


def play(setup):
    return grpo._sample(setup, setup.problems[:3], 4, 0, seed=7, temperature=setup.config.temperature)


def noting_turns(monkeypatch):
    """Every request that the engine serves, with its result."""
    served, stock = [], grpokern.Engine.agenerate

    async def agenerate(engine, prompts, **options):
        served.append(out := await stock(engine, prompts, **options))
        return out

    monkeypatch.setattr(grpokern.Engine, "agenerate", agenerate)
    return served


def test_each_turn_of_an_episode_is_replayed_in_its_place(config, tmp_path):
    tokenizer = episodes.chat_tokenizer()
    for part in tokenizer, episodes.chat_model(tokenizer, "qwen3_moe"):
        part.save_pretrained(tmp_path / "sparse")
    setup = prepare(replace(config, model=str(tmp_path / "sparse")))
    batch = play(setup)
    assert max(map(len, batch.turns)) == 3
    for choices, prompt, own in zip(batch.experts, batch.prompt_ids, batch.mask, strict=True):
        made = (choices >= 0).all(2)
        assert made[:, 0].all() and made[len(prompt) - 1 :, 1].equal(own[: len(made) - len(prompt) + 1])
    # In fp32 the router chooses the same again, so choices that were out of place would show.
    replayed = grpokern.score(setup.model, batch.prompt_ids, batch.completion_ids, experts=batch.experts).logprobs
    torch.testing.assert_close(replayed[batch.mask], batch.logprobs[batch.mask], atol=1e-4, rtol=0)


def plain_logprobs(model, prompt, completion, temperature):
    ids = torch.tensor([prompt + completion])
    logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :] / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


@pytest.mark.parametrize("loop", ["python/grpokern/grpo.py", "examples/dapo.py", "examples/gspo.py"])
def test_the_gradient_is_hfs_on_the_models_own_tokens(loop, config, monkeypatch):
    """On policy, and then after the weights have moved. The mask comes from what the engine was seen to return."""
    name, loop = Path(loop).stem, runpy.run_path(str(ROOT / loop))
    settings = {"temperature": 0.8, "kl_coef": 0.3, "micro_batch_tokens": 200, "clip_low": 0.02, "clip_high": 0.02}
    setup, served = prepare(replace(config, **settings)), noting_turns(monkeypatch)
    batch, model, sampler = play(setup), setup.model, copy.deepcopy(setup.model)
    assert {len(turns) for turns in batch.turns} == {1, 2, 3}

    rows, masks = list(zip(batch.prompt_ids, batch.completion_ids, strict=True)), []
    for prompt, completion in rows:
        masks.append(own := torch.zeros(len(prompt + completion), dtype=torch.bool))
        for out in served:
            if (prompt + completion)[: len(whole := out.prompt_ids[0] + out.completion_ids[0])] == whole:
                own[len(out.prompt_ids[0]) : len(whole)] = True
    masks = [own[len(prompt) :] for own, prompt in zip(masks, batch.prompt_ids, strict=True)]
    assert torch.nn.utils.rnn.pad_sequence(masks, batch_first=True).equal(batch.mask)
    assert not batch.logprobs[~batch.mask].any()

    advantages = batch.rewards - batch.rewards.mean(1, keepdim=True)
    advantages = advantages if name == "grpo" else advantages / (batch.rewards.std(1, keepdim=True) + 1e-4)
    (part,) = loop["_mini_batches"](setup, batch)
    for first in True, False:
        metrics = loop["_accumulate_gradient"](setup, part, first=first)
        ours = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        for row, own, advantage in zip(rows, masks, advantages.flatten().tolist(), strict=True):
            new, old = plain_logprobs(model, *row, 0.8)[own], plain_logprobs(sampler, *row, 0.8)[own].detach()
            ratio = ((new - old).mean() if name == "gspo" else new - old).exp()
            losses = -torch.minimum(ratio * advantage, ratio.clamp(0.98, 1.02) * advantage)
            losses = losses + 0.3 * ((old - new).exp() - (old - new) - 1)
            divisor = {"grpo": 12 * 90, "dapo": sum(map(sum, masks)), "gspo": 12 * own.sum()}[name]
            (losses.sum() / divisor).backward()
        for actual, parameter in zip(ours, model.parameters(), strict=True):
            assert (actual - parameter.grad).norm() <= 1e-4 * parameter.grad.norm() + 1e-8
        assert metrics["logprob_gap"] < 1e-4 and (metrics["clip_fraction"] > 0) != first
        model.zero_grad()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.004 * torch.randn_like(parameter)


def test_later_turns_come_from_the_cache_of_one_engine(config, monkeypatch):
    served = noting_turns(monkeypatch)
    batch = play(prepare(replace(config, system_prompt="Be brief. " * 10)))
    rows = [prompt + completion for prompt, completion in zip(batch.prompt_ids, batch.completion_ids, strict=True)]
    distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    assert len(served) == sum(map(len, batch.turns)) > 20
    assert sum(out.stats.prefill_tokens for out in served) <= distinct + 16 * len(served)
    assert distinct + 16 * len(served) < sum(len(out.prompt_ids[0]) for out in served) / 2


def test_episodes_depend_on_neither_timing_nor_ranks(config):
    class Slow(Echo):
        async def reply(self, messages):
            await asyncio.sleep(random.random() / 50)
            return super().reply(messages)

    expected = play(prepare(config))
    assert len(set(map(tuple, expected.completion_ids))) == 12
    assert play(prepare(replace(config, parallel_episodes=5), environment=Slow)).chats == expected.chats
    shares = [play(prepare(config, ranks=Ranks(torch.device("cpu"), index, 2))) for index in range(2)]
    joined = Batch.join(shares)
    assert joined.completion_ids == expected.completion_ids and joined.mask.equal(expected.mask)
    assert joined.reward_metrics == pytest.approx(expected.reward_metrics)
    assert expected.select([2]).mask.equal(expected.mask[8:]) and expected.select([2]).chats == expected.chats[8:]


def test_a_run_resumes_and_eval_plays_as_it_does(config, tmp_path, capsys):
    whole, resumed = grpo.train(config), replace(config, out=tmp_path / "resumed")
    assert main(["train", *flags_of(resumed), "--steps=1"]) == 0
    assert main(["train", *flags_of(resumed), "--max-turns=2", "--resume"]) == 1
    assert "max_turns was 3 and is now 2" in capsys.readouterr().err
    assert main(["train", *flags_of(resumed), "--tool-timeout=99", "--resume"]) == 0
    torch.testing.assert_close(weights(tmp_path / "resumed/model"), weights(whole / "model"), atol=0, rtol=0)
    assert records(tmp_path / "resumed") == [pytest.approx(row, abs=1e-5) for row in records(whole)]
    assert records(tmp_path / "resumed", "samples") == records(whole, "samples")
    assert all(row["grad_norm"] > 0 and row["turns"] > 1 and row["environment_tokens"] > 0 for row in records(whole))
    assert json.loads((whole / "run.json").read_text())["format"] == 3

    capsys.readouterr()
    flags = [f"--data={config.data}", "--environment=episodes:Echo", "--held-out", "--problems=2", "--device=cpu"]
    flags += ["--max-new-tokens=90", "--max-turn-tokens=6", "--max-turns=3", f"--out={tmp_path / 'out.jsonl'}"]
    assert main(["eval", f"--model={whole / 'model'}", *flags, "--json"]) == 0
    result, last = json.loads(capsys.readouterr().out), records(whole, "eval")[-1]
    assert all(result[key] == last[key] for key in ("reward", "turns", "length"))
    for sample in records(tmp_path, "out"):
        assert sample["messages"][0] == {"role": "user", "content": sample["prompt"]}
        assert sample["messages"][-1] == {"role": "assistant", "content": sample["completion"]}


def test_a_loop_that_knows_no_episodes_gets_none(config, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/toolkit.md").read_text()
    (script := tmp_path / "rejection.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.setattr(sys, "argv", [str(script), *flags_of(config)])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(script), run_name="__main__")
    assert "this loop samples single turns" in capsys.readouterr().err
    assert not records(tmp_path / "run")


@pytest.mark.parametrize("name", ["max_turns", "max_turn_tokens"])
def test_a_limit_on_turns_with_no_environment_gets_a_warning(name, start):
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        prepare(grpo.Config(model=start, device="cpu", **{name: 2}), dataset=[{"prompt": "1 + 1 =", "answer": 2}])


def test_the_built_in_task_goes_on_while_the_total_is_right(start, monkeypatch):
    setup = prepare(grpo.Config(model=start, data="running-total", device="cpu"))
    assert len({problem.prompt for problem in setup.problems + setup.held_out}) == 720 and len(setup.held_out) == 90
    problem = setup.held_out[0]
    terms = problem.columns["terms"]
    totals = [problem.columns["start"] + sum(terms[: index + 1]) for index in range(3)]
    assert problem.prompt == f"What is {problem.columns['start']} + {terms[0]}?"
    for right in range(4):
        turns = [f"It is {total + (index == right)}." for index, total in enumerate(totals)]
        episodes.script(monkeypatch, grpokern.Engine, setup.tokenizer, turns)
        batch = setup.play([problem], 1, seed=0, max_new_tokens=200)
        assert batch.rewards.item() == right / 3
        assert [m["content"] for m in batch.chats[0][2::2]] == [f"Add {term} to that." for term in terms[1 : right + 1]]
    assert running_total.problems() == running_total.problems()
