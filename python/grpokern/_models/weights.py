"""A description with tensors in place of its modules.

csrc/binding/weights.c reads these tuples by position, into the structs of csrc/engine/description.h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from grpokern._models.quantised import Quantised


class Matrix(NamedTuple):
    weight: Tensor | Quantised
    bias: Tensor | None
    adapter: Tensor | None


class Projection(NamedTuple):
    """Matrices with one input x. Each gives x weight^T + (x lowering^T) adapter^T + bias."""

    matrices: tuple[Matrix, ...]
    lowering: Tensor | None


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    from_one: bool


class Block(NamedTuple):
    norm: Norm | None
    inputs: Projection  # these two have no matrices before experts with no shared one
    output: Projection
    residual_scale: float
    after: Norm | None


class Attention(NamedTuple):
    block: Block
    q_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    q_norm: Norm | None
    k_norm: Norm | None
    inv_freq: Tensor | None
    rope_scale: float
    window: int  # or 0
    gated: bool
    norms_v: bool
    borrows: bool


class Delta(NamedTuple):
    block: Block  # b and a are one matrix
    key_heads: int
    value_heads: int
    head_dim: int
    taps: Tensor
    log_rate: Tensor
    step_bias: Tensor
    norm: Norm


class PerExpert(NamedTuple):
    weights: Tensor
    lowering: Tensor | None
    adapter: Tensor | None


class Experts(NamedTuple):
    router: Projection
    inputs: PerExpert
    output: PerExpert
    number: int
    top_k: int
    inner: int
    normalises: bool
    shares: bool


class Layer(NamedTuple):
    mixer: Attention | Delta
    mlp: Block
    gelu: bool  # or else SiLU
    recurrent: bool  # the mixer is a Delta
    token_gate: Block | None
    output_scale: float
    experts: Experts | None


class LayerInputs(NamedTuple):
    projection: Projection
    table: Tensor
    norm: Norm  # of the projection as it is
    width: int  # for one layer
    scale: float
    table_scale: float


class Weights(NamedTuple):
    embedding: Tensor
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    logit_scale: float
    logit_cap: float  # or 0
    layer_inputs: LayerInputs | None
    like: Tensor  # empty, in the dtype of the matrices

    @property
    def dtype(self) -> torch.dtype:
        """Of the matrices and the KV cache. The gains and the embedding may be fp32 instead."""
        return self.like.dtype
