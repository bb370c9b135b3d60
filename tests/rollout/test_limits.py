"""The limits in docs/limits.md. The oversized inputs are lazy, so a refusal that came late would run out of time."""

import numpy as np
import pytest
import torch

import grpokern
from grpokern._score import packing
from grpokern.ops import Layout, dualkv_attention
from models import tiny_model

ROWS, TOKENS = 1 << 24, 1 << 30


def ones(*shape):
    return np.broadcast_to(np.int64(1), shape)


CASES = [
    (
        lambda model: grpokern.generate(model, ones(ROWS + 1, 4)),
        f"prompts has {ROWS + 1} rows, past the limit of {ROWS}",
    ),
    (lambda model: grpokern.generate(model, [[1], [2]], n=ROWS // 2 + 1), f"past the limit of {ROWS} rows"),
    (lambda model: grpokern.generate(model, [[1]], max_new_tokens=ROWS + 1), f"max_new_tokens .* 1 and {ROWS}"),
    (lambda model: grpokern.generate(model, [[1] * 8193]), "8193 tokens, past the model's context of 8192"),
    (lambda model: grpokern.generate(model, [range(TOKENS + 1)]), rf"prompts\[0\] .* past the limit of {TOKENS}"),
    (
        lambda model: grpokern.score(model, ones(TOKENS + 1, 1), [[1]]),
        f"prompt_ids .* rows, past the limit of {TOKENS}",
    ),
    (lambda model: grpokern.score(model, [[1]], [range(TOKENS + 1)]), r"completion_ids\[0\] .* tokens, past the limit"),
    (lambda model: grpokern.score(model, ones(1, TOKENS + 1), [[1]]), r"prompt_ids\[0\] .* tokens, past the limit"),
    (lambda _: grpokern.KVCache(1, 1, 8, (1 << 31) - 15), f"tokens must be between 1 and {(1 << 31) - 16}"),
    (lambda _: grpokern.KVCache((1 << 16) + 1, 1, 8, 16), "layers must be between 1 and 65536"),
    (lambda _: Layout(ones(TOKENS + 1), range(-1, TOKENS)), f"segments, past the limit of {TOKENS}"),
    (lambda _: Layout([TOKENS, 1], [-1, 0]), f"more than the limit of {TOKENS} tokens"),
]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("call", "message"), CASES)
def test_past_a_limit(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_model("llama"))


def test_the_limit_on_packed_tokens_counts_a_prompt_once(monkeypatch):
    monkeypatch.setattr(packing, "MAX_PACKED", 10)
    model, prompts = tiny_model("llama"), [[1] * 6] * 2
    assert grpokern.score(model, prompts, [[2] * 3, [3] * 3]).mask.all()
    with pytest.raises(ValueError, match="pack into 11 tokens, past the limit of 10"):
        grpokern.score(model, prompts, [[2] * 3, [3] * 4])


def test_a_tree_may_be_as_deep_as_it_has_segments(backend):
    depth = 100_000
    lengths = [int(level % 1000 == 0) for level in range(depth)]
    q, k, v = torch.randn(3, sum(lengths), 2, 64, device=backend.device, dtype=backend.dtype)
    deep = dualkv_attention(q, k, v, Layout(lengths, range(-1, depth - 1)))
    flat = dualkv_attention(q, k, v, Layout([len(q)], [-1]))
    torch.testing.assert_close(deep, flat, atol=8 * torch.finfo(backend.dtype).eps, rtol=1e-4)
