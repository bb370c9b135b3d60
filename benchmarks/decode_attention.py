"""Fused decode attention beside stock PyTorch and FlashInfer, in microseconds a layer, all in CUDA graphs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import grpokern
from compiled_graph import BACKENDS, rand, rope_store
from flashinfer_peer import attention_steps, optional
from grpokern._perf.device import measure_ceilings
from harness import record, wait_for_turn
from shapes import DEVICE
from timing import graph_ms

# q heads, KV heads, head size, prompts, samples, prompt length, tokens generated (the new one included)
ROWS = [
    (14, 2, 64, 2, 8, 128, 256),
    (14, 2, 64, 8, 8, 128, 256),
    (14, 2, 64, 32, 8, 128, 256),
    (32, 8, 128, 4, 16, 4096, 512),
]


def layer_count(size: int) -> int:
    return 24 if size == 64 else 4


def ours_us(heads: int, kv_heads: int, size: int, prompts: int, n: int, p: int, r: int) -> float:
    layers = layer_count(size)
    cache = grpokern.KVCache(layers, kv_heads, size, prompts * (p + n * r + 16 * n + 16), device="cuda")
    shared = [cache.add(*rand(2, layers, p, kv_heads, size)) for _ in range(prompts)]
    rows = [cache.fork(prompt) for prompt in shared for _ in range(n)]
    for row in rows:
        cache.extend(row, *rand(2, layers, r - 1, kv_heads, size))
    step = cache.step(rows, q_heads=heads)
    q, k, v = rand(len(rows), heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
    inv_freq = torch.logspace(0, -6, size // 2, device="cuda")
    attend = partial(grpokern.ops.decode_attention, q, k, v, step, inv_freq=inv_freq)
    return 1e3 * graph_ms(lambda: [attend(layer) for layer in range(layers)]) / layers


@torch.no_grad()
def peers_us(heads: int, kv_heads: int, size: int, prompts: int, n: int, p: int, r: int) -> dict[str, float]:
    rows = prompts * n
    caches = [(rand(rows, kv_heads, p + r, size), rand(rows, kv_heads, p + r, size)) for _ in range(layer_count(size))]
    qkv, cos, sin = rand(rows, heads + 2 * kv_heads, size), rand(rows, 1, size // 2), rand(rows, 1, size // 2)
    ready, position = rand(rows, heads, 1, size), torch.tensor([p + r - 1], device="cuda")
    whole_cos, whole_sin = rand(rows, 1, 1, size), rand(rows, 1, 1, size)

    def alone(k: Tensor, v: Tensor) -> Tensor:
        return ready

    def compiled(k: Tensor, v: Tensor) -> Tensor:
        return rope_store(qkv, cos, sin, k[:, :, -1], v[:, :, -1])

    def as_in_hf(k: Tensor, v: Tensor) -> Tensor:
        q: Tensor
        q, new_k, new_v = qkv[:, :, None].split([heads, kv_heads, kv_heads], 1)
        q, new_k = apply_rotary_pos_emb(q, new_k, whole_cos[:, 0], whole_sin[:, 0])
        k.index_copy_(2, position, new_k)
        v.index_copy_(2, position, new_v)
        return q

    times = {}
    for name, backend in BACKENDS.items():
        for prepare in (alone, compiled, as_in_hf):

            def step(prepare: Callable[[Tensor, Tensor], Tensor] = prepare) -> None:
                for k, v in caches:
                    F.scaled_dot_product_attention(prepare(k, v), k, v, enable_gqa=True)

            with sdpa_kernel(backend):
                times[f"{name} {prepare.__name__}"] = 1e3 * graph_ms(step) / len(caches)
    return times


def main() -> None:
    for row in ROWS:  # compiles
        peers_us(*row)
        with suppress(Exception):  # reported below
            attention_steps(*row, layers=1)
    wait_for_turn()
    bandwidth = measure_ceilings(DEVICE, torch.bfloat16)["bytes_per_second"]
    for row in ROWS:
        _, kv_heads, size, prompts, n, p, r = row
        case, layers = "heads {}/{} of {}, {}x{}, P={}, R={}".format(*row), layer_count(size)
        times = {"grpokern": ours_us(*row), "floor": 1e6 * prompts * (p + n * r) * kv_heads * size * 4 / bandwidth}
        times |= peers_us(*row)
        with optional(case=case):
            for way, step in attention_steps(*row, layers=layers).items():
                times[way] = 1e3 * graph_ms(step) / layers
        for way, us in times.items():
            record(case=case, way=way, us=us, over_ours=us / times["grpokern"])


if __name__ == "__main__":
    main()
