"""Mixtures of experts: routing, adapters on the experts, replay and the auxiliary loss."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from packaging.version import Version
from torch.nn.utils.rnn import pad_sequence

import grpokern
from grpokern import UnsupportedError, grpo
from grpokern._models.decoder import check_shapes, describe
from grpokern._models.update import pass_bytes
from grpokern._patch import replay as recorder
from grpokern._score import experts as scoring
from grpokern.training._episodes.play import Episode
from grpokern.training._policy import make_trainable
from hub import hub  # noqa: F401
from models import assert_follows, page_bytes, random_prompts, state_pages, tiny_model
from passes import layer_calls
from runs import ROWS, low_token, records, save_start, small_config
from test_pass import checkpointed, with_lora
from test_score import assert_matches_stock, assert_same_gradients, gradients, ragged
from trainers import assert_same, make_trainer, peft, recorded_rollouts, replay, train

SPARSE = ["qwen3_moe", "granitemoe", "qwen3_5_moe_text"]
every_family = pytest.mark.parametrize("family", SPARSE)


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]


@contextmanager
def steered(model, choices):
    """Stock's routers take choices[layer], [tokens, top_k], except where they are -1."""

    def hook_for(given):
        def hook(router, _, results):
            in_order = results[0].is_floating_point()
            logits, weights, picked = results if in_order else results[::-1]
            picked = given.to(picked).where(given.to(picked) >= 0, picked)
            taken = logits.float().softmax(1).gather(1, picked)
            taken = taken / taken.sum(1, keepdim=True) if getattr(router, "norm_topk_prob", True) else taken
            return (logits, taken.to(weights), picked)[:: 1 if in_order else -1]

        return hook

    handles = [
        router.register_forward_hook(hook_for(given)) for router, given in zip(routers(model), choices, strict=True)
    ]
    yield
    for handle in handles:
        handle.remove()


def steered_logprobs(model, prompts, completions, experts):
    rows = []
    for prompt, completion, choices in zip(prompts, completions, experts, strict=True):
        ids = torch.tensor([prompt + completion], device=model.device)
        with steered(model, choices[: ids.shape[1] - 1].transpose(0, 1)):
            logits = model(ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0])
    return torch.cat(rows)


@torch.no_grad()
def assert_follows_its_choices(model, out):
    """No choice that counts is left for rounding to change, so the errors are all rounding's."""
    rows = out.prompt_ids, out.completion_ids, out.experts
    exact = steered_logprobs(copy.deepcopy(model).float(), *rows)
    ours, theirs = (out.logprobs[out.mask] - exact).abs(), (steered_logprobs(model, *rows) - exact).abs()
    assert ours.mean() <= 1.5 * theirs.mean() + 1e-5 and ours.max() <= 3 * theirs.max() + 1e-4


def with_lora_on_experts(model, **options):
    targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight", "router.weight"]
    return with_lora(model, target_modules=["q_proj"], target_parameters=targets, **options)


def assert_stocks_choices(model, out):
    """In fp32 the routers choose alike. Only the last layer's, before the sampling begins, may be missing."""
    seen = []
    hooks = [
        router.register_forward_hook(lambda _, __, results: seen.extend(x for x in results if x.dtype == torch.int64))
        for router in routers(model)
    ]
    for prompt, completion, choices in zip(out.prompt_ids, out.completion_ids, out.experts, strict=True):
        seen.clear()
        model(torch.tensor([prompt + completion[:-1]]))
        expected, missing = torch.stack(seen, 1).short(), choices < 0
        assert not missing[:, :-1].any() and not missing[len(prompt) - 1 :].any()
        assert choices.dtype == torch.int16 and choices.equal(expected.masked_fill(missing, -1))
    for hook in hooks:
        hook.remove()


@every_family
def test_a_rollout_records_the_choices_of_stocks_routers(family):
    model = tiny_model(family)
    room = (6 + 3 * state_pages(model)) * page_bytes(model)
    out = grpokern.generate(model, random_prompts(5, 20, 1), n=2, max_new_tokens=[37, 9, 2], kv_cache_bytes=room)
    assert out.stats.preemptions > 0 or state_pages(model)
    assert_stocks_choices(model, out)


