"""The convolution and the gated delta rule on a forest, against each token's own path in float64."""

import random
import sys
import tomllib
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from grpokern._libraries import fla
from grpokern._score.delta import Levels, convolve, delta_rule, plain, rule, why_plain
from grpokern._score.delta.levels import CHUNK

# Lengths and parents. It has an empty root, an empty parent and an empty leaf, and its longest child is not the first.
FOREST = [5, 1, 0, 2, CHUNK + 3, 1, 0, 7, 3, 0], [-1, 0, 1, 2, 2, 0, -1, 6, 6, 8]


def random_forest(seed):
    pick = random.Random(seed)
    lengths = [0, 0, 1, 1, 1, 2, 3, 9, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 1]
    pick.shuffle(lengths)
    parents, path = [], []
    for segment in range(len(lengths)):
        del path[max(0, len(path) - pick.choice([0, 0, 0, 1, 1, 2, 9])) :]
        parents.append(path[-1] if path else -1)
        path.append(segment)
    return lengths, parents


FORESTS = {
    **{f"random{seed}": random_forest(seed) for seed in range(5)},
    "one_token": ([1], [-1]),
    "whole_chunks": ([CHUNK, CHUNK, 2 * CHUNK], [-1, 0, 0]),
    "deep": ([1] * 24, [-1, *(segment - segment % 2 for segment in range(23))]),
}


def paths(lengths, parents):
    """For each token, the tokens from its root down to itself."""
    found, ends = [], {-1: []}
    for segment, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        path = ends[parent]
        for _ in range(length):
            path = [*path, len(found)]
            found.append(path)
        ends[segment] = path
    return found


def convolve_by_token(x, weight, bias, forest):
    width = weight.shape[1]
    windows = torch.tensor([([-1] * width + path)[-width:] for path in paths(*forest)])
    return F.silu((F.pad(x, (0, 0, 0, 1))[windows] * weight.T).sum(1) + (0 if bias is None else bias))


def rule_by_token(q, k, v, g, beta, forest):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q / q.shape[-1] ** 0.5, k))
    empty, states = v.new_zeros(v.shape[1], k.shape[-1], v.shape[-1]), []
    tokens = zip(paths(*forest), k, v[:, :, None], g.exp()[..., None, None], beta[..., None, None], strict=True)
    for path, key, value, decay, rate in tokens:
        state = decay * (states[path[-2]] if len(path) > 1 else empty)
        states.append(state + key.mT * (rate * (value - key @ state)))
    return (q @ torch.stack(states)).squeeze(2)


def convolve_inputs(forest, dtype=torch.float32, width=4):
    return [torch.randn(shape).to(dtype) for shape in ((sum(forest[0]), 6), (6, width), (6,))]


def rule_inputs(forest, dtype=torch.float32, heads=(2, 4), sizes=(8, 6)):
    tokens = sum(forest[0])
    q, k = torch.randn(2, tokens, heads[0], sizes[0]).to(dtype)
    v, beta = torch.randn(tokens, heads[1], sizes[1]).to(dtype), torch.rand(tokens, heads[1]).to(dtype)
    # The first head remembers across chunks and segments.
    return [q, k, v, -torch.rand(tokens, heads[1]) * torch.logspace(-2, 0, heads[1]), beta]


BOTH = pytest.mark.parametrize("function, make", [(convolve, convolve_inputs), (delta_rule, rule_inputs)])


def results(function, inputs, *rest):
    """The output, and then each input's gradient."""
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*inputs, *rest)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out))
    return [out.detach(), *(torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x is not None)]


def compare(function, reference, inputs, forest, tolerance, device="cpu"):
    got = results(function, [None if x is None else x.to(device) for x in inputs], Levels(*forest, device))
    wanted = results(reference, [None if x is None else x.double() for x in inputs], forest)
    for index, (ours, exact) in enumerate(zip(got, wanted, strict=True)):
        assert ours.shape == exact.shape
        assert (ours.cpu() - exact).abs().max() <= tolerance * exact.abs().max() + 1e-9, f"result {index}"
    return got[0]


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize("width", [1, 2, 4])
def test_the_convolution_follows_each_path(name, width):
    x, weight, bias = convolve_inputs(FORESTS[name], width=width)
    compare(convolve, convolve_by_token, [x, weight, None if width == 2 else bias], FORESTS[name], 1e-5)


@pytest.mark.parametrize("name", FORESTS)
def test_the_rule_follows_each_path(name):
    compare(delta_rule, rule_by_token, rule_inputs(FORESTS[name]), FORESTS[name], 1e-5)


