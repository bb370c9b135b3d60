"""What a rollout takes, and that it all comes back."""

import contextlib
import ctypes
import gc
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import grpokern
from models import VOCAB, random_prompts, tiny_model


class Allocations(TorchDispatchMode):
    """Sees every tensor that is allocated, and refuses those above `limit` bytes."""

    def __init__(self, limit=None):
        super().__init__()
        self.sizes, self.limit = [], limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.empty.memory_format:
            if self.limit is not None and result.nbytes > self.limit:
                raise torch.OutOfMemoryError
            self.sizes.append((result.dtype, result.nbytes))
        return result


def test_weights_in_the_compute_dtype_are_not_copied(target):
    model = tiny_model("qwen2", target)
    with Allocations() as seen:
        grpokern.generate(model, [[1, 2]], max_new_tokens=2)
    assert {dtype for dtype, _ in seen.sizes} == {torch.uint8}


def test_short_answers_do_not_reserve_the_worst_case(backend):
    model = tiny_model("qwen3", backend)
    with Allocations() as seen:
        out = grpokern.generate(
            model, random_prompts(*[12] * 128), n=8, max_new_tokens=8192, eos_token_id=range(0, VOCAB, 4)
        )
    token_bytes = 2 * 2 * 2 * model.config.head_dim * model.dtype.itemsize
    assert not any(out.truncated)
    assert out.stats.kv_cache_bytes <= (128 * 16 + 1024 * 64) * token_bytes
    assert sum(size for _, size in seen.sizes) - out.stats.kv_cache_bytes < 96 << 20


def test_a_stingy_allocator_only_slows_the_rollout():
    model, options = tiny_model("smollm3"), {"n": 12, "max_new_tokens": 150, "eos_token_id": 0, "seed": 0}
    with Allocations(limit=1 << 20):
        out = grpokern.generate(model, [[1, 2, 3]], **options)
    assert out.stats.preemptions > 0
    assert out.completion_ids == grpokern.generate(model, [[1, 2, 3]], **options).completion_ids
    with Allocations(limit=5000), pytest.raises(MemoryError, match="scratch could not be allocated"):
        grpokern.generate(model, [[1, 2, 3]], **options)


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


def bytes_in_use():
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    info = libc.mallinfo2()
    return info.used + info.mapped


def test_references_and_memory_stay_flat(backend):
    model, prompts = tiny_model("llama", backend), random_prompts(3, 270)
    cache = grpokern.KVCache(1, 1, 64, 64, dtype=backend.dtype, device=backend.device)
    x = torch.ones(1, 1, 64, dtype=backend.dtype, device=backend.device)

    def cycle():
        grpokern.generate(model, prompts, n=8, max_new_tokens=3, repetition_penalty=1.1)
        with contextlib.suppress(MemoryError):
            grpokern.generate(model, [[1]], n=2, max_new_tokens=99, kv_cache_bytes=20_000)
        step = cache.step([cache.fork(cache.add())], q_heads=1)
        grpokern.ops.decode_attention(x, x, x, step, 0)
        with contextlib.suppress(TypeError):
            grpokern.ops.decode_attention(x, x, x.double(), step, 0)

    def measure(cycles):
        for _ in range(cycles):
            cycle()
        sys._clear_type_cache()  # it keeps some of the attribute names that C code looks up
        heap, device = bytes_in_use(), torch.cuda.memory_allocated() if x.is_cuda else 0
        references = [sys.getrefcount(item) for item in (x, cache._pool, cache._arena, model.lm_head.weight)]
        return heap, sys.getallocatedblocks(), (device, references, x._use_count())

    before, after = measure(20), measure(100)
    assert after[0] - before[0] < 100 * 256
    assert after[1] - before[1] < 100
    assert after[2] == before[2]
