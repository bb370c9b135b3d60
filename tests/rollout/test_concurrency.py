"""Requests that share an Engine's batch: from tasks and from threads, cancelled and failing."""

import asyncio
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import grpokern
from grpokern._rollout import core, worker
from models import VOCAB, assert_follows, joined, page_bytes, random_prompts, tiny_model

ENDLESS = 4_000_000  # tokens. A test that waited for them would never end


def endless_model(backend):
    return tiny_model("qwen3", backend, max_position_embeddings=2 * ENDLESS)


async def endless(engine):
    """A task whose request is running."""
    task = asyncio.ensure_future(engine.agenerate([[1, 2, 3]], n=2, max_new_tokens=ENDLESS))
    await asyncio.sleep(0)
    await engine.agenerate([[1]], max_new_tokens=1)
    return task


def small_engine(model):
    return grpokern.Engine(model, kv_cache_bytes=20_000 * page_bytes(model))


def busy_pages(engine):
    return engine._worker.core.loaded.busy_pages


def test_a_request_returns_while_others_run_and_a_cancelled_one_frees_its_pages(backend):
    model = endless_model(backend)

    async def main(engine):
        first, second = await endless(engine), await endless(engine)
        outs = [await engine.agenerate(random_prompts(40), n=2, max_new_tokens=9) for _ in range(2)]
        first.cancel()
        await asyncio.wait([first])
        outs.append(await engine.agenerate(random_prompts(40), n=2, max_new_tokens=9))
        assert first.cancelled() and not second.done() and busy_pages(engine) > 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second, 0.01)
        assert busy_pages(engine) == 0
        return [*outs, await engine.agenerate(outs[0].prompt_ids, max_new_tokens=9)]

    with small_engine(model) as engine:
        assert_follows(model, joined(asyncio.run(main(engine))))


def test_cancelling_one_request_does_not_cut_anothers_prefill(backend):
    async def main(engine):
        running = await endless(engine)
        long = asyncio.ensure_future(engine.agenerate(random_prompts(3000), max_new_tokens=2))
        while len([job for job in engine._worker.jobs if job.ticket]) < 2 and not long.done():
            await asyncio.sleep(0.001)
        running.cancel()
        return await long

    with small_engine(endless_model(backend)) as engine:
        assert asyncio.run(main(engine)).mask.all()


def test_requests_that_begin_alike_read_that_together(backend):
    model, systems, heard = tiny_model("llama", backend), random_prompts(600, 600), []

    async def main(engine):
        await asyncio.gather(*(engine.agenerate([[*systems[i % 2], i, i]], max_new_tokens=60) for i in range(8)))

    token = core.observer.set(lambda op, *rest: op == "attention" and heard.append(rest[-1]))
    with grpokern.Engine(model) as engine:
        asyncio.run(main(engine))
    core.observer.reset(token)
    assert 0 < max(heard) < 3 * 600


def test_a_forgotten_request_does_not_keep_old_weights_in_use(backend, monkeypatch):
    monkeypatch.setattr(worker, "_CHECKS_APART", 0)
    model, prompts = endless_model(backend), random_prompts(40)

    async def main(engine):
        forgotten = await endless(engine)
        await engine.agenerate(prompts, max_new_tokens=1)
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()
        out = await engine.agenerate(prompts, n=4, max_new_tokens=8)
        with pytest.raises(RuntimeError, match="changed while this request was running"):
            await forgotten
        return out

    with small_engine(model) as engine:
        assert_follows(model, asyncio.run(main(engine)))


def test_each_request_keeps_its_own_options(backend):
    model, (system,) = tiny_model("granite", backend), random_prompts(280)
    requests = [
        {"temperature": 0.0},
        {"temperature": 0.6, "top_k": 3, "n": 3},
        {"temperature": 1.0, "repetition_penalty": 1e6, "top_p": 0.9},
        {"temperature": 1.4, "eos_token_id": range(100), "min_new_tokens": 4, "n": 2},
        {"temperature": 1.0, "logit_bias": {5: 50.0}},
    ]
    requests = [
        {"prompts": [system + question], "seed": index, "max_new_tokens": 30 + index} | options
        for index, (question, options) in enumerate(zip(random_prompts(1, 3, 20, 40, 7), requests, strict=True))
    ]

    async def main(engine):
        return await asyncio.gather(*(engine.agenerate(**options) for options in requests))

    with grpokern.Engine(model) as engine:
        outs = asyncio.run(main(engine))
    assert sum(out.stats.prefill_tokens for out in outs) <= 280 + 71 + 16 * 5
    assert outs[4].completion_ids == [[5] * 34] and all(4 < len(ids) < 33 for ids in outs[3].completion_ids)
    for out, options in zip(outs, requests, strict=True):
        assert_follows(model, out, options["temperature"] or 1.0)
        if backend.dtype == torch.float32:  # in 16 bits the batch changes the rounding
            assert out.completion_ids == grpokern.generate(model, **options).completion_ids


