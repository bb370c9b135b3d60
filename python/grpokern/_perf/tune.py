"""`grpokern tune`: measures the ways to run a model's matrix products on this GPU, with random weights of its shape."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

import numpy as np
import torch

import _grpokern
from grpokern._base.device import queue_on
from grpokern._models.decoder import describe
from grpokern._models.loading import auto_class
from grpokern._models.reader import read_weights
from grpokern._models.weights import Matrix, Projection, Weights
from grpokern._perf.search import search
from grpokern._rollout.core import Core
from grpokern._rollout.request import Endings, build, check_sampling
from grpokern._rollout.tuned import Shape, Table, Tiling, as_array

CONCAT, SWIGLU, LOGITS, RESIDUAL = range(4)  # gk_linear_kind
_CONTEXT, _STEPS = 256, 16  # two bursts: the first also captures the graph
_STREAMED_BYTES = 256 << 20  # of layers in a trial: far more than L2 holds
_SHORT_VOCABULARY = 256
_SCRATCH_BYTES = 48 << 20


@dataclass(frozen=True)
class Result:
    rows: int
    names: dict[Shape, str]
    defaults: Table
    winners: Table
    default_ms: float  # a step of the whole model
    tuned_ms: float


class Product:
    """One of the model's products on random rows, and what it should give."""

    def __init__(self, name: str, projection: Projection, kind: int, rows: int) -> None:
        weights = [matrix.weight for matrix in projection.matrices if isinstance(matrix.weight, torch.Tensor)]
        self.name, self.weights = name, (*weights, None, None)[:3]
        self.x = weights[0].new_empty(rows, weights[0].shape[1]).normal_()
        parts = [self.x.float() @ weight.float().T for weight in weights]
        self.expected = torch.nn.functional.silu(parts[0]) * parts[1] if kind == SWIGLU else torch.cat(parts, 1)
        self.shape = Shape(kind, rows, self.x.shape[1], self.expected.shape[1])

    def tilings(self) -> list[Tiling]:
        with queue_on(self.x.device) as queue:
            return [Tiling(*found) for found in _grpokern.tilings(self.x, self.weights, self.shape.kind, queue)]

    def is_right(self, tiling: Tiling) -> bool:
        kind, expected = self.shape.kind, self.expected
        out = torch.full_like(expected, 0 if kind == RESIDUAL else torch.nan)
        out = out if kind in (LOGITS, RESIDUAL) else out.to(self.x.dtype)
        scratch = self.x.new_empty(_SCRATCH_BYTES + expected.nbytes, dtype=torch.uint8)
        with queue_on(self.x.device) as queue:
            _grpokern.linear(out, self.x, self.weights, (None,) * 3, kind, scratch, queue, tiling)
        rounding = 4 * torch.finfo(self.x.dtype).eps
        right = torch.allclose(out.float(), expected, rtol=rounding, atol=rounding * expected.std().item() / 8)
        if not right:
            warnings.warn(f"{self.name}: {tiling} gives a wrong result, and is left out", stacklevel=2)
        return right


def tune(config: Any, most_rows: int, dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    """A result for each size that a batch of `most_rows` can shrink to."""
    weights, layers = random_weights(config, dtype, device)
    for rows in sorted({_grpokern.row_bucket(rows) for rows in range(1, most_rows + 1)}, reverse=True):
        yield tune_rows(weights, layers, rows)


def random_weights(config: Any, dtype: torch.dtype, device: torch.device) -> tuple[Weights, int]:
    """Those of the first few layers, and how many layers there are."""
    with torch.device("meta"):
        model = auto_class(config.model_type).from_config(config, dtype=dtype)
    described = describe(model)
    frame, layers = described.frame, described.layers
    layer_bytes = sum(parameter.nbytes for parameter in layers[0].module.parameters())
    del frame.layers[max(5, _STREAMED_BYTES // layer_bytes) :]
    for tensor in model.to_empty(device=device).requires_grad_(False).parameters():
        tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1)
    for table in filter(torch.is_floating_point, model.buffers()):
        table.uniform_()
    weights = read_weights(describe(model), dtype)
    # Trials repeat the layers in any order, so these may not depend on their places.
    free = [layer._replace(token_gate=None) for layer in weights.layers if len(layer.mixer.block.inputs.matrices) > 1]
    return weights._replace(layers=tuple(free), layer_inputs=None), len(layers)


def tune_rows(weights: Weights, layers: int, rows: int) -> Result:
    """The layers are timed with a short head, and the head after one layer, so that neither hides the other."""
    layer, short = next(layer for layer in weights.layers if not layer.recurrent), weights.embedding[:_SHORT_VOCABULARY]
    body = []
    if layer.mlp.inputs.matrices:
        body.append(Product("gate_up", layer.mlp.inputs, SWIGLU, rows))
        body.append(Product("down", layer.mlp.output, CONCAT if layer.mlp.after or layer.experts else RESIDUAL, rows))
    for recurrent, block in {layer.recurrent: layer.mixer.block for layer in weights.layers}.items():
        body.append(Product("delta in" if recurrent else "qkv", block.inputs, CONCAT, rows))
        body.append(Product("delta out" if recurrent else "o", block.output, CONCAT if block.after else RESIDUAL, rows))
    head = Product("head", weights.head, LOGITS, min(rows, _grpokern.HEAD_ROWS))
    headless = weights._replace(embedding=short, head=Projection((Matrix(short, None, None),), None))
    winners = _search(body, headless, rows) | _search([head], weights._replace(layers=(layer,)), rows)
    defaults = {product.shape: product.tilings()[0] for product in [*body, head]}

    whole = weights._replace(layers=(weights.layers * layers)[:layers])
    rounds = [(step_ms(whole, defaults, rows), step_ms(whole, winners, rows)) for _ in range(5)]
    default_ms, tuned_ms = map(median, zip(*rounds, strict=True))
    if tuned_ms >= default_ms:
        winners, tuned_ms = defaults, default_ms
    names = {product.shape: product.name for product in [*body, head]}
    return Result(rows, names, defaults, winners, default_ms, tuned_ms)


def _search(products: list[Product], weights: Weights, rows: int) -> Table:
    by_shape = {product.shape: product for product in products}
    return search(
        {shape: product.tilings() for shape, product in by_shape.items()},
        lambda table: step_ms(weights, table, rows),
        cache(lambda shape, tiling: by_shape[shape].is_right(tiling)),
    )


def step_ms(weights: Weights, table: Table, rows: int) -> float:
    sampling = check_sampling(1, seed=0, max_new_tokens=_STEPS)
    request = build([np.zeros(_CONTEXT, np.int32)], rows, sampling, Endings([], [], None), {})
    with closing(Core(rows=rows)) as core:
        core.load(weights, as_array(table))
        return core.complete(request).step_ns / 1e6
