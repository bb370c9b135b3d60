"""Models deep enough for a GPU's products to take over the norms, which the first layers never do."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import grpokern
from grpokern._rollout import core
from models import FAMILIES, assert_follows, random_prompts, tiny_model

DEEP = {"num_hidden_layers": 5, "initializer_range": 0.08, "vocab_size": 300}


def rollout(model, n=5, tokens=24, **options):
    return grpokern.generate(model, random_prompts(9, 40, 1), n=n, max_new_tokens=tokens, eos_token_id=[], **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_hf(gpu, family):
    model = tiny_model(family, gpu, **DEEP)
    assert_follows(model, rollout(model, temperature=0.8), 0.8)


@pytest.mark.parametrize("n", [22, 70, 100])
def test_several_row_tiles(gpu, n):
    model = tiny_model("qwen2", gpu, **DEEP)
    assert_follows(model, rollout(model, n, tokens=4))


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_prefill_large_enough_for_the_training_pass_products(gpu, family):
    sizes = {"hidden_size": 1024, "intermediate_size": 1536, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = tiny_model(family, gpu, **sizes, head_dim=128, initializer_range=0.04)
    assert_follows(model, grpokern.generate(model, random_prompts(2100, 1901), n=2, max_new_tokens=24))


@pytest.mark.parametrize("rank", [4, 40])
def test_adapters_are_divided_too(gpu, rank):
    names = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    model = get_peft_model(tiny_model("llama", gpu, **DEEP), LoraConfig(r=rank, lora_alpha=rank, target_modules=names))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.2 / rank**0.5)
    assert_follows(model.eval(), rollout(model))


def test_a_residual_with_huge_channels(gpu):
    model = tiny_model("qwen2", gpu, **DEEP)
    with torch.no_grad():
        model.model.layers[2].mlp.down_proj.weight[7] *= 1000
        model.model.layers[3].input_layernorm.weight[7] = 100  # their product is past float16's range
    assert_follows(model, rollout(model))


def test_a_later_layer_is_five_launches(gpu):
    if gpu.dtype != torch.bfloat16:
        pytest.skip("GPU test skipped: only bfloat16 shares norms")

    def launches(layers):
        kernels = []
        token = core.observer.set(lambda _op, kernel, *_: kernels.append(kernel))
        rollout(tiny_model("qwen2", gpu, **DEEP | {"num_hidden_layers": layers}), tokens=2)
        core.observer.reset(token)
        return sum(kernel is not None for kernel in kernels)

    assert launches(6) - launches(5) == 5
