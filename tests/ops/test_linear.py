"""The engine's matrix product against float64."""

import pytest

from products import CONCAT, LOGITS, SWIGLU, Product


def check(target, kind, rows, k, widths, bias):
    product = Product(target, kind, rows, k, widths, biased=(0, 2) if bias else ())
    product.check(product.expected())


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


@pytest.mark.parametrize("rows", [129, 160, 256, 384, 500])
def test_the_librarys_route_with_several_matrices(gpu, rows):
    for kind, widths in (CONCAT, (512, 128, 128)), (SWIGLU, (1000, 1000)):
        product = Product(gpu, kind, rows, 328, widths, biased=(0, 2) if rows % 32 else ())
        product.check(product.expected(), (0,) * 5)


@pytest.mark.parametrize("rows", [16, 32, 48, 64, 96, 128, 256, 700])
def test_a_real_layers_shapes(gpu, rows):
    check(gpu, CONCAT, rows, 896, (896, 128, 128), bias=True)
    check(gpu, CONCAT, rows, 896, (896,), bias=False)
    check(gpu, SWIGLU, rows, 896, (4864, 4864), bias=False)
    check(gpu, CONCAT, rows, 4864, (896,), bias=False)
    check(gpu, CONCAT, rows, 2048, (2048, 1024, 1024), bias=False)
