"""Models that the engine refuses, in runs on transformers' own generate and forward."""

import copy
import json
import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationMixin

import episodes
import grpokern
from grpokern import grpo, training
from grpokern._cli import main
from grpokern.training._fallback import rollout
from grpokern.training._fallback.choice import fall_back, has_fallen_back
from grpokern.training._ranks import Ranks
from grpokern.training._setup import prepare
from models import hf_logprobs, random_prompts, tiny_model
from runs import ROWS, STOPS, data_on_disk, low_token, records, save_start, weights

pytestmark = pytest.mark.filterwarnings("ignore:the model runs on transformers")

TOKENIZER = episodes.chat_tokenizer()
HEADS = {"num_attention_heads": 2, "max_position_embeddings": 128}
WIDE = HEADS | {"intermediate_size": 48}
TWO_TABLES = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 4.0}
TWO_TABLES |= {"rope_theta": 1e4, "original_max_position_embeddings": 10}
# All else is at its default, as GPT-2's and OPT's dropout of 0.1 is.
KINDS = {
    "gpt2": HEADS,  # Conv1D layers, and a table of positions
    "opt": HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15},
    "bloom": {"num_attention_heads": 2},  # is not told the positions, and states no context
    "mamba": {"state_size": 4},
    "phimoe": WIDE | {"num_key_value_heads": 2, "num_local_experts": 4},  # its router subclasses Linear
    "olmo": WIDE | {"rope_parameters": TWO_TABLES},
    "bert": WIDE,
}
CAUSAL = [kind for kind in KINDS if kind != "bert"]


def other_model(kind):
    settings = {"vocab_size": len(TOKENIZER), "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.15}
    settings |= {"bos_token_id": None, "eos_token_id": STOPS[::2]} | copy.deepcopy(KINDS[kind])
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))


def saved(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Its sampling defaults would show in any test that used them."""
    torch.manual_seed(0)
    model = other_model("gpt2")
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=[*range(200)])
    return saved(model, tmp_path_factory.mktemp("gpt2"))


@contextmanager
def stock_calls():
    with mock.patch.object(GenerationMixin, "generate", autospec=True, side_effect=GenerationMixin.generate) as spy:
        yield spy


@contextmanager
def warned_once(reason):
    with warnings.catch_warnings(record=True) as caught, stock_calls() as calls:
        warnings.simplefilter("always")
        yield
    (message,) = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert "runs on transformers' own generate" in message and reason in message and calls.called


def token_logprobs(model, prompt, completion, temperature, one_by_one=False):
    """From a plain forward of the row, or of each token's own prefix."""
    if one_by_one:
        parts = [(prompt + completion[:at], [token]) for at, token in enumerate(completion)]
        return torch.cat([token_logprobs(model, *part, temperature) for part in parts])
    return hf_logprobs.__wrapped__(model, [prompt], [completion], temperature)


def assert_gradient_is_plain(setup, batch, reference, one_by_one=False):
    """Of the loop's first update, against the same loss row by row."""
    config, model = setup.config, setup.model
    (part,) = grpo._mini_batches(setup, batch)
    metrics = grpo._accumulate_gradient(setup, part, first=True)
    got = [parameter.grad for parameter in setup.parameters]
    assert metrics["logprob_gap"] < 1e-5 < metrics["kl"] and part.advantages.any()

    loss = 0
    for row, (prompt, completion) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        arguments = prompt, completion, config.temperature, one_by_one
        own = token_logprobs(model, *arguments)
        gap = token_logprobs(reference, *arguments).detach() - own
        losses = -part.advantages[row] * own + config.kl_coef * (gap.exp() - gap - 1)
        loss += losses[batch.mask[row, : len(completion)]].sum() / (len(batch.prompt_ids) * config.max_new_tokens)
    for ours, expected in zip(got, torch.autograd.grad(loss, setup.parameters), strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-7 + 1e-4 * expected.abs().max().item())


def moved(setup):
    with torch.no_grad():
        for parameter in setup.parameters:
            parameter += 0.02 * torch.randn_like(parameter)
    return setup


def uneven(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA and checkpointing"])
@pytest.mark.parametrize("kind", CAUSAL)
def test_the_gradient_is_that_of_the_policy_that_sampled(kind, lora, config):
    model = other_model(kind)  # in training mode
    reference = copy.deepcopy(model).eval()
    settings = {"temperature": 0.7, "kl_coef": 0.3, "micro_batch_tokens": 50, "reward_truncated": True}
    config = replace(config, **settings, lora_rank=2 * lora, gradient_checkpointing=lora, eval_problems=0)
    rows = [{"prompt": "abcdefghijklm"[:length]} for length in (3, 8, 13)]  # about the change of tables
    with warned_once(f"{type(model).__name__} is not supported"):
        setup = moved(prepare(config, uneven, rows, model=model, tokenizer=TOKENIZER, any_model=True))
        batch = grpo._sample(setup, setup.problems, 3, 0, seed=1, temperature=config.temperature)
    assert_gradient_is_plain(setup, batch, reference, one_by_one=kind == "olmo")


def test_episodes_train_only_the_models_own_tokens(config):
    limits = {"max_new_tokens": 500, "max_turn_tokens": 6, "max_turns": 8}  # so the context ends some
    config = replace(config, **limits, kl_coef=0.3, micro_batch_tokens=200, reward_truncated=True)
    with warned_once("GPT2LMHeadModel"):
        setup = prepare(config, None, episodes.ROWS, environment=episodes.Echo, any_model=True)
        reference = copy.deepcopy(setup.model)
        batch = grpo._sample(moved(setup), setup.problems[:3], 4, 0, seed=7, temperature=1.0)
    assert len({len(turns) for turns in batch.turns}) > 1 and any(batch.truncated)
    assert batch.mask.sum() < sum(map(len, batch.completion_ids))
    assert_gradient_is_plain(setup, batch, reference)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_saves_and_resumes(config, tmp_path, lora_rank):
    config = replace(config, lora_rank=lora_rank, kl_coef=0.1, eval_problems=2, reward_truncated=True)
    with warned_once("GPT2LMHeadModel is not supported"):
        whole = grpo.train(replace(config, out=tmp_path / "whole"), uneven, ROWS)
    assert all(row["logprob_gap"] < 1e-5 < row["grad_norm"] for row in records(whole))
    name = "transformer.h.0.attn.c_attn.weight"
    assert not torch.equal(weights(whole / "model")[name], weights(config.model)[name])

    grpo.train(replace(config, steps=1), uneven, ROWS)
    resumed = grpo.train(replace(config, resume=True), uneven, ROWS)
    assert records(resumed) == records(whole)
    torch.testing.assert_close(weights(resumed / "model"), weights(whole / "model"), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "offload_checkpoints": True}], ids=["whole", "LoRA"])
