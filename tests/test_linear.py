"""The engine's matrix product against float64."""

import pytest
import torch

import _grpokern
from grpokern._device import queue_on

CONCAT, SWIGLU, LOGITS = range(3)
ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def check(target, kind, rows, k, widths, bias):
    def rand(*shape, scale=1.0):
        return (scale * torch.randn(shape, device=target.device)).to(target.dtype)

    x = rand(rows, k)
    weights = [rand(n, k, scale=k**-0.5) for n in widths]
    biases = [rand(n) if bias and i != 1 else None for i, n in enumerate(widths)]
    products = [
        x.double() @ w.double().T + (0 if b is None else b.double()) for w, b in zip(weights, biases, strict=True)
    ]
    expected = torch.nn.functional.silu(products[0]) * products[1] if kind == SWIGLU else torch.cat(products, 1)

    dtype = torch.float32 if kind == LOGITS else target.dtype
    padded = torch.full((rows + 1, expected.shape[1]), torch.nan, dtype=dtype, device=target.device)
    scratch = torch.empty(48 << 20, dtype=torch.uint8, device=target.device)
    absent = (None,) * (3 - len(widths))
    with queue_on(target.device) as queue:
        _grpokern.linear(padded[:rows], x, (*weights, *absent), (*biases, *absent), kind, scratch, queue)
    tolerance = ROUNDING[dtype] * (5 if kind == SWIGLU else 1.1)  # SwiGLU's inputs may be rounded too
    torch.testing.assert_close(padded[:rows].double(), expected, rtol=tolerance, atol=max(2e-5, tolerance / 4))
    assert padded[rows].isnan().all(), "a write went past the last row"


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 33, 64, 65, 130])
@pytest.mark.parametrize(
    ("kind", "k", "widths"),
    [(CONCAT, 200, (128, 64, 64)), (CONCAT, 896, (90,)), (SWIGLU, 136, (250, 250)), (LOGITS, 64, (211,))],
)
def test_rows_on_and_beside_tile_edges(target, kind, rows, k, widths):
    check(target, kind, rows, k, widths, bias=rows % 2)


@pytest.mark.parametrize(("kind", "k", "widths"), [(CONCAT, 37, (5, 3, 9)), (SWIGLU, 40, (13, 13)), (CONCAT, 8, (2,))])
def test_odd_sizes(target, kind, k, widths):
    check(target, kind, 7, k, widths, bias=True)


@pytest.mark.parametrize("rows", [16, 32, 48, 64, 96, 128, 256, 700])
def test_a_real_layers_shapes(gpu, rows):
    check(gpu, CONCAT, rows, 896, (896, 128, 128), bias=True)
    check(gpu, CONCAT, rows, 896, (896,), bias=False)
    check(gpu, SWIGLU, rows, 896, (4864, 4864), bias=False)
    check(gpu, CONCAT, rows, 4864, (896,), bias=False)
    check(gpu, CONCAT, rows, 2048, (2048, 1024, 1024), bias=False)
