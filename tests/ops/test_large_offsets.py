"""Tensors of more than 2^31 elements on a GPU, where a 32-bit offset would wrap. The CPU runs the same code small."""

import pytest
import test_decode_attention
import test_dualkv
import torch
from conftest import select

import grpokern
import test_head
from grpokern._score.heads.head import linear_head
from grpokern.ops import Layout
from models import assert_follows, random_prompts, tiny_model

GIB = 1 << 30


@pytest.fixture(params=["cpu-fp32", "cuda-bf16", "cuda-portable-bf16"])
def path(request, monkeypatch):
    yield select(request.param, monkeypatch)
    torch.cuda.empty_cache()


def boundary(target, gib):
    """The offset to pass, in elements. `gib` is what the test takes on a GPU."""
    if target.device.type == "cpu":
        return 1 << 21
    torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info()[0]) < gib * GIB:
        pytest.skip(f"GPU test skipped: it needs {gib} GiB of GPU memory, and {free / GIB:.0f} are free")
    return 1 << 31


@pytest.mark.parametrize("head_dim", [64, 128])
def test_cache(path, head_dim, monkeypatch):
    """The first prompt lies across the boundary of its layer, and that layer starts past it."""
    kv_heads = 4
    before = boundary(path, gib=10) // (2 * kv_heads * head_dim) - 64
    fillers = []

    def nearly_full(target, kv_heads, head_dim, tokens):
        cache = grpokern.KVCache(2, kv_heads, head_dim, before + tokens, dtype=target.dtype, device=target.device)
        cache._arena.fill_(torch.nan)
        fillers.append(cache.add())
        cache._pool.extend(fillers[0], before)
        return cache

    monkeypatch.setattr(test_decode_attention, "dirty_cache", nearly_full)
    test_decode_attention.check(path, 8, kv_heads, head_dim, [(300, [0, 5, 16]), (40, [9, 900])], steps=2)
    assert fillers


def test_generate(path):
    """A fixed cache has room for the worst case, so the later layers start past the boundary."""
    limit, model = boundary(path, gib=10), tiny_model("qwen3", path, num_hidden_layers=4)
    per_token = 2 * model.config.num_key_value_heads * model.config.head_dim
    options = {
        "max_new_tokens": limit // (2 * per_token * 8) + 16,
        "eos_token_id": range(20),
        "kv_cache_bytes": 1 << 36,
    }
    out = grpokern.generate(model, random_prompts(9, 300), n=4, min_new_tokens=20, seed=0, **options)
    assert out.stats.kv_cache_bytes // path.dtype.itemsize // 2 > limit
    assert_follows(model, out)


@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, False), (128, False), (128, True)])
def test_dualkv_forward_and_backward(path, head_dim, deterministic):
    """Trees don't see each other, so each can be checked alone. One lies across the boundary."""
    heads, lengths = 8, [201, 100, 73, 135]
    size = sum(lengths)
    across = boundary(path, gib=32) // (heads * head_dim * size)
    trees = across + 2
    layout = Layout(*test_dualkv.groups(*[lengths] * trees))
    pool = torch.randn(trees * size + 3, heads, head_dim, device=path.device, dtype=path.dtype)
    tensors = [pool[shift : shift + trees * size] for shift in (3, 2, 1, 0)]  # q, k, v and d_out in one allocation
    got = test_dualkv.results(*tensors, layout, deterministic=deterministic)

    tolerance = max(2 * torch.finfo(path.dtype).eps, 2e-5)
    for tree in 0, across, across + 1:
        at = slice(tree * size, (tree + 1) * size)
        exact = test_dualkv.reference(*(x[at] for x in tensors), lengths, [-1, 0, 0, 0])
        for name, actual, expected, scale in zip(test_dualkv.NAMES, got, *exact, strict=True):
            assert ((actual[at] - expected).abs() <= tolerance * (scale + 1e-2)).all(), f"{name} of tree {tree}"


@pytest.mark.parametrize("vocab", [151936, 50257])
def test_logprob_kernels(backend, vocab):
    across = boundary(backend, gib=14) // vocab
    logits = torch.randn(across + 3, vocab, device=backend.device).mul_(4)
    targets = torch.randint(vocab, (len(logits),), device=backend.device)
    d_logprob, d_entropy = (torch.randn(len(logits), device=backend.device) for _ in range(2))
    logprob, entropy, d_logits = test_head.run_kernels(logits, targets, d_logprob, d_entropy, 0.7, backend.dtype)

    rows = [0, 1, across, across + 1, across + 2]
    exact = logits[rows].double().requires_grad_()
    expected = test_head.reference(exact, targets[rows], 0.7)
    (gradient,) = torch.autograd.grad(expected, exact, (d_logprob[rows].double(), d_entropy[rows].double()))
    torch.testing.assert_close((logprob[rows].double(), entropy[rows].double()), expected, atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(d_logits[rows].double(), gradient, atol=1e-4, rtol=1e-4 + torch.finfo(backend.dtype).eps)


def test_head_over_many_rows(backend):
    vocab = 151936
    across = boundary(backend, gib=3) // vocab
    hidden, weight, _, targets = test_head.inputs(backend, across + 3, vocab)
    rows = [0, across, across + 1, across + 2]
    logprob, entropy = (x[rows] for x in linear_head(hidden, weight, None, targets, 1.0))
    gradients = torch.autograd.grad((logprob + entropy).sum(), (hidden, weight))

    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    expected = test_head.reference(exact[0][rows] @ exact[1].T, targets[rows], 1.0)
    torch.testing.assert_close((logprob.double(), entropy.double()), expected, atol=1e-4, rtol=1e-5)
    for actual, wanted in zip(gradients, torch.autograd.grad(sum(expected).sum(), exact), strict=True):
        assert test_head.relative_error(actual, wanted) < max(torch.finfo(backend.dtype).eps, 1e-4)
