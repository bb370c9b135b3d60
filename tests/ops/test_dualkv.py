"""DualKV attention's numbers, on every back end and path."""

import pickle
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from grpokern.ops import Layout, dualkv_attention

NAMES = "out", "dq", "dk", "dv"


def groups(*sizes):
    """Each group is a prompt's length, followed by its responses'."""
    lengths, parents = [], []
    for prompt, *responses in sizes:
        parents += [-1] + [len(lengths)] * len(responses)
        lengths += [prompt, *responses]
    return lengths, parents


def random_forest(seed, segments, longest):
    rng = random.Random(seed)
    lengths, parents, path = [], [], []
    for segment in range(segments):
        while path and rng.random() < 0.4:
            path.pop()
        parents.append(path[-1] if path else -1)
        lengths.append(rng.randint(1, longest) if rng.random() < 0.8 else 0)
        path.append(segment)
    return lengths, parents


def caterpillar(depth, spine, leaf):
    """A leaf comes between each ancestor and the next, so no two ancestors are adjacent."""
    parents = [parent for level in range(depth) for parent in (max(2 * level - 2, -1), 2 * level)]
    return [spine, leaf] * depth, parents


LAYOUTS = {
    "one token": groups([1]),
    "roots": groups([127], [1], [128], [129], [63], [64], [65]),
    "group of 1": groups([100, 50]),
    "group of 64": groups([70, *[i % 9 for i in range(64)]]),
    "tiny responses": groups([33, 0, 1, 0, 1, 1, 0], [5, 0]),
    "one-token prompts": groups([1, 17, 15, 16], [1, 1], [1, 31, 32, 33]),
    "empty prompts": groups([0, 20, 0, 30], [0], [7, 9]),
    "on tile edges": groups([256, 128, 64, 128]),
    "before tile edges": groups([255, 127, 63], [127, 1]),
    "after tile edges": groups([257, 129, 65], [129, 1]),
    "chain": ([2] * 100, list(range(-1, 99))),
    "caterpillar": caterpillar(40, 3, 2),
    "forest": random_forest(0, 24, 50),
}


def visibility(lengths, parents, window=None):
    related = torch.eye(len(lengths), dtype=torch.bool)
    for segment, parent in enumerate(parents):
        if parent >= 0:
            related[segment] |= related[parent]
    segment_of = torch.repeat_interleave(torch.tensor(lengths))
    seen = related[segment_of][:, segment_of].tril()
    depths = seen.sum(1)
    return seen & (depths[:, None] - depths < window) if window else seen


def reference(q, k, v, d_out, lengths, parents, scale=None, window=None):
    """The four results in float64, and for each element the size of the terms that it sums."""
    scale = scale or q.shape[2] ** -0.5
    hidden = ~visibility(lengths, parents, window).to(q.device)
    out, dq, dk, dv = (torch.zeros(2, *x.shape, dtype=torch.float64, device=q.device) for x in (q, q, k, v))
    for head in range(q.shape[1]):
        kv = head // (q.shape[1] // k.shape[1])
        query, key, value, d_o = (x.detach().double() for x in (q[:, head], k[:, kv], v[:, kv], d_out[:, head]))
        p = (query @ key.T * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        o, o_size = p @ value, p @ value.abs()
        d_s = p * (d_o @ value.T - (o * d_o).sum(-1, keepdim=True)) * scale
        d_s_size = d_s.abs() + p * (o_size * d_o).norm(dim=-1, keepdim=True) * scale
        out[:, :, head] = torch.stack([o, o_size])
        dq[:, :, head] = torch.stack([d_s @ key, d_s_size @ key.abs()])
        dk[:, :, kv] += torch.stack([d_s.T @ query, d_s_size.T @ query.abs()])
        dv[:, :, kv] += torch.stack([p.T @ d_o, p.T @ d_o.abs()])
    return zip(out, dq, dk, dv, strict=True)


def inputs(target, lengths, q_heads, kv_heads, head_dim):
    """q, k, v and d_out, each followed in memory by NaN."""
    tokens = sum(lengths)
    tensors = []
    for heads in q_heads, kv_heads, kv_heads, q_heads:
        x = torch.randn(tokens + 128, heads, head_dim, device=target.device, dtype=target.dtype)
        x[tokens:] = torch.nan
        tensors.append(x[:tokens])
    tensors[0] *= 2  # peaked attention, in which one wrong key shows
    return tensors


def results(q, k, v, d_out, layout, **options):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out = dualkv_attention(q, k, v, layout, **options)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)