@every_family
@pytest.mark.parametrize("pages", [None, 14], ids=["roomy", "evicting"])
def test_cached_tokens_bring_their_choices(family, pages):
    model, (system, *questions) = tiny_model(family), random_prompts(37, 3, 16, 21)
    room = pages and (pages + 5 * state_pages(model)) * page_bytes(model)
    prompts, cached = [system + question for question in questions], 0
    with grpokern.Engine(model, kv_cache_bytes=room) as engine:
        for turn in range(3):
            out = engine.generate(prompts, n=1 + (turn == 0), max_new_tokens=27, seed=turn)
            assert_stocks_choices(model, out)
            cached += out.stats.cached_tokens
            prompts = [
                [*prompt, *said, 7, 8, 9] for prompt, said in zip(out.prompt_ids, out.completion_ids, strict=True)
            ]
    assert cached > 200


def test_a_prompt_of_several_chunks_and_blocks(backend):
    model = tiny_model("qwen3_moe", backend)
    sizes = (4200, 70, 3000) if backend.device.type == "cuda" else (700, 70, 300)
    out = grpokern.generate(model, random_prompts(*sizes), max_new_tokens=8)
    assert all((choices[:, 0] >= 0).all() for choices in out.experts)
    assert_stocks_choices(model, out) if backend.dtype == torch.float32 else assert_follows_its_choices(model, out)


def test_a_turn_that_is_computed_again_keeps_the_choices_that_sampled_it():
    def turn(prompt, said, choice):
        choices = np.full((len(prompt + said) - 1, 1, 1), choice, np.int16)
        drawn = SimpleNamespace(tokens=np.array([said], np.int32), lengths=[len(said)], experts=[choices])
        recorder.record([np.array(prompt, np.int32)], drawn)
        episode.add_experts(torch.from_numpy(choices))

    model, kept, episode = tiny_model("qwen3_moe"), recorder.Replay(), Episode(None, [], [])
    with kept.recording(model):
        turn([1, 2], [3, 4], 0), turn([1, 2, 3, 4, 5], [6], 1), turn([1, 2, 3, 4, 5, 6, 7], [8, 9], 2)
    said = [3, 4, 5, 6, 7, 8, 9]
    whole, strayed, *cut = kept.choices(model, [[1, 2]] * 8, [said, [3, 4, 5, 0], *(said[:n] for n in range(1, 7))])
    assert all(row[:-1].tolist() == whole[: len(row) - 1].tolist() for row in cut), "as TRL cuts a last turn"
    assert whole[:-1].ravel().tolist() == episode.experts.ravel().tolist() == [0, 0, 0, 1, 1, 2, 2, 2]
    assert strayed.ravel().tolist() == [0, 0, 0, -1, -1, -1]


def test_a_shared_token_takes_the_choices_of_the_row_that_sampled_it():
    model, rows = tiny_model("qwen3_moe"), ([[1], [1, 2, 3]], [[2, 3, 4], [4]])
    sampled, given = torch.tensor([0, 1]).expand(3, 2, 2), torch.tensor([2, 3]).expand(3, 2, 2).clone()
    given[2] = sampled[2]
    alone = grpokern.score(model, [[1]], [[2, 3, 4]], experts=[sampled]).logprobs[0]
    torch.testing.assert_close(grpokern.score(model, *rows, experts=[sampled, given]).logprobs[0], alone)


