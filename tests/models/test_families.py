"""What is special about the families, across forks, turns and preemption."""

import pytest

import grpokern
from grpokern import UnsupportedError
from models import assert_follows, hf_logprobs, joined, page_bytes, random_prompts, state_pages, tiny_model

SPECIAL = ["ministral", "gemma3_text", "phi3", "qwen3_5_text"]


@pytest.mark.parametrize("family", SPECIAL)
def test_turns_that_fork(backend, family):
    model, (system, *questions) = tiny_model(family, backend), random_prompts(53, 1, 30, 11)
    prompts, turns = [system + question for question in questions], []
    with grpokern.Engine(model) as engine:
        for n in 2, 1, 2:
            turns.append(out := engine.generate(prompts, n=n, max_new_tokens=27))
            rows = zip(out.prompt_ids, out.completion_ids, random_prompts(*range(len(out))), strict=True)
            prompts = [prompt + completion + reply for prompt, completion, reply in rows]
    assert turns[-1].stats.prefill_tokens < 6 * (16 + 6)
    assert_follows(model, joined(turns))


@pytest.mark.parametrize("family", SPECIAL)
def test_preemption(backend, family):
    model = tiny_model(family, backend)
    out = grpokern.generate(
        model,
        random_prompts(40, 33),
        n=3,
        max_new_tokens=70,
        kv_cache_bytes=(16 + 3 * state_pages(model)) * page_bytes(model),
    )
    assert out.stats.preemptions > 0
    assert_follows(model, out)


def with_long_rope(switch):
    factors = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch} | factors
    return tiny_model("llama", rope_parameters=rope)


def test_long_rope_takes_the_table_that_holds_for_the_request():
    model = with_long_rope(24)
    for lengths in (3, 17), (25, 40), (17,):  # the stock pass in between leaves its own table on the model
        out = grpokern.generate(model, random_prompts(*lengths), n=2, max_new_tokens=8)
        scores = grpokern.score(model, out.prompt_ids, out.completion_ids)
        assert_follows(model, out)
        assert (
            scores.logprobs[scores.mask] - hf_logprobs(model, out.prompt_ids, out.completion_ids)
        ).abs().max() < 1e-4


def test_long_rope_is_refused_across_its_switch():
    model = with_long_rope(24)
    short, long = random_prompts(18, 25)
    with pytest.raises(UnsupportedError, match="LongRoPE changes its table past 24 tokens"):
        grpokern.generate(model, [short], max_new_tokens=8)
    with pytest.raises(UnsupportedError, match="LongRoPE"):
        grpokern.score(model, [short, long], [[1], [2]])
    with grpokern.Engine(model) as engine, pytest.raises(UnsupportedError, match="LongRoPE"):
        engine.generate([long], max_new_tokens=8)