def check(tensors, lengths, parents, scale=None, fp32_tolerance=2e-5, window=None, **options):
    got = results(*tensors, Layout(lengths, parents, window=window), scale=scale, **options)
    tolerance = max(2 * torch.finfo(tensors[0].dtype).eps, fp32_tolerance)
    exact = reference(*tensors, lengths, parents, scale, window)
    for name, actual, expected, size in zip(NAMES, got, *exact, strict=True):
        assert (actual.dtype, actual.shape) == (tensors[0].dtype, expected.shape)
        wrong = ~((actual - expected).abs() <= tolerance * (size + 1e-2))
        assert not wrong.any(), f"{name} is wrong in {wrong.sum()} places, first at {wrong.nonzero()[0].tolist()}"


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Outputs and scratch start with every bit set, which is NaN in each float type."""
    allocate = torch.Tensor.new_empty

    def new_empty(self, *args, **kwargs):
        tensor = allocate(self, *args, **kwargs)
        tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.mark.parametrize("heads", [(3, 1, 64), (2, 2, 128)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, heads):
    lengths, parents = LAYOUTS[layout]
    check(inputs(target, lengths, *heads), lengths, parents)


@pytest.mark.parametrize(
    ("layout", "window", "heads"),
    [
        ("roots", 64, (1, 1, 128)),
        ("group of 64", 1, (3, 1, 64)),
        ("empty prompts", 9, (2, 2, 64)),
        ("on tile edges", 128, (2, 1, 64)),
        ("after tile edges", 65, (1, 1, 64)),
        ("before tile edges", 200, (3, 1, 128)),
        ("chain", 7, (3, 1, 64)),
        ("caterpillar", 17, (2, 1, 128)),
        ("forest", 33, (4, 2, 256)),
        ("forest", 21, (3, 1, 512)),
    ],
    ids=str,
)
def test_a_window_is_counted_along_the_path(target, layout, window, heads):
    lengths, parents = LAYOUTS[layout]
    check(inputs(target, lengths, *heads), lengths, parents, window=window)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_window_over_many_tiles(gpu, deterministic):
    lengths, parents = groups([700, 400, 3, 500, 300], [150, 20, 600])
    check(inputs(gpu, lengths, 4, 2, 64), lengths, parents, window=130, deterministic=deterministic)


def test_a_window_is_checked_shown_and_pickled():
    with pytest.raises(ValueError, match="window must be between 1 and"):
        Layout([4], [-1], window=0)
    layout = pickle.loads(pickle.dumps(Layout([4], [-1], window=1)))
    assert repr(layout) == "Layout(lengths=[4], parents=[-1], window=1)"
    x = torch.randn(4, 1, 8)
    torch.testing.assert_close(dualkv_attention(x, x, x, layout), x)


@pytest.mark.parametrize(
    "heads",
    [
        (1, 1, 64),
        (14, 2, 64),
        (8, 2, 128),
        (5, 1, 128),
        (12, 1, 64),
        (11, 1, 128),
        (32, 2, 64),
        (2, 2, 96),
        (4, 1, 256),
        (3, 1, 16),
        (2, 1, 144),
        (8, 1, 512),
        (3, 3, 272),
    ],
    ids=str,
)
def test_head_ratios(target, heads):
    lengths, parents = groups([70, 19, 37, 18], [20, 45])
    check(inputs(target, lengths, *heads), lengths, parents)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(14, 2, 64), (16, 4, 128), (8, 2, 256), (4, 2, 512)], ids=str)
@pytest.mark.parametrize(
    "layout",
    [groups([700, *range(90, 250, 20)], [300, 257, 3, 400]), random_forest(1, 60, 130)],
    ids=["groups", "forest"],
)
def test_more_tiles_than_processors(gpu, layout, heads, deterministic):
    check(inputs(gpu, layout[0], *heads), *layout, deterministic=deterministic)


@pytest.mark.parametrize("scale", [0.01, 0.5])
def test_scale(target, scale):
    lengths, parents = LAYOUTS["forest"]
    check(inputs(target, lengths, 2, 1, 64), lengths, parents, scale=scale)


def test_scores_far_from_zero(target):
    """A large offset in the keys, as in Qwen2.5's first layers, overflows an exponential taken with no shift."""
    lengths, parents = groups([130, 70, 5])
    q, k, v, d_out = inputs(target, lengths, 2, 1, 64)
    k[..., 0] = 256
    check([q, k, v, d_out], lengths, parents, fp32_tolerance=5e-4)  # fp32 holds a score of 200 only to 1e-5


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("view", ["fused", "heads first", "broadcast"])
def test_strided_views(target, view, head_dim):
    lengths, parents = groups([130, 40, 70])
    q, k, v, d_out = inputs(target, lengths, 4, 2, head_dim)
    if view == "fused":
        q, k, v = torch.cat([q, k, v], 1).split([4, 2, 2], 1)
    elif view == "heads first":
        q, k, v, d_out = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v, d_out))
    else:
        q, k, d_out = q[:1].expand_as(q), k[:, :1].expand_as(k), d_out[..., :1].expand_as(d_out)
    check([q, k, v, d_out], lengths, parents)