def test_threads_share_one_engine(backend):
    model = tiny_model("llama", backend)

    def converse(history):
        outs = []
        for turn in range(3):
            outs.append(engine.generate([history], max_new_tokens=12, seed=turn))
            history = history + outs[-1].completion_ids[0] + [turn] * 9
        return joined(outs)

    with grpokern.Engine(model) as engine, ThreadPoolExecutor(6) as threads:
        outs = list(threads.map(converse, random_prompts(*range(10, 130, 10))))
        assert busy_pages(engine) == 0
    assert_follows(model, joined(outs))


FAILURES = {
    "too long": ({"prompts": [[7] * 900]}, MemoryError, "too few for one prompt of 900 tokens"),
    "no token": ({"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}, FloatingPointError, "bans every token"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_request_harms_no_other(backend, failure):
    model, (options, error, message) = tiny_model("llama", backend), FAILURES[failure]
    prompts = random_prompts(50)

    async def main(engine):
        good = {"prompts": prompts, "n": 2, "max_new_tokens": 60}
        calls = (engine.agenerate(**good), engine.agenerate(**good | options), engine.agenerate(**good))
        return await asyncio.gather(*calls, return_exceptions=True)

    with grpokern.Engine(model, kv_cache_bytes=40 * page_bytes(model)) as engine:
        before, failed, after = asyncio.run(main(engine))
        assert busy_pages(engine) == 0
    assert isinstance(failed, error) and message in str(failed)
    assert before.mask.all() and after.mask.all()
    assert_follows(model, joined([before, after]))


@pytest.mark.parametrize("length", [20, 40, 50])
def test_a_token_that_is_not_finite_spoils_no_other_request(backend, length):
    model, clean, (start,) = (
        tiny_model("llama", backend),
        tiny_model("llama", backend),
        random_prompts(length, vocab=200),
    )
    model.model.embed_tokens.weight.data[210] = math.nan
    options = {"n": 4, "max_new_tokens": 9, "logit_bias": {210: -math.inf}}
    bad, good = [[*start, 210, 2, 3]], [[*start, 1, 2]]

    async def main(engine):
        calls = [engine.agenerate(prompts, **options) for prompts in (bad, good, bad, [[7, 8, 9]])]
        return [*await asyncio.gather(*calls, return_exceptions=True), await engine.agenerate(good, **options)]

    with grpokern.Engine(model) as engine:
        first, beside, second, apart, later = asyncio.run(main(engine))
        assert busy_pages(engine) == 0
    assert isinstance(first, FloatingPointError) and isinstance(second, FloatingPointError)
    assert_follows(clean, joined([beside, apart, later]))


def test_a_request_that_finds_no_memory_harms_no_other(backend, monkeypatch):
    model, allocate, limit = endless_model(backend), core._allocate, [math.inf]
    monkeypatch.setattr(core, "_allocate", lambda device, size: allocate(device, size) if size < limit[0] else None)

    async def main(engine):
        running = await endless(engine)
        limit[0] = 1 << 27
        with pytest.raises(MemoryError, match="scratch could not be allocated"):
            await engine.agenerate([[1] * 100_000], max_new_tokens=1)
        out = await engine.agenerate([[1] * 40], n=4, max_new_tokens=9)
        assert not running.done()
        return out

    with small_engine(model) as engine:
        assert_follows(model, asyncio.run(main(engine)))


def test_closing_ends_the_requests_that_run(backend):
    async def main(engine):
        running = await endless(engine)
        engine.close()
        await running

    with pytest.raises(RuntimeError, match="the engine is closed"):
        asyncio.run(main(small_engine(endless_model(backend))))


def test_ctrl_c_leaves_the_engine_usable(backend):
    model = endless_model(backend)
    with small_engine(model) as engine:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            engine.generate(random_prompts(30), max_new_tokens=ENDLESS)
        assert not engine._worker.jobs
        assert_follows(model, engine.generate(random_prompts(30), n=4, max_new_tokens=8))
        assert busy_pages(engine) == 0


def test_a_forked_process_is_refused(monkeypatch):
    with grpokern.Engine(tiny_model("llama")) as engine, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(RuntimeError, match="before this process was forked"):
            engine.generate([[1]])


def test_it_waits_for_the_callers_stream(gpu):
    model, prompts = tiny_model("llama", gpu), random_prompts(40)
    with grpokern.Engine(model) as engine:
        engine.generate(prompts, max_new_tokens=1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            model.model.layers[0].self_attn.k_proj.weight.data.neg_()
            out = engine.generate(prompts, n=4, max_new_tokens=8)
        torch.cuda.synchronize()
    assert out.stats.prefill_tokens == 39
    assert_follows(model, out)


def test_a_bar_shows_on_request(capsys):
    with grpokern.Engine(tiny_model("llama")) as engine:
        asyncio.run(engine.agenerate([[1]], max_new_tokens=3))
        assert not capsys.readouterr().err
        engine.generate([[1]], n=2, max_new_tokens=3, progress=True)
        assert "/6" in capsys.readouterr().err
