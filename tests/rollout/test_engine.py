"""An Engine computes each token once, and never serves keys that other weights made."""

import gc
import inspect
import random
import weakref
from unittest import mock

import pytest
import torch

import grpokern
from grpokern._rollout import core
from grpokern._rollout.call import Options
from models import (
    VOCAB,
    assert_follows,
    joined,
    letter_tokenizer,
    model_with_limit,
    page_bytes,
    random_prompts,
    tiny_model,
)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


def whole_rows(out):
    return [prompt + completion for prompt, completion in zip(out.prompt_ids, out.completion_ids, strict=True)]


def branches(draw, known, count, longest=70):
    """Each goes on from any point of a known row, or from its end."""
    rows = []
    for _ in range(count):
        row = draw.choice(known + rows)
        start = row if draw.random() < 0.5 else row[: draw.randint(0, len(row))]
        rows.append(start + draw.choices(range(VOCAB), k=draw.randint(not start, longest)))
    return rows


def test_turns_cost_only_their_new_tokens(target):
    model, outs = tiny_model("qwen3", target), []
    (system,) = random_prompts(300)
    rows, known = [system + question for question in random_prompts(1, 20, 37)], set()
    with grpokern.Engine(model) as engine:
        for turn in range(3):
            out = engine.generate(rows, n=1 if turn else 2, max_new_tokens=[5 + 13 * (i % 4) for i in range(len(rows))])
            assert out.stats.prefill_tokens <= len(prefixes(rows) - known) + 16 * len(rows)
            assert out.stats.prefill_tokens + out.stats.cached_tokens == sum(len(row) - 1 for row in rows)
            known |= prefixes(whole_rows(out))
            rows = [row + reply for row, reply in zip(whole_rows(out), random_prompts(0, 1, 9, 16, 30, 3), strict=True)]
            outs.append(out)
    assert_follows(model, joined(outs))


def test_one_call_computes_a_system_prompt_once(backend):
    model, (system, examples) = tiny_model("llama", backend), random_prompts(530, 290)
    questions = random_prompts(*range(1, 40, 5))
    prompts = [system + examples * (index % 2) + question for index, question in enumerate(questions)]
    heard = []
    token = core.observer.set(lambda op, *rest: op == "attention" and heard.append(rest[-1]))
    out = grpokern.generate(model, prompts, max_new_tokens=4)
    core.observer.reset(token)
    assert out.stats.prefill_tokens <= len(prefixes(prompts)) + 16 * len(prompts)
    assert 0 < max(heard) < sum(map(len, prompts)) / 3, "decoding did not read the shared stretches together"
    assert_follows(model, out)


@pytest.mark.parametrize("pages", [None, 40], ids=["roomy", "tight"])
@pytest.mark.parametrize("seed", range(3))
def test_random_trees(backend, seed, pages):
    draw, model = random.Random(seed), tiny_model(["qwen2", "granite", "smollm3"][seed], backend)
    rows, known, outs = random_prompts(270, 20), set(), []
    with grpokern.Engine(model, kv_cache_bytes=pages and pages * page_bytes(model)) as engine:
        for _ in range(4):
            prompts = [row[:500] for row in branches(draw, rows, 4)]
            out = engine.generate(prompts, n=3, max_new_tokens=70, eos_token_id=[0, 1], seed=seed)
            if pages is None:
                assert out.stats.prefill_tokens <= len(prefixes(prompts) - known) + 16 * len(prompts)
            assert engine._worker.core.loaded.busy_pages == 0
            rows, known = rows + whole_rows(out), known | prefixes(whole_rows(out))
            outs.append(out)
        first_again = engine.generate(outs[0].prompt_ids + whole_rows(outs[0]), max_new_tokens=1)
    assert any(out.stats.preemptions for out in outs) == (pages is not None)
    assert (first_again.stats.prefill_tokens > 16 * 12) == (pages is not None), "only a tight cache evicts"
    assert_follows(model, joined([*outs, first_again], slice(None, None, 3)))


def test_a_row_that_a_stop_string_ended_is_kept_too(backend):
    model = tiny_model("llama", backend)
    with grpokern.Engine(model, tokenizer=letter_tokenizer()) as engine:
        out = engine.generate(random_prompts(21), n=8, stop=["a", "b", "c", "d"], max_new_tokens=90, seed=0)
        again = engine.generate([[*row, 5] for row in whole_rows(out)], max_new_tokens=3)
    assert not all(out.truncated) and again.stats.prefill_tokens <= 16 * 8
    assert_follows(model, again)


def test_it_samples_what_generate_does():
    model, prompts = tiny_model("mistral"), random_prompts(5, 40, 5)
    options = {"n": 3, "seed": 4, "max_new_tokens": 20, "top_k": 30, "repetition_penalty": 1.3, "eos_token_id": 7}
    expected = grpokern.generate(model, prompts, **options).completion_ids
    engine = grpokern.Engine(model)
    assert [engine.generate(prompts, **options).completion_ids for _ in range(2)] == [expected] * 2
    mine = {"model", "prompts", *inspect.signature(grpokern.Engine).parameters}
    assert Options.__annotations__.keys() == inspect.signature(grpokern.generate).parameters.keys() - mine


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model(torch.tensor([[1, 2, 3]], device=model.device)).logits.float().mean().backward()
    optimizer.step()


def keys_of(model):
    return model.model.layers[0].self_attn.k_proj.weight


