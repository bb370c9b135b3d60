"""A value for each prompt, and `logit_bias`."""

import math

import numpy as np
import pytest
import torch

import grpokern
from models import VOCAB, assert_follows, joined, random_prompts, tiny_model


def test_each_prompt_has_its_own_length_and_temperature(target):
    model, prompts = tiny_model("granite", target), random_prompts(9, 30, 9)
    prompts[2] = prompts[0]
    temperatures = [0.0, 0.5, 1.7]
    out = grpokern.generate(model, prompts, n=4, max_new_tokens=np.array([17, 9, 33]), temperature=temperatures)
    assert [len(ids) for ids in out.completion_ids] == [17] * 4 + [9] * 4 + [33] * 4
    assert [len({tuple(ids) for ids in out.completion_ids[at : at + 4]}) for at in (0, 8)] == [1, 4]
    for index, temperature in enumerate(temperatures):
        assert_follows(model, joined([out], slice(4 * index, 4 * index + 4)), temperature or 1.0)


def test_rows_past_one_pass_of_the_head_keep_their_own_values(backend):
    lengths = [1 + row % 7 for row in range(300)]
    out = grpokern.generate(tiny_model("llama", backend), [[1]] * 300, max_new_tokens=lengths)
    assert [len(ids) for ids in out.completion_ids] == lengths


def test_a_prompts_samples_depend_on_its_own_seed_alone():
    model, (a, b) = tiny_model("llama"), random_prompts(9, 30)

    def sample(prompts, seed, n=2):
        return grpokern.generate(model, prompts, n=n, seed=seed, max_new_tokens=12).completion_ids

    together = sample([a, b, a, a], [1, -2, 3, 1])
    assert together == sample([a], [1]) + sample([b], [-2], 3)[:2] + sample([a], torch.tensor([3])) + sample([a], 1)
    assert len({tuple(ids) for ids in together}) == 6


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.8}, {"repetition_penalty": 1.5}], ids=str)
def test_a_bias_moves_the_draws_and_not_the_log_probs(target, options):
    model, (prompt,) = tiny_model("granite", target, vocab_size=700), random_prompts(6)
    bias = {prompt[0]: 5.0, 699: 4.5, 300: 4.0, 301: -2.0} | dict.fromkeys(range(384, 600), -math.inf)
    out = grpokern.generate(model, [prompt], n=3000, max_new_tokens=1, temperature=0.8, logit_bias=bias, **options)
    one_of_each = {ids[0]: slice(row, row + 1) for row, ids in enumerate(out.completion_ids)}
    assert_follows(model, joined([joined([out], row) for row in list(one_of_each.values())[:40]]), 0.8)

    with torch.no_grad():
        scores = model(torch.tensor([prompt], device=model.device)).logits[0, -1].float().cpu()
    scores[list(bias)] += torch.tensor(list(bias.values()))
    penalty = options.get("repetition_penalty", 1)
    scores[prompt] = torch.where(scores[prompt] > 0, scores[prompt] / penalty, scores[prompt] * penalty)
    chances, tokens = (scores / 0.8).softmax(0).sort(descending=True)
    chances[options.get("top_k", 700) :] = 0
    chances[chances.cumsum(0) - chances >= options.get("top_p", 2)] = 0
    shares = torch.bincount(torch.tensor(out.completion_ids)[:, 0], minlength=700) / 3000
    assert not shares[384:600].any()
    assert (shares[tokens] - chances / chances.sum()).abs().max() < 0.04


def test_greedy_takes_the_best_after_the_bias(backend):
    only = dict.fromkeys(range(VOCAB), -math.inf) | {210: -1e30}
    out = grpokern.generate(tiny_model("llama", backend), [[1]], temperature=0, max_new_tokens=3, logit_bias=only)
    assert out.completion_ids == [[210] * 3] and out.logprobs.isfinite().all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": [1]}, ValueError, "max_new_tokens has 1 values for 2 prompts"),
        ({"max_new_tokens": [1, 0]}, ValueError, r"max_new_tokens\[1\] must be between"),
        ({"max_new_tokens": [9, 2], "min_new_tokens": 3}, ValueError, "min_new_tokens must be between 0 and 2"),
        ({"temperature": (1, math.nan)}, ValueError, r"temperature\[1\] must be between"),
        ({"seed": [1, None]}, TypeError, r"seed\[1\] must be an integer"),
        ({"logit_bias": [1.0]}, TypeError, "logit_bias must map token ids to numbers"),
        ({"logit_bias": {"5": 1.0}}, TypeError, "logit_bias: a token id must be an integer, got '5'"),
        ({"logit_bias": {VOCAB: 1.0}}, ValueError, "logit_bias: a token id must be between 0 and 210"),
        ({"logit_bias": {5: math.inf}}, ValueError, r"logit_bias\[5\], unless -inf, must be between"),
        ({"logit_bias": {5: math.nan}}, ValueError, r"logit_bias\[5\]"),
    ],
)
def test_bad_values_are_named(options, error, message):
    with pytest.raises(error, match=message):
        grpokern.generate(tiny_model("llama"), [[1], [2]], **options)