@pytest.mark.parametrize(("count", "top_k", "rows"), [(9, 2, 3), (131, 5, 40), (7, 3, 150), (2, 2, 20)], ids=str)
def test_few_and_many_tokens_for_an_expert(target, count, top_k, rows):
    sizes = {"hidden_size": 200, "moe_intermediate_size": 152, "initializer_range": 0.1, "norm_topk_prob": count > 9}
    model = tiny_model("qwen3_moe", target, num_experts=count, num_experts_per_tok=top_k, **sizes)
    out = grpokern.generate(model, random_prompts(*[1] * rows), max_new_tokens=[5 + row % 7 for row in range(rows)])
    assert_follows_its_choices(
        model,
        replace(
            out,
            **{
                name: getattr(out, name)[-12:]
                for name in ("prompt_ids", "completion_ids", "experts", "logprobs", "mask")
            },
        ),
    )


def test_a_long_prompt_in_which_every_expert_is_taken(gpu):
    model = tiny_model("qwen3_moe", gpu, num_experts=3, num_experts_per_tok=3)
    assert_follows(model, grpokern.generate(model, random_prompts(1500, 70), n=2, max_new_tokens=20))


def test_an_expert_that_gets_no_token_is_not_read(target):
    model = tiny_model("qwen3_moe", target, num_experts=64, num_experts_per_tok=2)
    options = {"n": 2, "max_new_tokens": 6, "seed": 0}
    out = grpokern.generate(model, [[5]], **options)
    for layer, choices in zip(model.model.layers[::2], torch.cat(out.experts).unbind(1), strict=True):
        idle = sorted(set(range(64)) - set(choices.flatten().tolist()))
        layer.mlp.experts.gate_up_proj.data[idle] = layer.mlp.experts.down_proj.data[idle] = torch.nan
    assert grpokern.generate(model, [[5]], **options).logprobs.equal(out.logprobs)


@every_family
def test_adapters_on_the_experts_and_the_router(backend, family):
    model = with_lora_on_experts(tiny_model(family, backend, num_experts_per_tok=2), r=3, lora_alpha=3)
    assert sum("experts" in name and "lora" in name for name, _ in model.named_parameters()) >= 8
    if backend.dtype == torch.float32:
        assert_follows(model, grpokern.generate(model, random_prompts(3, 20), n=2, max_new_tokens=9))
        with layer_calls() as calls:
            assert_matches_stock(checkpointed(model), ragged())
        assert calls["recomputing"]
    else:
        assert_follows_its_choices(model, grpokern.generate(model, random_prompts(1, 25), n=2, max_new_tokens=30))


@every_family
@pytest.mark.parametrize("checkpointing", [False, True], ids=["saved", "checkpointed"])
def test_score_takes_the_choices_that_it_is_given(family, checkpointing):
    model, prompts, completions = tiny_model(family), random_prompts(4, 9), random_prompts(7, 3)
    shape = 2, 11, len(routers(model)), routers(model)[0].top_k
    choices = torch.rand(*shape[:3], 6).argsort()[..., : shape[3]]
    expected = steered_logprobs(model, prompts, completions, choices)
    expected_gradients = gradients(model, expected.sum())
    scores = grpokern.score(checkpointed(model) if checkpointing else model, prompts, completions, experts=choices)
    torch.testing.assert_close(scores.logprobs[scores.mask], expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(model, scores.logprobs.sum()), expected_gradients)
    free, left = (
        grpokern.score(model, prompts, completions, experts=x).logprobs for x in (None, -torch.ones_like(choices))
    )
    assert free.equal(left) and not free.allclose(scores.logprobs, atol=0.01)


def test_replay_narrows_the_gap_to_the_rollout(backend):
    model = tiny_model("qwen3_moe", backend, num_experts=32, num_experts_per_tok=2, norm_topk_prob=True).bfloat16()
    out = grpokern.generate(model, random_prompts(1, 30), n=8, max_new_tokens=40)
    free, replayed = (
        (grpokern.score(model, out.prompt_ids, out.completion_ids, experts=x).logprobs - out.logprobs).abs()
        for x in (None, out.experts)
    )
    assert replayed.mean() < free.mean() and replayed.max() < free.max()


def test_a_width_that_a_gpu_would_refuse_is_forecast():
    model = describe(tiny_model("qwen3_moe", moe_intermediate_size=20))
    check_shapes(model, torch.device("cpu"))
    with pytest.raises(UnsupportedError, match="an expert's width must be a multiple of 8, and it is 20"):
        check_shapes(model, torch.device("cuda"))