def test_offsets_past_32_bits(gpu):
    lengths, parents = groups([100, 20, 16])
    tensors = inputs(gpu, lengths, 2, 2, 64)
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of GPU memory")
    spread = torch.empty(sum(lengths), 1 << 24, dtype=gpu.dtype, device=gpu.device)
    views = spread[:, : 3 * 128].unflatten(1, (3, 2, 64)).unbind(1)
    check([*map(torch.Tensor.copy_, views, tensors), tensors[3]], lengths, parents)
    del spread, views
    torch.cuda.empty_cache()


@pytest.mark.parametrize("lengths, parents", [([], []), ([0, 0], [-1, 0])])
def test_no_tokens(target, lengths, parents):
    got = results(*inputs(target, lengths, 4, 2, 64), Layout(lengths, parents))
    assert [x.shape for x in got] == [(0, 4, 64), (0, 4, 64), (0, 2, 64), (0, 2, 64)]


def test_zero_gradient_stays_zero(target):
    lengths, parents = LAYOUTS["forest"]
    q, k, v, d_out = inputs(target, lengths, 4, 2, 64)
    _, *gradients = results(q, k, v, d_out * 0, Layout(lengths, parents))
    assert all((gradient == 0).all() for gradient in gradients)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_deterministic(target, head_dim):
    size = 16 if target.device.type == "cuda" else 1
    lengths, parents = groups([150 * size, *[33 * size] * 8], [20 * size, 9, 30 * size])
    tensors = inputs(target, lengths, 8, 2, head_dim)
    first = results(*tensors, Layout(lengths, parents), deterministic=True)
    for _ in range(3):
        assert all(map(torch.equal, first, results(*tensors, Layout(lengths, parents), deterministic=True)))


@pytest.mark.parametrize("heads", [(14, 2, 64), (8, 2, 128)], ids=str)
def test_error_is_at_most_twice_that_of_flash_attention(gpu, heads):
    prompt, response, count = 600, 200, 8
    lengths, parents = groups([prompt, *[response] * count])
    *leaves, d_out = tensors = inputs(gpu, lengths, *heads)

    own = torch.arange(prompt, sum(lengths)).view(count, response)
    replicas = torch.cat([torch.arange(prompt).expand(count, prompt), own], 1).to(gpu.device)
    leaves = [x.double().requires_grad_() for x in leaves]  # so that summing the replicas adds no error
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        q, k, v = (x[replicas].to(gpu.dtype).transpose(1, 2) for x in leaves)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    out = torch.cat([out[0, :prompt], out[:, prompt:].flatten(0, 1)])
    flash = [x.to(gpu.dtype) for x in (out, *torch.autograd.grad(out, leaves, d_out))]

    ours = results(*tensors, Layout(lengths, parents))
    expected, _ = reference(*tensors, lengths, parents)
    for name, actual, peer, wanted in zip(NAMES, ours, flash, expected, strict=True):
        error, peer_error = (actual - wanted).abs(), (peer - wanted).abs()
        assert error.max() <= 2 * peer_error.max(), name
        assert error.mean() <= 2 * peer_error.mean(), name
