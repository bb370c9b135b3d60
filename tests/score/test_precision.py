"""fp32 weights computed in 16 bits: a rollout rounds what autocast rounds, and nothing else."""

import copy

import pytest
import torch

import grpokern
from grpokern._models.update import compile_layers
from models import assert_follows, random_prompts, tiny_model


@pytest.fixture
def half(target):
    if target.dtype == torch.float32:
        pytest.skip("nothing is rounded in fp32")
    return target


def deep_model(target):
    """On Hopper, the products of its last layers take over the norms."""
    return tiny_model("qwen3", target, num_hidden_layers=4, initializer_range=0.08)


def rollout(model, dtype):
    return grpokern.generate(model, [[3, 1, 4, 1, 5], [9]], n=4, max_new_tokens=16, seed=0, dtype=dtype)


def test_an_fp32_copy_gives_the_same_bits(half):
    model = deep_model(half)
    expected, out = rollout(model, half.dtype), rollout(model.float(), half.dtype)
    assert out.completion_ids == expected.completion_ids
    assert torch.equal(out.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("model.embed_tokens", True),
        ("model.layers.0.input_layernorm", True),
        ("model.layers.1.self_attn.q_norm", True),
        ("model.layers.1.self_attn.k_norm", True),
        ("model.layers.3.post_attention_layernorm", True),
        ("model.norm", True),
        ("model.layers.3.mlp.up_proj", False),
        ("lm_head", False),
    ],
)
def test_only_matrices_lose_a_step_below_their_rounding(half, name, counts):
    model = deep_model(half).float()
    before = rollout(model, half.dtype)
    weight = model.get_submodule(name).weight.data
    weight *= 1 + torch.finfo(half.dtype).eps / 5 * torch.rand_like(weight)
    assert torch.equal(weight.to(half.dtype), deep_model(half).get_submodule(name).weight)
    assert torch.equal(rollout(model, half.dtype).logprobs, before.logprobs) != counts


@pytest.mark.parametrize("tied", [False, True])
def test_fp32_weights_follow_hf(half, tied):
    model = tiny_model("qwen2", half._replace(dtype=torch.float32), num_hidden_layers=4, tie_word_embeddings=tied)
    embedding = model.model.embed_tokens.weight
    embedding.data = embedding.data.T.contiguous().T  # so that it is staged, when tied in both dtypes
    assert_follows(model, rollout(model, half.dtype), dtype=half.dtype)


@pytest.mark.parametrize("backend", ["cuda-bf16"], indirect=True)
@pytest.mark.parametrize("family", ["qwen2", "granitemoehybrid"])
def test_compiled_layers_keep_the_gap_and_one_graph(backend, family):
    model = tiny_model(family, backend._replace(dtype=torch.float32), hidden_size=896, initializer_range=0.03)
    compiled = copy.deepcopy(model)
    torch.compiler.reset()
    compile_layers(compiled)

    def gap_and_gradient(policy, out):
        with torch.autocast("cuda", torch.bfloat16):
            logprobs = grpokern.score(policy, out.prompt_ids, out.completion_ids).logprobs
        gradients = torch.autograd.grad(logprobs.sum(), list(policy.parameters()))
        return (logprobs - out.logprobs).abs().mean(), torch.cat([gradient.flatten() for gradient in gradients])

    for stance, n in ("default", 64), ("fail_on_recompile", 4):  # either side of the compiler's size thresholds
        out = grpokern.generate(model, random_prompts(20, 31), n=n, max_new_tokens=64, seed=0)
        gap, gradient = gap_and_gradient(model, out)
        with torch.compiler.set_stance(stance):
            compiled_gap, compiled_gradient = gap_and_gradient(compiled, out)
        if n == 64:  # a few rows are too noisy. With the compiler's own roundings, the gap triples
            assert compiled_gap <= 1.75 * gap
        assert (compiled_gradient - gradient).norm() <= 0.02 * gradient.norm()