def test_bad_choices_are_refused():
    model, rows, good = tiny_model("qwen3_moe"), ([[1]], [[2, 3]]), torch.zeros(1, 2, 2, 2, dtype=torch.int64)
    for choices, error, message in [
        (good.repeat(2, 1, 1, 1), ValueError, "experts has 2 rows and completion_ids has 1"),
        (good[:, :1], ValueError, r"has shape \[1, 2, 2\], and needs at least \[2, 2, 2\]"),
        (good.float(), TypeError, "must hold integers"),
        (good + 9, ValueError, "neither -1 nor one of the 9 experts"),
        (good - 2, ValueError, "neither -1"),
    ]:
        with pytest.raises(error, match=message):
            grpokern.score(model, *rows, experts=choices)
    with pytest.raises(ValueError, match="the model has none"):
        grpokern.score(tiny_model("qwen3"), *rows, experts=good)
    routers(model)[0].register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="neither replayed nor counted"):
        grpokern.score(model, *rows, experts=good)
    assert_matches_stock(model, ragged())


@every_family
def test_the_auxiliary_loss_counts_a_shared_token_for_each_row(family):
    model, (prompts, completions) = checkpointed(tiny_model(family, output_router_logits=True)), ragged()
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    ids, mask = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
    losses = (
        grpokern.score(model, prompts, completions, aux_loss=True).aux_loss,
        model(ids, mask, use_cache=False, output_router_logits=True).aux_loss,
    )
    if not torch.is_tensor(losses[1]):
        pytest.skip("this transformers records no router logits for the family")
    torch.testing.assert_close(*losses)
    ours, theirs = (
        torch.autograd.grad(loss, [model.model.embed_tokens.weight, *routers(model)[-1].parameters()])
        for loss in losses
    )
    assert_same_gradients(dict(enumerate(ours)), dict(enumerate(theirs)))
    assert grpokern.score(model, prompts, completions).aux_loss is None


@contextmanager
def replayed():
    """The share of packed tokens that were given choices, in each call of `score`."""
    shares, start = [], scoring.Routing.__init__

    def spy(self, *arguments):
        start(self, *arguments)
        shares.append(0 if self._given is None else (self._given >= 0).float().mean().item())

    with mock.patch.object(scoring.Routing, "__init__", spy):
        yield shares


