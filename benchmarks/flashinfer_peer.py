"""FlashInfer as a peer, if it is installed: `pip install flashinfer-python`. It compiles its kernels at first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_graph import rand
from harness import record

PAGE = 16
WORKSPACE_BYTES = 256 << 20


@contextmanager
def optional(**row: object) -> Iterator[None]:
    """If the peer is missing or fails, a row says why and the table goes on."""
    try:
        yield
    except Exception as error:
        record(**row, way="FlashInfer", not_run=repr(error)[:300])


def planned(wrapper: Any, pages: Tensor, *leading: Tensor, **shape: Any) -> Any:
    """`pages` is [sequences, their pages], and every page is full."""
    sequences, each = pages.shape
    table = torch.arange(sequences + 1) * each, pages.flatten(), torch.full((sequences,), PAGE)
    arrays = [array.to("cuda", torch.int32) for array in (*leading, *table)]
    wrapper.plan(*arrays, shape["heads"], shape["kv_heads"], shape["size"], PAGE, q_data_type=torch.bfloat16)
    return wrapper


def attention_steps(
    heads: int, kv_heads: int, size: int, prompts: int, n: int, p: int, r: int, layers: int
) -> dict[str, Callable[[], object]]:
    """On tensor cores, with no RoPE or write. Both ways store a prompt once, and a cascade reads it once."""
    import flashinfer

    rows, plan = prompts * n, partial(planned, heads=heads, kv_heads=kv_heads, size=size)
    shared = torch.arange(prompts * p // PAGE).view(prompts, -1)
    own = shared.numel() + torch.arange(rows * r // PAGE).view(rows, -1)
    caches = [rand(shared.numel() + own.numel(), 2, kv_heads, PAGE, size) for _ in range(layers)]
    q = rand(rows, heads, size)

    def make(kind: Any, **options: Any) -> Any:
        return kind(torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"), "HND", backend="fa2", **options)

    decoder = partial(make, flashinfer.BatchDecodeWithPagedKVCacheWrapper, use_tensor_cores=True)
    whole, responses = plan(decoder(), torch.cat([shared.repeat_interleave(n, 0), own], 1)), plan(decoder(), own)
    groups = plan(make(flashinfer.BatchPrefillWithPagedKVCacheWrapper), shared, torch.arange(prompts + 1) * n)

    def cascade(cache: Tensor) -> Any:
        out, lse = groups.run(q, cache, return_lse=True)
        flashinfer.merge_state_in_place(out, lse, *responses.run(q, cache, return_lse=True))
        return out

    torch.testing.assert_close(cascade(caches[0]), whole.run(q, caches[0]), atol=1e-2, rtol=0)
    return {
        "FlashInfer alone": lambda: [whole.run(q, cache) for cache in caches],
        "FlashInfer cascade alone": lambda: [cascade(cache) for cache in caches],
    }


def draw(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> object:
    """Tokens, without their log-probs."""
    import flashinfer

    noise = {"seed": 0, "offset": 0}  # a generator can't be read during a graph's capture
    if top_k:
        return flashinfer.sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **noise)
    if top_p < 1:
        return flashinfer.sampling.top_p_sampling_from_probs(flashinfer.sampling.softmax(logits), top_p, **noise)
    return flashinfer.sampling.sampling_from_logits(logits, **noise)