def test_a_run_on_a_gpu(config, settings):
    if not torch.cuda.is_available():
        pytest.skip("GPU test skipped: there is no CUDA device")
    config = replace(config, **settings, device="cuda", kl_coef=0.1, eval_problems=2, reward_truncated=True)
    with stock_calls() as calls:
        rows = records(grpo.train(config, uneven, ROWS))
    assert calls.called and all(row["logprob_gap"] < 0.05 and row["grad_norm"] > 0 for row in rows)


def test_eval(start, tmp_path, capsys):
    flags = [f"--{name}={value}" for name, value in data_on_disk(tmp_path).items()]
    flags += ["--model", start, "--max-new-tokens=4", "--reward-truncated", "-n", "8", "--device=cpu", "--json"]
    with mock.patch.object(warnings, "warn") as warn, stock_calls() as calls:
        assert main(["eval", *flags]) == 0
    assert calls.called and sum("GPT2LMHeadModel is not" in str(call.args[0]) for call in warn.call_args_list) == 1
    assert 0.1 < json.loads(capsys.readouterr().out)["reward"] < 0.4  # a quarter of the ids are low


def test_a_refused_setting_is_named(config, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with warned_once("RoPE type 'dynamic'"):
        grpo.train(replace(config, model=save_start(tmp_path / "start", rope_parameters=rope)), low_token, ROWS)


@pytest.mark.parametrize(("lengths", "falls"), [([2, 3], False), ([2, 4], True), ([10, 20], True), ([11, 20], False)])
def test_only_rows_on_both_sides_of_a_change_of_tables_fall_back(config, lengths, falls):
    model = tiny_model("qwen2", vocab_size=len(TOKENIZER), head_dim=16, rope_parameters=dict(TWO_TABLES))
    rows = [{"prompt": "a" * length} for length in lengths]
    setup = prepare(replace(config, eval_problems=0), low_token, rows, model=model, tokenizer=TOKENIZER, any_model=True)
    with stock_calls() as calls:
        grpo._sample(setup, setup.problems, 2, 0, seed=0)
    assert calls.called == falls


def test_a_supported_model_stays_on_the_engine(config, tmp_path):
    with (
        warnings.catch_warnings(),
        stock_calls() as calls,
        training.Run(replace(config, model=save_start(tmp_path / "m")), ROWS) as run,
    ):
        warnings.simplefilter("error", UserWarning)
        setup = run.prepare(low_token)
        batch = grpo._sample(setup, setup.problems[:2], 4, 0, seed=0)
        rows = setup.model, batch.prompt_ids, batch.completion_ids
        assert training.score(*rows).tokens == grpokern.score(*rows).tokens
    assert not calls.called and not has_fallen_back(setup.model)


def test_generate_and_score_still_refuse(config):
    model = prepare(config, low_token, ROWS, any_model=True).model
    for module, refused in (grpokern, model), (training, other_model("gpt2")):
        with pytest.raises(grpokern.UnsupportedError, match="GPT2LMHeadModel"):
            module.generate(refused, [[1]])
        with pytest.raises(grpokern.UnsupportedError, match="GPT2LMHeadModel"):
            module.score(refused, [[1]], [[2]])


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bert", {}, "BertLMHeadModel is not causal"),
        ("gpt2", {"max_new_tokens": 125}, r"dataset\[\d+\]: \d+ prompt tokens and 125 new ones are past .* of 128"),
    ],
)
@pytest.mark.filterwarnings("error:the model runs on transformers")
def test_what_cant_be_trained_is_an_error_before_the_run_starts(config, tmp_path, kind, settings, message):
    config = replace(config, model=saved(other_model(kind), tmp_path / "start"), **settings)
    with pytest.raises((ValueError, grpokern.UnsupportedError), match=message):
        grpo.train(config, low_token, ROWS)
    assert not (tmp_path / "run").exists()


