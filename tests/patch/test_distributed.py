"""DDP and FSDP2 on two gloo ranks. One pair of processes runs all the cases of ranks.py."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

import grpokern
import ranks
from models import assert_follows, tiny_model
from ranks import SAMPLED, SETTINGS, UNEVEN_PROMPTS, WRAPPERS, trainer_for
from trainers import assert_same, assert_same_gradients, fix_completions, flat, prompts_per_update, replay, train


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Returns a function from a case to what each rank saved."""
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with (folder / "log").open("w") as log:
        command = [sys.executable, ranks.__file__, folder]
        process = subprocess.Popen(command, env=os.environ | shared, stdout=log, stderr=log, process_group=0)
    try:
        status = process.wait(timeout=500)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert status == 0, (folder / "log").read_text()[-8000:]
    return lambda *case: [
        torch.load(folder / f"{'-'.join(map(str, case))}-{rank}.pt", weights_only=False) for rank in range(2)
    ]


@pytest.mark.parametrize("name", SETTINGS)
def test_two_ranks_equal_one_and_equal_two_stock_ranks(tmp_path, results, name):
    alone = train(fix_completions(trainer_for(tmp_path, ranks=1, **SETTINGS[name])))
    for wrapper in WRAPPERS:
        patched, stock = (results("given_completions", wrapper, name, flag) for flag in (True, False))
        for ours, theirs in zip(patched, stock, strict=True):
            assert_same_gradients(ours, alone)
            assert_same(ours, theirs)
            assert ours.logs[-1]["train_loss"] == pytest.approx(alone.logs[-1]["train_loss"], abs=1e-5)
            assert prompts_per_update(ours) == [1] * 4


@pytest.mark.parametrize("name", SAMPLED)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ranks_sample_different_lengths_from_the_current_weights(tmp_path, results, wrapper, name):
    (run, short, engine_calls), (_, long, _) = results("sampled", wrapper, name)
    assert [max(map(len, rollout)) == 9 for rollout in short + long] == [False, False, True, True]
    joined = [first + second for first, second in zip(short, long, strict=True)]
    alone = trainer_for(tmp_path, ranks=1, **SAMPLED[name])
    assert_same_gradients(run, train(replay(alone, joined)))
    assert engine_calls == [0, 1]  # after unpatch, and after patching the trained model again


@pytest.mark.parametrize("name", SAMPLED)
def test_fsdp2_with_activation_checkpointing(tmp_path, results, name):
    (run, first, calls), (_, second, _) = results("checkpointed", name)
    joined = [ours + theirs for ours, theirs in zip(first, second, strict=True)]
    assert len(joined) == 2
    alone = trainer_for(tmp_path, ranks=1, **SAMPLED[name])
    assert_same_gradients(run, train(replay(alone, joined)))
    layers, graded = alone.model.config.num_hidden_layers, sum(graded for _, graded in run.passes)
    assert calls == {"forward": layers * len(run.passes), "recomputing": layers * graded}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rank_with_every_row_masked(results, wrapper):
    for ours, theirs in zip(*(results("one_rank_masked", wrapper, flag) for flag in (True, False)), strict=True):
        assert_same(ours, theirs)
        assert flat(ours.gradients[0]).norm() > 0


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rank_whose_rows_need_the_stock_pass(tmp_path, results, wrapper):
    alone = train(fix_completions(trainer_for(tmp_path, limit=20, ranks=1, prompts=UNEVEN_PROMPTS)))
    (first, _), (second, warned) = results("one_rank_past_the_limit", wrapper)
    assert_same_gradients(first, alone)
    assert_same_gradients(second, alone)
    assert len(warned) == 1 and "past 20 tokens" in warned[0]


@pytest.mark.parametrize(("wrapper", "engine_calls"), [("ddp", [1, 0]), ("fsdp2", [0, 0])])
def test_a_rank_whose_rows_need_the_stock_rollout(results, wrapper, engine_calls):
    assert results("one_rollout_past_the_limit", wrapper) == engine_calls


def test_generate_gathers_fresh_weights_and_leaves_shards(results):
    model, halved = tiny_model("llama"), tiny_model("llama")
    for parameter in halved.parameters():
        parameter.data /= 2
    for first, second in results("rollouts_by_hand"):
        assert_follows(model, first)
        assert_follows(halved, second)


def test_a_cache_is_kept_for_a_sharded_model(results):
    for turns in results("engines_by_hand"):
        assert [out.stats.prefill_tokens for out in turns[:4]] == [39, 0, 39, 0]
        for out in turns:
            assert_follows(tiny_model("llama"), out)


def test_mixed_precision_does_not_round_the_logprobs(results):
    out, logprobs, gradients = results("mixed_precision")[0]
    model = tiny_model("llama")
    assert_follows(model, out, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    for layer in model.model.layers:  # as the policy does
        layer.register_forward_hook(lambda _, __, out: out.bfloat16())
    expected = grpokern.score(model, out.prompt_ids, out.completion_ids).logprobs
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected.detach())
    unsharded = flat({name: parameter.grad.float() for name, parameter in model.named_parameters()})
    assert torch.dist(flat(gradients), unsharded) < 0.02 * unsharded.norm()


@pytest.mark.parametrize("sharding", ["FSDP1", "tensor", "tensor and FSDP2"])
def test_other_sharding_is_refused_by_name(results, sharding):
    assert all(f"sharded by {sharding.split()[0]}" in message for message in results("refusal", sharding))


def test_zero3_is_refused_by_name():
    model = tiny_model("qwen2")
    for index, parameter in enumerate(model.parameters()):  # as DeepSpeed leaves them between passes
        parameter.data, parameter.ds_id = torch.empty(0), index
    with pytest.raises(grpokern.UnsupportedError, match="ZeRO-3"):
        grpokern.generate(model, [[3, 4]])