@pytest.mark.parametrize("case", ["strong", "strong_then_weak", "infinite", "one_key", "zero_keys"])
def test_the_rule_is_accurate_at_the_extremes(case):
    q, k, v, g, beta = rule_inputs(FOREST, heads=(2, 2))
    if case == "strong":
        g = -50 * torch.rand_like(g)
    elif case == "strong_then_weak":
        g[:30] = -50
    elif case == "infinite":
        g[::7] = -torch.inf
    elif case == "one_key":  # each token undoes the last, so the gradient of g is a small difference of large terms
        k, g, beta = k[:1] + 0.01 * k, torch.zeros_like(g), torch.ones_like(beta)
    else:
        q[::3] = k[::4] = 0
    compare(delta_rule, rule_by_token, [q, k, v, g, beta], FOREST, 5e-5 if case == "one_key" else 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rule_rounds_only_its_results(dtype):
    out = compare(delta_rule, rule_by_token, rule_inputs(FOREST, dtype), FOREST, torch.finfo(dtype).eps)
    assert out.dtype == dtype


def test_autocast_leaves_the_rule_in_fp32():
    inputs, levels = rule_inputs(FOREST), Levels(*FOREST, "cpu")
    autocast = torch.autocast("cpu", torch.bfloat16)(delta_rule)
    assert all(map(torch.equal, results(autocast, inputs, levels), results(delta_rule, inputs, levels)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_convolution_rounds_as_torch_does_on_a_row(dtype, weight_dtype, autocast):
    forest = [9, 2, 5], [-1, 0, 1]
    x, weight, bias = convolve_inputs(forest, weight_dtype)
    x = torch.randn(x.shape).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = convolve(x, weight, bias, Levels(*forest, "cpu"))
        row = F.conv1d(F.pad(x.T, (3, 0)).to(weight_dtype), weight[:, None], bias, groups=len(weight))
    torch.testing.assert_close(got, F.silu(row).T.to(dtype))


def test_the_gradients_of_many_children_add_up_in_fp32():
    x = torch.full((601, 1), 20, dtype=torch.bfloat16, requires_grad=True)  # where SiLU's slope is 1
    out = convolve(x, torch.ones(1, 2, dtype=x.dtype), None, Levels([1] * 601, [-1] + [0] * 600, "cpu"))
    out[1:].sum().backward()
    assert x.grad[0].item() == 600  # a sum in bf16 stops at 256


@BOTH
@pytest.mark.parametrize("segment", [0, 3, 4, 5, 7])
def test_a_nan_stays_on_its_own_paths(function, make, segment):
    inputs, levels = make(FOREST), Levels(*FOREST, "cpu")
    clean = results(function, inputs, levels)
    start, end = [0, *accumulate(FOREST[0])][segment : segment + 2]
    by_token = 1 if function is convolve else len(inputs)
    for x in inputs[:by_token]:
        x[start:end] = torch.nan
    out, *grads = results(function, inputs, levels)
    below = torch.tensor([start in path for path in paths(*FOREST)])
    assert out[start:end].isnan().all() and torch.equal(out[~below], clean[0][~below])
    below[paths(*FOREST)[start]] = True  # gradients also flow up
    for grad, wanted in zip(grads[:by_token], clean[1:], strict=False):
        assert torch.equal(grad[~below], wanted[~below])


@BOTH
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(function, make, reentrant):
    inputs = make(FOREST)
    got = results(lambda *given: checkpoint(function, *given, use_reentrant=reentrant), inputs, Levels(*FOREST, "cpu"))
    assert all(map(torch.equal, got, results(function, inputs, Levels(*FOREST, "cpu"))))


@BOTH
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_are_made_once_and_serve_any_grad_mode(function, make, mode, monkeypatch):
    inputs, levels = make(FOREST), Levels(*FOREST, "cpu")
    with mode():
        first = function(*inputs, levels)
    monkeypatch.setattr(torch, "from_numpy", lambda _: pytest.fail("an index was made again"))
    assert torch.equal(results(function, inputs, levels)[0], first)


@BOTH
def test_gradients_are_deterministic_on_request(function, make, backend):
    forest = [3] + [2] * 40, [-1] + [0] * 40
    inputs, levels = [x.to(backend.device) for x in make(forest, backend.dtype)], Levels(*forest, backend.device)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, results(function, inputs, levels), results(function, inputs, levels)))
    finally:
        torch.use_deterministic_algorithms(before)


def test_a_long_segment_does_not_pad_its_siblings():
    lengths = [20 * CHUNK] + [1] * 50
    width, counts, _ = Levels(lengths, [-1] * 51, "cpu").each[0].chunks
    assert width * sum(counts) == 70 * CHUNK


@BOTH
def test_forests_without_tokens_and_wrong_ones(function, make):
    assert len(function(*make(([0], [-1])), Levels([0, 0], [-1, 0], "cpu"))) == 0
    with pytest.raises(ValueError, match="has 3 tokens, and the segments have 2"):
        function(*make(([3], [-1])), Levels([2], [-1], "cpu"))
    with pytest.raises(ValueError, match="segment 1 can't have length 2 and parent 1"):
        function(*make(([3], [-1])), Levels([1, 2], [-1, 1], "cpu"))


def install_fla(monkeypatch, version=fla.OLDEST, kernel=None):
    monkeypatch.setitem(sys.modules, "fla", version and SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))


