"""The RoPE kernel of `score`, and its gradient, against float64."""

import pytest
import torch

import _grpokern
from grpokern._base.device import queue_of
from grpokern._score.rope import _rotate_op
from products import ROUNDING


def reference(x, cos, sin):
    return x * cos + x.roll(x.shape[2] // 2, -1) * sin


def assert_rounded(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=ROUNDING[actual.dtype], atol=1e-5)


@pytest.mark.parametrize("wide", [False, True], ids=["as the output", "fp32"])
@pytest.mark.parametrize(("tokens", "q_heads", "kv_heads", "dim"), [(1, 1, 1, 64), (37, 14, 2, 64), (130, 4, 4, 128)])
def test_forward_and_gradient(target, tokens, q_heads, kv_heads, dim, wide):
    def rand(heads, dtype, width=dim):
        return torch.randn(tokens, heads, width, device=target.device).to(dtype)

    def poisoned(heads):
        return torch.full((tokens + 1, heads, dim), torch.nan, dtype=target.dtype, device=target.device)

    fused = rand(q_heads + kv_heads + 1, torch.float32 if wide else target.dtype, dim + 8)
    q, k, _ = fused[..., :dim].split([q_heads, kv_heads, 1], 1)
    tables, queue = (rand(1, torch.float32), rand(1, torch.float32)), queue_of(target.device)
    outputs = poisoned(q_heads), poisoned(kv_heads)
    _grpokern.rotate(*(out[:-1] for out in outputs), q, k, *tables, False, queue)
    given = rand(q_heads, target.dtype), rand(kv_heads, target.dtype)
    gradients = [poisoned(heads)[:-1] for heads in (q_heads, kv_heads)]
    _grpokern.rotate(*gradients, *given, *tables, True, queue)

    for x, out, d_out, gradient in zip((q, k), outputs, given, gradients, strict=True):
        exact = x.double().requires_grad_()
        expected = reference(exact, *tables)
        assert_rounded(out[:-1], expected.detach())
        assert out[-1].isnan().all(), "a write went past the last token"
        assert_rounded(gradient, torch.autograd.grad(expected, exact, d_out.double())[0])


def test_opcheck(backend):
    q, k, cos, sin = torch.randn(4, 5, 1, 64, device=backend.device)
    assert set(torch.library.opcheck(_rotate_op, (q, k, cos, sin, backend.dtype, False)).values()) == {"SUCCESS"}
