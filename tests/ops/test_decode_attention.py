"""ops.decode_attention against plain float64 attention."""

import random

import numpy as np
import pytest
import torch

from grpokern import KVCache, UnsupportedError
from grpokern.ops import decode_attention

# Relative to the result's scale: q, the new k, the weights and the output are each rounded once.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2.5e-2, torch.float16: 3e-3}
LAYERS, LAYER = 2, 1


def dirty_cache(target, kv_heads, head_dim, tokens):
    """Its memory is NaN and its free list is shuffled."""
    cache = KVCache(LAYERS, kv_heads, head_dim, tokens, dtype=target.dtype, device=target.device)
    cache._arena.fill_(torch.nan)
    holders = [cache.add() for _ in range(cache.free_tokens // 16)]
    for holder in holders:
        cache._pool.extend(holder, 16)
    for index in torch.randperm(len(holders)).tolist():
        cache.release(holders[index])
    return cache


def rotated(x, positions, gain, inv_freq, rope_scale):
    x = x.double()
    if gain is not None:
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain.double()
    if inv_freq is None:
        return x
    angles = (positions[:, None, None].float() * inv_freq).double()
    a, b, rest = x.tensor_split([len(inv_freq), 2 * len(inv_freq)], -1)
    cos, sin = rope_scale * angles.cos(), rope_scale * angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def room_for(tree, steps):
    length, below = (tree + steps, []) if isinstance(tree, int) else tree
    return length + 16 + sum(room_for(branch, steps) for branch in below)


def check(target, q_heads, kv_heads, head_dim, groups, *, norm=False, rope=True, rope_scale=1.0, steps=1, window=None):
    """`groups` lists trees: a row's length, or (a shared length, the trees below it)."""

    def rand(*shape):
        return torch.randn(shape).to(target.device, target.dtype)

    def history(length):
        return rand(LAYERS, length, kv_heads, head_dim), rand(LAYERS, length, kv_heads, head_dim)

    cache = dirty_cache(target, kv_heads, head_dim, sum(room_for(tree, steps) for tree in groups))
    sequences, keys, values = [], [], []

    def grow(tree, parent, above):
        length, below = (tree, []) if isinstance(tree, int) else tree
        sequence, own = cache.add() if parent is None else cache.fork(parent), history(length)
        cache.extend(sequence, *own)
        for branch in below:
            grow(branch, sequence, [*above, own])
        if not below:
            sequences.append(sequence)
            keys.append(torch.cat([k[LAYER] for k, _ in [*above, own]]).double())
            values.append(torch.cat([v[LAYER] for _, v in [*above, own]]).double())

    for tree in groups:
        grow(tree, None, [])
    inv_freq = 1e4 ** -torch.linspace(0, 1, int(rope * head_dim) // 2, device=target.device) if rope else None
    q_norm, k_norm = (1 + rand(head_dim) / 4, 1 + rand(head_dim) / 4) if norm else (None, None)
    if norm == "fp32 for k":
        k_norm = k_norm.float() * 1.001
    tolerance = TOLERANCE[target.dtype]

    for _ in range(steps):
        packed = rand(len(sequences), q_heads + 2 * kv_heads, head_dim)
        packed[:, :q_heads] *= 2  # peaked attention, so that one wrong key shows
        q, k, v = packed.split([q_heads, kv_heads, kv_heads], 1)
        before = packed.clone()
        step = cache.step(sequences, q_heads=q_heads)
        options = {"inv_freq": inv_freq, "rope_scale": rope_scale, "q_norm": q_norm, "k_norm": k_norm, "window": window}
        out = decode_attention(q, k, v, step, LAYER, out=q.new_full(q.shape, torch.nan), **options)
        assert torch.equal(decode_attention(q, k, v, step, LAYER, **options), out)
        assert torch.equal(packed, before)

        positions = torch.tensor([len(past) for past in keys], device=target.device)
        new_q = rotated(q, positions, q_norm, inv_freq, rope_scale).unflatten(1, (kv_heads, -1))
        new_k = rotated(k, positions, k_norm, inv_freq, rope_scale)
        expected, seen = [], slice(-(window or 0), None)
        for row in range(len(sequences)):
            keys[row] = torch.cat([keys[row], new_k[row, None]])
            values[row] = torch.cat([values[row], v[row, None].double()])
            weights = (torch.einsum("hgd,thd->hgt", new_q[row], keys[row][seen]) * head_dim**-0.5).softmax(-1)
            expected.append(torch.einsum("hgt,thd->hgd", weights, values[row][seen]).flatten(0, 1))
        torch.testing.assert_close(out.double(), torch.stack(expected), atol=tolerance, rtol=tolerance)

    for row in {0, len(sequences) // 2, len(sequences) - 1}:
        stored_k, stored_v = cache.read(sequences[row])
        torch.testing.assert_close(stored_k[LAYER].double(), keys[row], atol=tolerance / 4, rtol=tolerance / 4)
        assert torch.equal(stored_v[LAYER].double(), values[row])
        assert stored_k[0, -steps:].isnan().all(), "another layer was written to"


@pytest.mark.parametrize(("window", "head_dim"), [(1, 64), (16, 128), (37, 256), (600, 96), (70, 512)])
def test_a_window_is_counted_along_the_path(target, window, head_dim):
    groups = [(1100, [0, 15, 36, 590, 1300]), (21, [(300, [(5, [0, 3]), 20]), 17]), 0, 16]
    check(target, 6, 2, head_dim, groups, steps=2, window=window)


@pytest.mark.parametrize(
    ("head_dim", "share"), [(96, 1), (256, 1), (256, 0.25), (128, 0.75), (16, 1), (160, 0.5), (512, 1), (320, 0.5)]
)
def test_other_head_sizes_and_partial_rope(target, head_dim, share):
    groups = [(300, [0, 15, 16, 40, 3, 5, 7, 9, 11, 2]), (17, [0, 800]), 1]
    check(target, 8, 2, head_dim, groups, norm=True, rope=share, rope_scale=1.2, steps=2)


def test_pages_behind_a_window_are_not_read(target):
    cache = dirty_cache(target, 1, 64, 800)
    history = torch.ones(2, LAYERS, 400, 1, 64, dtype=target.dtype, device=target.device)
    history[:, :, :368] = torch.nan
    prompt = cache.add()
    cache.extend(prompt, *history)
    x = history[0, 0, -2:]
    out = decode_attention(x, x, x, cache.step([cache.fork(prompt), cache.fork(prompt)], q_heads=1), LAYER, window=33)
    torch.testing.assert_close(out, x)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_lengths_on_and_beside_tile_edges(target, head_dim):
    own = [0, 1, 14, 15, 16, 17, 62, 63, 64, 65, 127, 128, 383, 384]
    groups = [(prompt, own[i::3]) for i, prompt in enumerate([0, 1, 15, 16, 17, 63, 64, 65])]
    check(target, 4, 2, head_dim, groups, steps=2)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_shared_and_split_contexts(target, head_dim):
    groups = [(256, [0, 5]), (257, [0, 15, 16]), (767, [3]), (769, [0, 831]), (2100, [1, 2, 3]), (0, [1535, 1536])]
    check(target, 4, 1, head_dim, groups, steps=2)


def test_forks_at_any_depth(target):
    turns = (40, [(300, [(7, [1]), 0]), (16, [(250, [3, 20])])])
    groups = [
        (600, [(300, [0, 5, (0, [(0, [2])])]), 17, turns, (1, [(1, [(1, [0])])])]),
        (5, [(260, [1]), (3, [4, 4])]),
    ]
    check(target, 4, 2, 64, groups, steps=2)


@pytest.mark.parametrize("seed", range(4))
def test_random_trees(backend, seed):
    draw = random.Random(seed)

    def tree(depth):
        length = draw.choice([0, 1, 16, 31, 130, 256, 270, 530])
        return (length, [tree(depth - 1) for _ in range(draw.randint(1, 3))]) if depth > draw.random() * 2 else length

    check(backend, 6, 2, 64, [tree(4) for _ in range(2)])


@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "rows"),
    [(1, 1, 65), (2, 1, 9), (3, 1, 22), (14, 2, 8), (14, 2, 10), (16, 1, 3), (17, 1, 4), (64, 1, 2)],
)
def test_any_group_size(target, q_heads, kv_heads, rows):
    check(target, q_heads, kv_heads, 64, [(300, list(range(rows))), (20, [7])])


@pytest.mark.parametrize(
    "options",
    [
        {"norm": True},
        {"rope": False},
        {"norm": True, "rope": False},
        {"norm": "fp32 for k", "rope": False},
        {"rope_scale": 1.1},
    ],
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_norm_and_rope_options(target, head_dim, options):
    check(target, 6, 2, head_dim, [(40, [0, 9]), (300, [4] * 7)], **options)


def test_a_full_chip_with_long_items(gpu):
    # Enough keys that one item is longer than the 32 tiles whose page numbers a warp holds.
    check(gpu, 16, 16, 64, [(100, [5000] * 26)])


@pytest.mark.parametrize("head_dim", [64, 128])
def test_prompts_too_long_to_read_again(gpu, head_dim):
    # These get tiles of up to 64 queries, where shorter ones get 16.
    check(gpu, 14, 2, head_dim, [(15_000, list(range(rows))) for rows in (17, 9, 4, 1)])


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("groups", [4, 6, 8, 12])
def test_each_number_of_blocks_to_a_multiprocessor(gpu, groups, head_dim):
    # Rows come to their prompt at different points of their own keys.
    check(gpu, 56, 8, head_dim, [(200, list(range(140, 148)))] * groups)


def test_many_short_rows(target):
    check(target, 2, 2, 128, [(20, [0, 200, 31, 5] * 10)] * 4)


def test_far_positions(target):
    check(target, 1, 1, 64, [(40_000, [0, 3])])


@pytest.mark.parametrize("head_dim", [8, 24])
def test_tiny_heads(target, head_dim):
    if target.device.type == "cuda":
        with pytest.raises(UnsupportedError, match=f"head size {head_dim}"):
            check(target, 4, 2, head_dim, [(5, [1])])
    else:
        check(target, 4, 2, head_dim, [(5, [0, 17]), (300, [1, 2])], norm=True)


def test_runs_in_a_graph_on_the_callers_stream(gpu):
    cache = KVCache(1, 1, 64, 64, dtype=gpu.dtype, device=gpu.device)
    step = cache.step([cache.add()], q_heads=1)
    q, k, v = torch.randn(3, 1, 1, 64, dtype=gpu.dtype, device=gpu.device)
    decode_attention(q, k, v, step, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_attention(q, k, v, step, 0)
    v.normal_()
    graph.replay()
    assert torch.equal(out, v)  # one key takes all the weight


def test_offsets_past_32_bits(gpu):
    heads, size, skipped = 8, 128, 1 << 20
    cache = KVCache(1, heads, size, skipped + 64, dtype=gpu.dtype, device=gpu.device)
    filler = cache.add()
    cache._pool.extend(filler, skipped)
    q, k, v = torch.randn(3, 1, heads, size, dtype=gpu.dtype, device=gpu.device)
    sequence = cache.add(k[None], -v[None])
    out = decode_attention(q, k, v, cache.step([sequence], q_heads=heads), 0)
    assert out.abs().max() < 1e-2  # equal keys, opposite values
    assert torch.equal(cache.read(sequence)[1][0, 1], v[0])


def test_numpy_arrays():
    cache = KVCache(1, 1, 8, 16, dtype=torch.float32)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 8), np.float32)
    v.flags.writeable = False
    out = np.full_like(q, np.nan)
    decode_attention(q, k, v, cache.step([cache.add()], q_heads=1), 0, out=out)
    np.testing.assert_allclose(out, v, rtol=1e-6)


def test_bad_tensors_are_named(backend):
    cache = KVCache(2, 2, 64, 64, dtype=backend.dtype, device=backend.device)
    sequences = [cache.add(), cache.add()]
    step = cache.step(sequences, q_heads=4)

    def ones(*shape):
        return torch.ones(shape, dtype=backend.dtype, device=backend.device)

    good = {"q": ones(2, 4, 64), "k": ones(2, 2, 64), "v": ones(2, 2, 64), "step": step, "layer": 0}
    cases = [
        ({"q": good["q"].double()}, TypeError, "q has dtype float64"),
        ({"v": good["v"].int()}, TypeError, "v has dtype int32"),
        ({"k": [1.0]}, TypeError, "k can't be read as a DLPack tensor"),
        ({"k": ones(2, 3, 64)}, ValueError, r"k has shape \[2, 3, 64\], expected \[2, 2, 64\]"),
        ({"q": ones(2, 256)}, ValueError, r"q has shape \[2, 256\]"),
        ({"v": ones(2, 2, 128)[..., ::2]}, ValueError, "v has strides .* last axis must be contiguous"),
        ({"q": ones(4, 2, 64).transpose(0, 1)}, ValueError, "q has a head stride"),
        ({"out": ones(2, 4, 128)[..., :64]}, ValueError, "out has strides"),
        ({"q_norm": ones(32)}, ValueError, "q_norm has shape"),
        ({"inv_freq": ones(32).half()}, TypeError, "inv_freq has dtype float16, expected float32"),
        ({"layer": 2}, ValueError, "layer is 2"),
        ({"layer": -1}, ValueError, "layer is -1"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"step": cache}, TypeError, "step must come from KVCache.step"),
    ]
    if backend.device.type == "cuda":
        cases += [
            ({"k": good["k"].cpu()}, ValueError, "k is on device cpu:0, but the cache is on cuda:0"),
            ({"q": ones(513)[1:].view(2, 4, 64)}, ValueError, "q is not aligned"),
            ({"k": ones(2, 129)[:, :128].view(2, 2, 64)}, ValueError, "k is not aligned"),
        ]
    else:
        unaligned = np.frombuffer(bytes(1025), np.float32, offset=1).reshape(2, 2, 64)
        cases += [
            ({"out": np.frombuffer(bytes(2048), np.float32).reshape(2, 4, 64)}, ValueError, "out is read-only"),
            ({"k": unaligned}, ValueError, "k is not aligned"),
            ({"k": np.ones((2, 2, 64), np.float32)[::-1]}, ValueError, "k has strides"),
        ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            decode_attention(**good | change)
    assert torch.equal(decode_attention(**good), good["q"])
    cache.release(sequences[1])
    with pytest.raises(ValueError, match="step: the sequence has been released"):
        decode_attention(**good)