@pytest.mark.parametrize("replay_experts", [False, True], ids=["default", "replay"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_patched_trainer_has_stocks_gradients_and_auxiliary_loss(tmp_path, replay_experts, lora):
    if lora and Version(peft.__version__) < Version("0.22"):
        pytest.skip("this PEFT can't adapt all the linear layers of a Qwen mixture")

    def trainer():
        # One micro-batch, since the two shuffle differently. TRL can't copy these adapters for a reference.
        settings = {"max_steps": 1, "beta": 0.0 if lora else 0.1, "router_aux_loss_coef": 0.5}
        settings |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
        return make_trainer(tmp_path, model=tiny_model("qwen3_moe"), lora=lora, **settings)

    with recorded_rollouts() as rollouts, replayed() as shares:
        found = train(grpokern.patch(trainer(), strict=True, replay_experts=replay_experts))
    assert found.logs[0]["aux_loss"] > 1
    assert [share > 0 for share in shares] == [False] * (not lora) + [replay_experts], (
        "the reference makes its own choices"
    )
    assert_same(found, train(replay(trainer(), rollouts)))


@pytest.mark.parametrize("asked", ["aux_loss", "replay"])
def test_patch_foresees_a_sparse_layer_that_is_off_the_pass(tmp_path, asked):
    trainer = make_trainer(tmp_path, model=tiny_model("qwen3_moe"), router_aux_loss_coef=float(asked == "aux_loss"))
    trainer.model.model.layers[2].self_attn.q_proj.register_full_backward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="neither replayed nor counted"):
        grpokern.patch(trainer, strict=True, replay_experts=asked == "replay")


def test_patch_says_that_stock_rollouts_are_not_replayed(tmp_path, capsys):
    trainer = make_trainer(tmp_path, model=tiny_model("qwen3_moe"), generation_kwargs={"no_repeat_ngram_size": 2})
    with pytest.warns(UserWarning, match="the rollouts stay stock"):
        grpokern.patch(trainer, replay_experts=True)
    assert "they can't replay the experts" in capsys.readouterr().err


def test_replay_is_an_option_for_trainers():
    with pytest.raises(ValueError, match="replay_experts is for a trainer"):
        grpokern.patch(tiny_model("qwen3_moe"), replay_experts=True)


@pytest.mark.filterwarnings("error:the model runs on transformers")
@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_replays(tmp_path, rank):
    start = save_start(tmp_path / "start", family="granitemoe")
    with replayed() as shares, mock.patch.object(grpo, "_apply_gradient", wraps=grpo._apply_gradient) as applied:
        grpo.train(replace(small_config(start, tmp_path / "run"), lora_rank=rank, kl_coef=0.1), low_token, ROWS)
    assert applied.call_count == 2
    assert [share > 0 for share in shares[1:]] == [False, True] * 2, "the reference makes its own choices"


def test_a_run_adapts_dense_layers_and_no_expert_or_refuses():
    model, config = tiny_model("qwen3_moe"), grpo.Config(lora_rank=2)
    if Version(peft.__version__) < Version("0.22"):
        with pytest.raises(ValueError, match="adapts the wrong weights"):
            make_trainable(model, config)
        return
    trained = [name for name, weight in make_trainable(model, config)[0].named_parameters() if weight.requires_grad]
    assert sum("mlp" in name for name in trained) == sum("layers.1.mlp" in name for name in trained) == 6


def test_a_merge_that_memory_cannot_hold_waits_for_a_resume(tmp_path):
    start = save_start(tmp_path / "start", family="granitemoe")
    config, memory = replace(small_config(start, tmp_path / "run"), lora_rank=2), SimpleNamespace(available=1, free=0)
    with (
        mock.patch.multiple("psutil", virtual_memory=lambda: memory, swap_memory=lambda: memory),
        pytest.warns(UserWarning, match="model is not written: merging the adapters takes about"),
    ):
        run = grpo.train(config, low_token, ROWS)
    assert (run / "adapter").exists() and not (run / "model").exists() and records(run, "eval")[-1]["step"] == 2
    grpo.train(replace(config, resume=True), low_token, ROWS)
    merged, adapted = (grpokern.generate(run / name, [[1]], max_new_tokens=4, seed=0) for name in ("model", "adapter"))
    torch.testing.assert_close(merged.logprobs, adapted.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text"])
def test_the_estimate_counts_each_checkpoint(family):
    def kept_and_estimated(layers):
        model, sizes = checkpointed(tiny_model(family, num_hidden_layers=layers)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            tokens = grpokern.score(model, [[1]], [[2] * 32]).tokens
        return np.array([sum(sizes) / tokens, pass_bytes(model)[1]])

    kept, estimated = kept_and_estimated(8) - kept_and_estimated(4)
    assert kept == estimated


@pytest.mark.parametrize("asked", ["aux_loss", "experts"])
def test_a_hooked_sparse_layer_is_named_before_any_layer_runs(asked):
    model = tiny_model("qwen3_moe")
    out = grpokern.generate(model, random_prompts(3, 9), max_new_tokens=3)
    model.model.layers[2].self_attn.q_proj.register_forward_hook(lambda *_: None)
    options = {asked: True if asked == "aux_loss" else out.experts}
    named = r"neither replayed nor counted: .*layers\.2\.self_attn\.q_proj"
    with layer_calls() as calls, pytest.raises(grpokern.UnsupportedError, match=named):
        grpokern.score(model, out.prompt_ids, out.completion_ids, **options)
    assert not sum(calls.values())