@pytest.mark.parametrize(
    "version, triton, major, reason",
    [
        (None, "3.7.1", 9, "not installed"),
        ("0.4.2", "3.7.1", 9, "0.4.2 is older"),
        (fla.OLDEST, None, 9, "failed to load: ModuleNotFoundError"),
        (fla.OLDEST, "3.6.0", 9, "wrong gradients on Hopper"),
        (fla.OLDEST, "3.7.0+git12", 9, "wrong gradients on Hopper"),
        (fla.OLDEST, "3.6.0", 8, None),
        ("0.10.0", "3.7.1", 9, None),
    ],
)
def test_why_plain(version, triton, major, reason, monkeypatch):
    install_fla(monkeypatch, version)
    monkeypatch.setitem(sys.modules, "triton", triton and SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(fla, "why_unusable", fla.why_unusable.__wrapped__)
    assert why_plain("cuda") is None if reason is None else reason in why_plain("cuda")
    assert "needs a CUDA device" in why_plain("cpu")


def test_the_extra_asks_for_the_oldest_fla_that_we_use():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["fla"] == [f"fla-core>={fla.OLDEST}"]


def test_fla_gets_each_token_once_in_one_call_a_level(monkeypatch):
    calls = []

    def kernel(q, k, v, g, beta, *, initial_state, cu_seqlens, chunk_indices, **_):
        calls.append((cu_seqlens.tolist(), chunk_indices.tolist()))
        # A state is the count of the tokens so far, and a token's output is the count before its segment.
        before = torch.zeros(len(cu_seqlens) - 1) if initial_state is None else initial_state
        return before.repeat_interleave(cu_seqlens.diff())[:, None, None].expand_as(v), before + cu_seqlens.diff()

    install_fla(monkeypatch, kernel=kernel)
    monkeypatch.setattr(rule, "why_plain", lambda _: None)
    out = delta_rule(*rule_inputs(FOREST), Levels(*FOREST, "cpu"))
    assert out[:, 0, 0].tolist() == [0] * 5 + [5] + [6] * (CHUNK + 5) + [5] + [0] * 10
    assert calls == [
        ([0, 7, 12, 15], [[0, 0], [1, 0], [2, 0]]),
        ([0, 1, 2], [[0, 0], [1, 0]]),
        ([0, CHUNK + 3, CHUNK + 5], [[0, 0], [0, 1], [1, 0]]),
    ]


def test_the_plain_versions_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(rule, "why_plain", lambda _: "a test")
    eps = torch.finfo(gpu.dtype).eps
    compare(convolve, convolve_by_token, convolve_inputs(FOREST, gpu.dtype), FOREST, 4 * eps, gpu.device)
    compare(delta_rule, rule_by_token, rule_inputs(FOREST, gpu.dtype), FOREST, eps, gpu.device)


def test_fla_follows_each_path_and_never_waits_for_the_gpu(gpu, monkeypatch):
    pytest.importorskip("fla", reason="GPU test skipped: flash-linear-attention is not installed")
    if "Hopper" in (reason := why_plain(gpu.device) or ""):
        pytest.skip(f"GPU test skipped: {reason}")
    assert not reason
    monkeypatch.setattr(plain, "run_level", lambda *_: pytest.fail("the plain version ran"))
    forest = FORESTS["random0"]
    inputs = rule_inputs(forest, gpu.dtype, sizes=(128, 128))
    compare(delta_rule, rule_by_token, inputs, forest, 4 * torch.finfo(gpu.dtype).eps, gpu.device)

    inputs = [x.to(gpu.device).requires_grad_() for x in inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        delta_rule(*inputs, Levels(*forest, gpu.device)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
