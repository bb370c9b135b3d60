"""The engine follows PEFT's adapters as they stand, and never writes to the model."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PrefixTuningConfig, get_peft_model

import grpokern
from models import assert_follows, random_prompts, tiny_model

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ALL, "init_lora_weights": False} | options)


def roll(model):
    return grpokern.generate(model, random_prompts(1, 9, 40), n=3, max_new_tokens=20)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 16, "use_rslora": True},
        {"r": 27, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"o_proj": 20}, "lora_bias": True, "target_modules": ALL[:-1]},
    ],
    ids=["all", "rslora", "some", "patterns"],
)
def test_logprobs_match_peft(target, options):
    model = get_peft_model(tiny_model("llama", target), lora(**options))
    assert_follows(model, roll(model))


def test_wide_layers_and_prefill_blocks(gpu):
    base = tiny_model("qwen3", gpu, hidden_size=1024, intermediate_size=6144, initializer_range=0.04)
    model = get_peft_model(base, lora(r=16, lora_alpha=32))
    assert_follows(model, grpokern.generate(model, random_prompts(4500, 30), n=4, max_new_tokens=20))


def test_live_state():
    model = get_peft_model(tiny_model("qwen3"), lora(target_modules=ALL[:-1], modules_to_save=["lm_head", "norm"]))
    model.add_adapter("other", lora(r=3, target_modules=["q_proj", "down_proj"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    assert_follows(model, roll(model))
    with model.disable_adapter():
        assert_follows(model, roll(model))
    model.set_adapter("other")
    assert_follows(model, roll(model))
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("other", 3)
    assert_follows(model, roll(model))


def test_several_adapters_and_merged_ones():
    model = get_peft_model(tiny_model("mistral"), lora())
    model.add_adapter("other", lora(r=3, target_modules=["q_proj", "down_proj"]))
    model.base_model.set_adapter(["default", "other"])
    assert_follows(model, roll(model))
    model.merge_adapter()
    assert_follows(model, roll(model))
    with model.disable_adapter():
        assert_follows(model, roll(model))


def test_an_update_too_small_for_a_bf16_merge_still_counts():
    model = get_peft_model(tiny_model("llama").bfloat16(), lora(target_modules=["lm_head"], lora_alpha=1e-3))
    head = model.base_model.model.lm_head
    head.base_layer.weight.data.fill_(0.125)
    assert ((head.base_layer.weight + head.get_delta_weight("default")).bfloat16() == 0.125).all()
    assert roll(model).logprobs.std() > 1e-5  # the base head alone is uniform


def test_hundreds_of_rollouts_leave_the_weights_bit_identical(backend):
    model = get_peft_model(tiny_model("llama", backend._replace(dtype=torch.bfloat16)), lora())
    before = copy.deepcopy(model.state_dict())
    for _ in range(200):
        grpokern.generate(model, [[1, 2]], max_new_tokens=2)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(use_dora=True), "Dora"),
        (lora(target_modules=["embed_tokens"]), "embed_tokens is a peft.tuners.lora"),
        (IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "k_proj is a peft.tuners.ia3"),
        (PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
    ],
)
def test_other_adapters_are_refused_by_name(config, message):
    with pytest.raises(grpokern.UnsupportedError, match=message):
        roll(get_peft_model(tiny_model("llama"), config))