def test_only_the_language_model_is_trained(config):
    text = other_model("olmo").config
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_hidden_layers": 1, **WIDE}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("llava", text_config=text, vision_config=vision)
    )
    for rank in 0, 2:
        given = {"model": copy.deepcopy(model), "tokenizer": TOKENIZER, "any_model": True}
        setup = prepare(replace(config, lora_rank=rank), low_token, ROWS, **given)
        trained = [name for name, parameter in setup.model.named_parameters() if parameter.requires_grad]
        assert trained and all("language_model" in name or "lm_head" in name for name in trained)
        assert setup._task.context == text.max_position_embeddings


# Against the engine, on a model that both can run


@pytest.fixture(scope="module")
def twins():
    model = tiny_model("qwen2", vocab_size=len(TOKENIZER), eos_token_id=STOPS[::4])
    fall_back(stock := copy.deepcopy(model))
    return model, stock


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": [12, 3, 7]},
        {"max_new_tokens": 12, "stop": list("aeiou\\]^_`"), "eos_token_id": []},
        {"max_new_tokens": 12, "min_new_tokens": 6, "repetition_penalty": 1.5, "logit_bias": {0: 30.0, 7: 2.0}},
    ],
    ids=["limits", "stop", "rules"],
)
def test_a_greedy_rollout_is_the_engines(twins, options):
    prompts, options = random_prompts(2, 9, 5), options | {"tokenizer": TOKENIZER, "temperature": 0, "n": 2}
    with stock_calls() as calls:
        expected, got = (training.generate(model, prompts, **options) for model in twins)
    assert calls.call_count == 1 and all(expected.truncated) == (options["max_new_tokens"] != 12)
    for name in "prompt_ids", "completion_ids", "texts", "truncated":
        assert getattr(got, name) == getattr(expected, name)
    torch.testing.assert_close((got.logprobs, got.mask), (expected.logprobs, expected.mask), atol=1e-4, rtol=0)


def test_scores_are_the_engines(twins):
    rows = random_prompts(2, 9, 5), random_prompts(7, 1, 3)
    expected, got = (training.score(model, *rows, temperature=0.6, entropy=True) for model in twins)
    for name in "logprobs", "entropy", "mask":
        torch.testing.assert_close(getattr(got, name), getattr(expected, name), atol=1e-4, rtol=0)
    assert got.tokens == 3 * 9  # padded


def test_samples_follow_the_settings_and_not_the_checkpoints(config):
    model = prepare(config, low_token, ROWS, any_model=True).model
    out = training.generate(model, [[5, 6]], n=2000, max_new_tokens=1, temperature=0.4, top_p=0.6, seed=0)
    probs, order = (model(torch.tensor([[5, 6]])).logits[0, -1].detach() / 0.4).softmax(0).sort(descending=True)
    kept = probs.where(probs.cumsum(0) - probs < 0.6, 0)
    expected, counts = 2000 * kept / kept.sum(), torch.tensor(out.completion_ids)[:, 0].bincount(minlength=len(probs))
    assert kept.count_nonzero() > 2 and ((counts[order] - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_samples_depend_on_neither_the_ranks_nor_the_memory(twins, monkeypatch):
    prompts, options = random_prompts(4, 9, 2, 6), {"n": 3, "max_new_tokens": 6, "seed": 3}
    whole = training.generate(twins[1], prompts, **options).completion_ids
    assert len(set(map(tuple, whole))) == 12
    with Ranks(torch.device("cpu"), 1, 2).drawing_share(4, 3):
        assert training.generate(twins[1], prompts[2:], **options).completion_ids == whole[6:]

    def choose(sampler, ids, logits, plain=rollout.Sampler.choose):
        if ids.shape[1] > 9 and len(ids) > 4:  # the first batch gets as far as its second token
            raise torch.OutOfMemoryError
        return plain(sampler, ids, logits)

    monkeypatch.setattr(rollout.Sampler, "choose", choose)
    with stock_calls() as calls:
        assert training.generate(twins[1], prompts, **options).completion_ids == whole
    assert calls.call_count > 2
