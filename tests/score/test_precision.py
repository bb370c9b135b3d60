"""fp32 weights computed in 16 bits: a rollout rounds what autocast rounds, and nothing else."""

import pytest
import torch

import grpokern
from models import assert_follows, tiny_model


@pytest.fixture
def half(target):
    if target.dtype == torch.float32:
        pytest.skip("nothing is rounded in fp32")
    return target


def deep_model(target):
    """On a GPU, the products of its last layers take over the norms."""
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
