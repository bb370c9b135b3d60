"""A random matrix product for the engine, and its check against float64."""

import torch

import _grpokern
from grpokern._base.device import queue_on
from grpokern._models.quantised import Quantised

CONCAT, SWIGLU, LOGITS, RESIDUAL = range(4)
PORTABLE = 1
ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def in_4bit(like, nested):
    """Random codes with tables of their own, after three blocks of another matrix's; and what they stand for."""
    (n, k), device = like.shape, like.device
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    table, scales = torch.randn(16, device=device), torch.rand(3 + n * k // 64, device=device) * k**-0.5
    matrix = Quantised(codes, table, scales, first_block=3)
    if nested:
        factors = torch.rand(-(-len(scales) // 256), device=device) * k**-0.5
        scales = torch.randint_like(scales, 256, dtype=torch.uint8)
        matrix = Quantised(codes, table, scales, torch.rand(256, device=device), factors, factors[:1] / 2, 3)
    values = table[torch.stack([codes >> 4, codes & 15], 2).long()].view(-1, 64)
    return matrix, (values * matrix.plain_scales()[:, None]).view(n, k).to(like.dtype)


class Product:
    def __init__(self, target, kind, rows, k, widths, biased=(0, 1, 2), four_bits=False):
        self.target, self.kind, self.rows = target, kind, rows
        self.x = self.rand(rows, k)
        absent = [None] * (3 - len(widths))
        self.weights = [self.rand(n, k, scale=k**-0.5) for n in widths] + absent
        self.stored = list(self.weights)
        for i in range(len(widths) * four_bits):
            self.stored[i], self.weights[i] = in_4bit(self.weights[i], nested=(i + rows) % 2)
        self.biases = [self.rand(n) if i in biased else None for i, n in enumerate(widths)] + absent
        self.old = self.rand(rows, widths[0]).float()
        self.scratch = torch.empty(48 << 20, dtype=torch.uint8, device=target.device)
        with queue_on(target.device) as self.queue:
            found = _grpokern.tilings(self.x, self.stored, kind, self.queue)
        self.tilings = list({tiling[:4]: tiling for tiling in found}.values())  # each tile, with its longest ring

    def rand(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, device=self.target.device)).to(self.target.dtype)

    def poisoned(self, *shape, dtype=torch.float32):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.target.device)

    def fused(self):
        found = [tiling for tiling in self.tilings if tiling[0]]
        assert found
        return found + [(*tiling[:4], 2) for tiling in found[::5] if tiling[0] != PORTABLE]  # the shortest ring too

    def expected(self, scale=1):
        pairs = zip(self.weights, self.biases, strict=True)
        x = scale * self.x.double()
        products = [x @ w.double().T + (0 if b is None else b.double()) for w, b in pairs if w is not None]
        if self.kind == RESIDUAL:
            return self.old + products[0]
        return torch.nn.functional.silu(products[0]) * products[1] if self.kind == SWIGLU else torch.cat(products, 1)

    def check(self, expected, tiling=None, fusion=None):
        dtype = torch.float32 if self.kind in (LOGITS, RESIDUAL) else self.target.dtype
        padded = self.poisoned(self.rows + 1, expected.shape[1], dtype=dtype)
        out = padded[: self.rows]
        if self.kind == RESIDUAL:
            out.copy_(self.old)
        _grpokern.linear(out, self.x, self.stored, self.biases, self.kind, self.scratch, self.queue, tiling, fusion)
        tolerance = ROUNDING[dtype] * (5 if self.kind == SWIGLU else 1.1)  # SwiGLU's inputs may be rounded too
        assert torch.allclose(out.double(), expected, rtol=tolerance, atol=max(2e-5, tolerance / 4)), tiling
        assert padded[self.rows].isnan().all(), f"{tiling}: a write went past the last row"
        return out