CHANGES = {
    "an optimizer step": step,
    "one element": lambda model: keys_of(model).data[3, 5].add_(4),
    "one bit": lambda model: keys_of(model).data.view(torch.uint8)[-1, -4].bitwise_xor_(1),
    "two rows swapped": lambda model: keys_of(model).data[:2].copy_(keys_of(model).data[:2].flip(0)),
    "new data": lambda model: setattr(keys_of(model), "data", -keys_of(model).data),
    "a gain": lambda model: model.model.layers[1].input_layernorm.weight.data[0].mul_(3),
    "the RoPE table": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.7),
    "layers swapped": lambda model: setattr(model.model, "layers", model.model.layers[::-1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_empty_the_cache(backend, change):
    model, prompts = tiny_model("llama", backend), random_prompts(70)
    with grpokern.Engine(model) as engine:
        assert [engine.generate(prompts, max_new_tokens=1).stats.prefill_tokens for _ in range(2)] == [69, 0]
        CHANGES[change](model)
        out = engine.generate(prompts, n=4, max_new_tokens=8)
    assert out.stats.prefill_tokens == 69
    assert_follows(model, out)


def test_a_staged_copy_follows_its_source(backend):
    model, prompts = tiny_model("llama", backend).float(), random_prompts(70)
    with grpokern.Engine(model, dtype=torch.bfloat16) as engine:
        assert [engine.generate(prompts, max_new_tokens=1).stats.prefill_tokens for _ in range(2)] == [69, 0]
        keys_of(model).data.neg_()
        assert_follows(model, engine.generate(prompts, n=8, max_new_tokens=8), dtype=torch.bfloat16)


def test_weights_that_only_moved_keep_the_cache(backend):
    model, prompts = tiny_model("llama", backend), random_prompts(70)
    with grpokern.Engine(model) as engine:
        engine.generate(prompts, max_new_tokens=1)
        for parameter in model.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.fill_(torch.nan)
        out = engine.generate(prompts, n=4, max_new_tokens=8)
    assert out.stats.prefill_tokens == 0
    assert_follows(model, out)


def test_unchanged_weights_are_loaded_once(backend):
    with (
        mock.patch.object(core, "read_weights", wraps=core.read_weights) as read,
        grpokern.Engine(tiny_model("llama", backend).bfloat16()) as engine,  # which casts the RoPE table too
    ):
        for _ in range(4):
            engine.generate([[1]], max_new_tokens=1)
    assert read.call_count == 1


def test_a_change_of_adapter_empties_the_cache(backend):
    peft = pytest.importorskip("peft")
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    model, prompts = peft.get_peft_model(tiny_model("llama", backend), peft.LoraConfig(**config)), random_prompts(70)
    model.add_adapter("other", peft.LoraConfig(**config))
    layer = model.base_model.model.model.layers[0].self_attn.v_proj

    with grpokern.Engine(model.eval()) as engine:

        def check():
            out = engine.generate(prompts, n=4, max_new_tokens=6)
            assert (out.stats.prefill_tokens, engine.generate(prompts, max_new_tokens=1).stats.prefill_tokens) == (
                69,
                0,
            )
            assert_follows(model, out)

        check()
        model.set_adapter("other")
        check()
        with model.disable_adapter():
            check()
        check()
        layer.scaling["other"] *= 3
        check()
        layer.lora_B["other"].weight.data[0, 0] += 1
        check()
        model.merge_adapter()
        check()


def test_a_step_graph_lasts_from_call_to_call(gpu):
    model, heard = tiny_model("llama", gpu), []
    token = core.observer.set(lambda op, *_: heard.append(op))
    with grpokern.Engine(model, kv_cache_bytes=99 * page_bytes(model)) as engine:
        for _ in range(3):
            engine.generate([[1, 2, 3]], n=4, max_new_tokens=20)
    core.observer.reset(token)
    assert heard.count("end") == 1


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_the_memory_comes_back(backend, how, monkeypatch):
    model, storages, allocate = tiny_model("llama", backend), [], core._allocate

    def spy(*args):
        tensor = allocate(*args)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(core, "_allocate", spy)
    engine = grpokern.Engine(model)
    engine.generate(random_prompts(30), eos_token_id=3, repetition_penalty=1.2, max_new_tokens=20)
    assert not all(storage.expired() for storage in storages)
    if how == "closed":
        engine.close()
        engine.close()
        with pytest.raises(RuntimeError, match="the engine is closed"):
            engine.generate([[1]])
    else:
        engine._worker.thread.submit(int).result()  # its thread has let go of it
        gone, engine = weakref.ref(engine._worker), None
        gc.collect()
        assert gone() is None
    assert all(storage.expired() for storage in storages)


def test_mistakes_are_named():
    model = tiny_model("llama")
    with pytest.raises(grpokern.UnsupportedError, match="dtype must be"):
        grpokern.Engine(model, dtype=torch.float64)
    with pytest.raises(ValueError, match="kv_cache_bytes must be between"):
        grpokern.Engine(model, kv_cache_bytes=0)
    with grpokern.Engine(model_with_limit(32)) as engine:
        with pytest.raises(TypeError, match=r"'dtype' is not an argument of an Engine's generate. Give it to Engine\("):
            engine.generate([[1]], dtype=torch.float32)
        with pytest.raises(TypeError, match=r"'do_sample' is not an argument of an Engine's generate$"):
            engine.generate([[1]], do_sample=True)
        with pytest.raises(grpokern.UnsupportedError, match="past 32 tokens"):
            engine.generate([[1]], max_new_tokens=40)
        assert len(engine.generate([[1]], max_new_tokens=4)) == 1
