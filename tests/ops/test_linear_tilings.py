"""Every way to run a matrix product, and the work that our kernels fuse, against float64."""

import pytest
import torch

from products import CONCAT, LOGITS, PORTABLE, RESIDUAL, SWIGLU, Product

SHAPES = [(CONCAT, 584, (136, 66, 64)), (RESIDUAL, 1096, (250,)), (SWIGLU, 328, (250, 250)), (LOGITS, 200, (390,))]
ROWS = [1, 16, 47, 65, 130]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("kind", "k", "widths"), SHAPES)
def test_every_tiling(target, kind, rows, k, widths):
    product = Product(target, kind, rows, k, widths)
    expected = product.expected()
    for tiling in [None, *product.tilings]:
        assert torch.equal(product.check(expected, tiling), product.check(expected, tiling)), tiling


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("k", [64, 320, 2624])
@pytest.mark.parametrize(("kind", "widths"), [(kind, widths) for kind, _, widths in SHAPES])
def test_every_tiling_in_4_bits(gpu, kind, rows, k, widths):
    product = Product(gpu, kind, rows, k, widths, four_bits=True)
    expected = product.expected()
    shortest_rings = [(*tiling[:4], max(4, 384 // tiling[2])) for tiling in product.tilings if tiling[2]]
    for tiling in [None, *product.tilings, *shortest_rings]:
        assert torch.equal(product.check(expected, tiling), product.check(expected, tiling)), tiling


def test_4_bit_weights_that_no_kernel_reads_are_refused(backend):
    product = Product(backend, CONCAT, 300, 64, (32,), four_bits=True)
    with pytest.raises(ValueError, match="expanded first"):
        product.check(product.expected())


@pytest.mark.parametrize(("rows", "parts"), list(zip(ROWS, [1, 7, 64, 66, 200], strict=True)))
@pytest.mark.parametrize(("kind", "k", "widths"), SHAPES)
def test_rows_are_divided_by_their_rms(gpu, kind, rows, parts, k, widths):
    product = Product(gpu, kind, rows, k, widths)
    squares = product.poisoned(rows, -(-parts // 4) * 4).zero_()
    squares[:, :parts] = 2 * k / parts * torch.rand(rows, parts)
    expected = product.expected((squares.double().sum(1, keepdim=True) / k + 0.5).rsqrt())
    for tiling in product.fused():
        product.check(expected, tiling, (squares, parts, 0.5, None, None, None, None, 1))


@pytest.mark.parametrize("wide", [False, True], ids=["16-bit gain", "fp32 gain"])
@pytest.mark.parametrize("rows", ROWS)
def test_the_residual_and_the_first_half_of_its_norm(gpu, rows, wide):
    product = Product(gpu, RESIDUAL, rows, 1096, (250,))
    new, gain = product.expected(), torch.randn(250, device=gpu.device) if wide else product.rand(250)
    for tiling in product.fused():
        parts = -(-250 // tiling[2])
        gained, squares = product.poisoned(rows, 250, dtype=gpu.dtype), product.poisoned(rows, -(-parts // 4) * 4)
        out = product.check(new, tiling, (None, 0, 0, gained, gain, squares, None, 1))
        assert torch.equal(gained, (out * gain).to(gpu.dtype)), tiling
        assert torch.allclose(squares.double().sum(1), new.square().sum(1), rtol=1e-4), tiling


@pytest.mark.parametrize("rows", ROWS)
def test_the_heads_tile_sums(gpu, rows):
    product = Product(gpu, LOGITS, rows, 200, (390,))
    expected = product.expected()
    tiles = torch.nn.functional.pad(expected, (0, 122), value=-torch.inf).view(rows, 4, 128)
    top = tiles.amax(2, keepdim=True)
    wanted = torch.cat([top, ((tiles - top) * 1.25).exp().sum(2, keepdim=True)], 2)
    for tiling in product.fused():
        sums = product.poisoned(rows, 4, 2)
        product.check(expected, tiling, (None, 0, 0, None, None, None, sums, 1.25))
        assert torch.allclose(sums.double(), wanted, rtol=1e-4, atol=2e-5), tiling


@pytest.mark.parametrize(
    "tile", [(64, 80), (32, 80), (64, 32), (16, 80), (32, 48), (32, 32), (16, 48), (16, 32), (16, 16)]
)
@pytest.mark.parametrize(("kind", "k", "widths"), SHAPES[:3])
def test_the_portable_tiles_of_a_released_table_still_run(gpu, kind, k, widths, tile):
    product = Product(gpu, kind, 47, k, widths)
    product.check(product.expected(), (PORTABLE, *tile, 0, 0))


@pytest.mark.parametrize(
    "tiling", [(2, 64, 40, 1, 4), (2, 64, 32, 9, 4), (2, 128, 128, 1, 16), (1, 8, 8, 0, 0), (7,) * 5]
)
def test_a_tiling_that_cannot_run_is_refused(gpu, tiling):
    product = Product(gpu, CONCAT, 16, 1096, (250,))
    with pytest.raises(ValueError, match="tiling"):
        product.check(product.expected(), tiling)
