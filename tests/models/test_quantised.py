"""bitsandbytes' 4-bit weights, against the same model with those weights expanded by bitsandbytes."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import grpokern
from grpokern import UnsupportedError, grpo
from grpokern._cli import main
from grpokern._models.loading import load_model
from grpokern._models.trained import computes_in
from hub import hub  # noqa: F401
from models import assert_follows, random_prompts, tiny_model
from passes import layer_calls
from runs import ROWS, data_on_disk, low_token, records, save_start, small_config
from test_pass import checkpointed, with_lora
from test_score import assert_matches_stock, gradients, loss_of, ours, ragged, stock
from trainers import assert_same_gradients, flat, make_trainer, peft, recorded_rollouts, replay, train

bnb = pytest.importorskip("bitsandbytes")

SIZES = {"hidden_size": 192, "intermediate_size": 320, "initializer_range": 0.1}
RECURRENT = SIZES | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


def quantised(folder, family="qwen3", target=None, kind="nf4", nested=True, skipped=None, **sizes):
    """The model, and its twin with dense weights."""
    twin = tiny_model(family, target, **SIZES | sizes)
    twin.save_pretrained(folder)
    options = {"quant_type": kind, "use_double_quant": nested, "compute_dtype": twin.dtype}
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        llm_int8_skip_modules=skipped,
        **{f"bnb_4bit_{name}": value for name, value in options.items()},
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=twin.dtype, quantization_config=config, device_map={"": twin.device}
    )
    layers = {name: module for name, module in model.named_modules() if isinstance(module, bnb.nn.Linear4bit)}
    assert layers
    for name, module in layers.items():
        weight = twin.get_submodule(name).weight
        weight.data = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state).reshape(
            weight.shape
        )
    return model, twin


def with_the_same_lora(model, twin, **options):
    model = with_lora(model, **options)
    twin = with_lora(twin, **options)
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model))
    return model, twin


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_rollouts_follow_the_expanded_weights(tmp_path, target, kind, nested):
    model, twin = quantised(tmp_path, "llama", target, kind, nested, num_attention_heads=4)
    assert_follows(twin, grpokern.generate(model, random_prompts(1, 300), n=2, max_new_tokens=20))


@pytest.mark.parametrize("rows", [3, 20, 70, 300])
def test_adapters_at_each_size_of_batch(tmp_path, gpu, rows):
    pair = quantised(tmp_path, target=gpu, hidden_size=1088, intermediate_size=1216, initializer_range=0.04)
    model, twin = with_the_same_lora(*pair, r=12, lora_alpha=4)
    out = grpokern.generate(model, random_prompts(9), n=rows, max_new_tokens=4)
    assert_follows(twin, out, dtype=gpu.dtype)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {"head_dim": 32, "partial_rotary_factor": 1.0}),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("qwen3", {"skipped": ["k_proj", "up_proj", "lm_head"]}),
        ("qwen3", {"skipped": ["o_proj"]}),
    ],
    ids=["rows of one matrix", "recurrent", "some dense", "the head too"],
)
def test_other_layouts(tmp_path, backend, family, options):
    model, twin = with_the_same_lora(*quantised(tmp_path, family, backend, **options), lora_alpha=2)
    assert_follows(twin, grpokern.generate(model, random_prompts(3, 40), n=2, max_new_tokens=12), dtype=backend.dtype)
    if backend.dtype == torch.float32:
        assert_matches_stock(model.train(), ragged(), stock_model=twin)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["saved", "checkpointed"])
def test_gradients(tmp_path, target, checkpointing):
    model, twin = with_the_same_lora(*quantised(tmp_path, target=target, attention_bias=False))
    model, rows = checkpointed(model) if checkpointing else model.train(), ragged()
    with (
        torch.autocast(target.device.type, target.dtype, enabled=target.dtype == torch.float16),
        layer_calls() as calls,
    ):
        found = ours(model, *rows)
    with torch.autocast(target.device.type, target.dtype, enabled=target.dtype == torch.float16):
        expected = ours(twin, *rows)
    assert sum(calls.values()) == 2
    # The same products on the same weights, but that a scale's last bit may round a weight the other way.
    tolerance = 1e-5 if target.dtype == torch.float32 else 2e-2
    for actual, dense in zip(
        gradients(model, loss_of(found)).values(), gradients(twin, loss_of(expected)).values(), strict=True
    ):
        assert torch.dist(actual, dense) <= tolerance * dense.norm()
    if target.dtype == torch.float32:
        assert_matches_stock(model, rows)


def test_a_projection_with_quantised_and_fp32_matrices_runs_on_its_modules(tmp_path):
    model, _ = quantised(tmp_path, skipped=["k_proj", "lm_head"])
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.compute_dtype = torch.bfloat16
    with layer_calls() as calls:
        assert ours(with_lora(model).train(), *ragged())[0].isfinite().all()
    assert not sum(calls.values())


@pytest.mark.parametrize(("asked", "used"), [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)])
def test_the_pass_computes_in_the_16_bits_that_were_asked_for(asked, used):
    linear = bnb.nn.Linear4bit(64, 64, compute_dtype=asked).half()
    linear.weight = bnb.nn.Params4bit(torch.randn(64, 64).half(), module=linear).to("cpu")
    assert computes_in(linear) == used


def test_no_expanded_weights_are_kept_for_backward(tmp_path):
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            grpokern.score(model, [[1, 2]], [[3, 4]])
        return sum(sizes)

    model, twin = with_the_same_lora(*quantised(tmp_path))
    assert kept(model) == kept(twin) > 0


@pytest.mark.parametrize("part", ["codes", "scales", "offset"])
def test_an_engine_sees_each_part_change(tmp_path, part):
    (model, _), prompts = quantised(tmp_path), random_prompts(40)
    weight = model.model.layers[0].self_attn.k_proj.weight
    with grpokern.Engine(model) as engine:
        assert [engine.generate(prompts, max_new_tokens=1).stats.cached_tokens > 0 for _ in range(2)] == [False, True]
        {"codes": weight.data, "scales": weight.quant_state.absmax, "offset": weight.quant_state.offset}[part].add_(1)
        assert engine.generate(prompts, max_new_tokens=1).stats.cached_tokens == 0


def test_other_formats_are_refused_by_name(tmp_path):
    tiny_model("qwen3", **SIZES).save_pretrained(tmp_path / "dense")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=BitsAndBytesConfig(load_in_8bit=True)
    )
    with pytest.raises(UnsupportedError, match=r"q_proj is a Linear8bitLt.*only bitsandbytes' NF4 and FP4"):
        grpokern.generate(model, [[1]])
    model, _ = quantised(tmp_path / "odd", intermediate_size=96)
    with pytest.raises(UnsupportedError, match="down_proj has 96 inputs, which is no multiple of 64"):
        grpokern.generate(model, [[1]])
    torch.testing.assert_close(*(method(model.train(), [[1]], [[2, 3]])[0] for method in (ours, stock)))


@pytest.mark.filterwarnings("error:the model runs on transformers")
@pytest.mark.parametrize("stored", [False, True], ids=["quantised on loading", "stored quantised"])
def test_a_run_that_resumes(tmp_path, stored):
    start = save_start(tmp_path / "start", **SIZES, num_attention_heads=8)
    config = replace(small_config(start, tmp_path / "run"), lora_rank=2, load_in_4bit=not stored, kl_coef=0.1)
    if stored:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        AutoModelForCausalLM.from_pretrained(start, quantization_config=settings).save_pretrained(start)
        with pytest.raises(ValueError, match="is quantised, so it needs a lora_rank"):
            grpo.train(replace(config, lora_rank=0), low_token, ROWS)
    with layer_calls() as calls:
        grpo.train(replace(config, steps=1), low_token, ROWS)
        run = grpo.train(replace(config, resume=True), low_token, ROWS)
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert calls["backward"] and len(steps) == 2 and steps[1]["kl"] > 0
    assert all(step["logprob_gap"] < 1e-4 for step in steps)
    assert not (run / "model").exists()
    assert len(grpokern.generate(run / "adapter", [[1]], max_new_tokens=2)) == 1


@pytest.mark.filterwarnings("error:the model runs on transformers")
@pytest.mark.parametrize("stored", [None, torch.bfloat16, torch.float16], ids=str)
def test_a_run_whose_layers_call_bitsandbytes(tmp_path, stored):
    start = save_start(tmp_path / "start", family="qwen3_5_text", **RECURRENT)
    if stored:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=stored)
        AutoModelForCausalLM.from_pretrained(start, dtype=stored, quantization_config=settings).save_pretrained(start)
    config = replace(small_config(start, tmp_path / "run"), lora_rank=2, load_in_4bit=not stored, steps=1)
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: True):
        run = grpo.train(replace(config, gradient_checkpointing=True), low_token, ROWS)
    assert records(run)[0]["logprob_gap"] < 1e-4


def test_score_keeps_bitsandbytes_from_repacking(tmp_path):
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: True):
        model, twin = with_the_same_lora(*quantised(tmp_path, "qwen3_5_text", **RECURRENT), lora_alpha=2)
    assert_matches_stock(model.eval(), ragged(), stock_model=twin)
    assert_follows(twin, grpokern.generate(model, [[1]], max_new_tokens=4))


def test_a_stored_mixture_is_loaded_in_one_dtype_and_says_that_its_experts_stay(tmp_path):
    tiny_model("granitemoe", **SIZES).half().save_pretrained(tmp_path / "dense")
    with pytest.warns(UserWarning, match="does not quantise stacked experts"):
        load_model(tmp_path / "dense", dtype=None, device="cpu", in_4bit=True).save_pretrained(tmp_path / "stored")
    model = load_model(tmp_path / "stored", dtype=torch.bfloat16, device="cpu")
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16, torch.uint8}
    assert computes_in(model.model.layers[0].self_attn.q_proj) == torch.bfloat16


def test_a_run_names_what_the_engine_refuses_in_a_quantised_model(tmp_path):
    start = save_start(tmp_path / "start", **SIZES | {"intermediate_size": 96}, num_attention_heads=8)
    with pytest.raises(UnsupportedError, match="down_proj has 96 inputs, which is no multiple of 64"):
        grpo.train(replace(small_config(start, tmp_path / "run"), lora_rank=2, load_in_4bit=True), low_token, ROWS)


def test_eval_samples_an_adapter_on_the_weights_that_it_was_trained_on(tmp_path):
    start, data = save_start(tmp_path / "start", **SIZES, num_attention_heads=8), data_on_disk(tmp_path)
    run = grpo.train(replace(small_config(start, tmp_path / "run"), **data, lora_rank=2, load_in_4bit=True, steps=1))
    flags = ["--data", data["data"], "--reward", data["reward"], "--max-new-tokens", "8", "--device", "cpu"]
    with mock.patch.object(grpo, "_sample", wraps=grpo._sample) as sample:
        assert main(["eval", "--model", str(run / "adapter"), *flags, "--load-in-4bit"]) == 0
    projection = sample.call_args.args[0].model.model.layers[0].mlp.up_proj
    assert isinstance(projection.base_layer, bnb.nn.Linear4bit) and projection.lora_B["default"].weight.any()


def test_the_flag_needs_adapters():
    with pytest.raises(ValueError, match="load_in_4bit needs a lora_rank"):
        grpo.Config(load_in_4bit=True)


@pytest.mark.parametrize("part", [[], ["--decode-only"]], ids=["whole", "decode"])
def test_the_profiler_counts_four_bits(tmp_path, part, capsys):
    start, sizes = save_start(tmp_path / "start", **SIZES, num_attention_heads=8), []
    for flags in part, [*part, "--load-in-4bit"]:
        work = [
            "--prompts-per-step",
            "2",
            "--group-size",
            "2",
            "--max-new-tokens",
            "12",
            "--prompt-length",
            "8",
            "--lora-rank",
            "2",
        ]
        assert (
            main(["profile", "--model", start, "--device", "cpu", *work, *flags, "--json", f"{tmp_path}/p.json"]) == 0
        )
        ops = json.loads((tmp_path / "p.json").read_text())["decode"]["ops"]
        sizes += [op["minimum_bytes"] for op in ops if op["name"] == "gate_up"]
    assert 0.12 < sizes[1] / sizes[0] < 0.2  # of fp32, with the adapters
    assert main(["profile", "--model", start, "--device", "cpu", *work, *flags, "--random-weights"]) != 0
    assert "can't go with --random-weights" in capsys.readouterr().err


def qlora_trainer(folder, adapters, **settings):
    """TRL rounds the adapters to bf16 under `bf16=True`, and its older releases always do."""
    trainer = make_trainer(folder, model=quantised(folder / "dense")[0], lora=True, max_steps=1, beta=0.1, **settings)
    for weight in (weight for weight in trainer.model.parameters() if weight.requires_grad):
        weight.data = weight.data.to(adapters)
    return trainer


def test_a_patched_trainer_has_stocks_gradients(tmp_path):
    with recorded_rollouts() as rollouts, layer_calls() as calls:
        found = train(grpokern.patch(qlora_trainer(tmp_path, torch.float32), strict=True))
    assert len(rollouts) == 1 and calls["recomputing"]
    assert_same_gradients(found, train(replay(qlora_trainer(tmp_path, torch.float32), rollouts)))


@pytest.mark.parametrize("bf16", [True, False], ids=["default", "no autocast"])
def test_a_patched_trainer_with_bf16_adapters_is_as_accurate_as_stock(tmp_path, bf16):
    patched, plain = (qlora_trainer(tmp_path, torch.bfloat16, bf16=bf16) for _ in range(2))
    wide = qlora_trainer(tmp_path, torch.float32)
    for weight, rounded in zip(wide.model.parameters(), plain.model.parameters(), strict=True):
        if weight.is_floating_point():
            weight.data.copy_(rounded)
    with recorded_rollouts() as rollouts, layer_calls() as calls:
        found = flat(train(grpokern.patch(patched, strict=True)).gradients[0])
    assert len(rollouts) == 1 and calls["recomputing"]
    usual, exact = (flat(train(replay(trainer, rollouts, 0.2)).gradients[0]) for trainer in (plain, wide))
    assert torch.dist(found, exact) < 1.5 * torch.dist(usual, exact) < 0.05 * exact.norm()
