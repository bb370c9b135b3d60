"""A live model's tensors, gathered afresh for each rollout so that none can be stale."""

from typing import Any, NamedTuple

import torch

from _grpokern import UnsupportedError
from grpokern._model import FAMILIES, check_class, check_tensor, check_unmodified, layers_of, unwrap

Matrix = tuple[torch.Tensor, torch.Tensor | None]  # weight, bias

_COMPUTE_DTYPES = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.float32, torch.bfloat16)}


# csrc/binding/weights.c reads these two by position.
class Layer(NamedTuple):
    attention_gain: torch.Tensor
    q: Matrix
    k: Matrix
    v: Matrix
    q_gain: torch.Tensor | None
    k_gain: torch.Tensor | None
    rope: bool
    o: Matrix
    mlp_gain: torch.Tensor
    gate: Matrix
    up: Matrix
    down: Matrix


class Weights(NamedTuple):
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_gain: torch.Tensor
    head: Matrix
    inv_freq: torch.Tensor
    q_heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope_scale: float
    attention_scale: float


def read_weights(decoder: Any, dtype: torch.dtype | None) -> Weights:
    check_unmodified(decoder)
    body = decoder.model
    check_class(body.embed_tokens, "Embedding", "embed_tokens")
    check_tensor(body.embed_tokens.weight, "embed_tokens")
    layers = layers_of(decoder)
    attention = unwrap(layers[0].self_attn)
    reader = _Reader(decoder, _compute_dtype(attention.q_proj.weight, body.embed_tokens.weight.device, dtype))
    read = tuple(reader.layer(layer, f"layers.{index}") for index, layer in enumerate(layers))
    weights = Weights(
        embedding=reader.tensor(body.embed_tokens.weight, "embed_tokens"),
        layers=read,
        final_gain=reader.gain(body.norm, "norm"),
        head=reader.matrix(decoder.lm_head, "lm_head"),
        inv_freq=body.rotary_emb.inv_freq.to(reader.device, torch.float32),
        q_heads=len(read[0].q[0]) // attention.head_dim,
        kv_heads=len(read[0].k[0]) // attention.head_dim,
        head_dim=attention.head_dim,
        eps=body.norm.variance_epsilon,
        rope_scale=body.rotary_emb.attention_scaling,
        attention_scale=attention.scaling,
    )
    reader.fill_staged()
    return weights


def _compute_dtype(weight: torch.Tensor, device: torch.device, asked: torch.dtype | None) -> torch.dtype:
    choices = _COMPUTE_DTYPES[device.type]
    if asked is None:
        return weight.dtype if weight.dtype in choices else choices[0]
    if asked not in choices:
        raise UnsupportedError(f"dtype must be {choices[0]} or {choices[1]} on {device.type}, got {asked!r}")
    return asked


class _Reader:
    """Passes on tensors that the engine can read where they lie, and stages a copy of the others."""

    def __init__(self, decoder: Any, dtype: torch.dtype) -> None:
        self.family = FAMILIES[decoder.config.model_type]
        self.device: torch.device = decoder.model.embed_tokens.weight.device
        self.dtype = dtype
        self.eps: float = decoder.model.norm.variance_epsilon
        self.staged: dict[torch.Tensor, torch.Tensor] = {}  # by identity, so a tied head is staged once

    def tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        check_tensor(tensor, name)
        if tensor.device != self.device:
            raise UnsupportedError(
                f"model: {name} is on {tensor.device} and embed_tokens on {self.device}: use one device"
            )
        aligned = not tensor.is_cuda or tensor.data_ptr() % 16 == 0
        if tensor.dtype == self.dtype and tensor.is_contiguous() and aligned:
            return tensor.detach()
        if tensor not in self.staged:
            self.staged[tensor] = torch.empty(tensor.shape, dtype=self.dtype, device=self.device)
        return self.staged[tensor]

    @torch.no_grad()
    def fill_staged(self) -> None:
        if self.staged:
            torch._foreach_copy_(list(self.staged.values()), list(self.staged))

    def gain(self, norm: Any, name: str) -> torch.Tensor:
        norm = unwrap(norm)
        check_class(norm, f"{self.family}RMSNorm", name)
        if norm.variance_epsilon != self.eps:
            raise UnsupportedError(f"model: {name} has an epsilon of its own, which is not supported")
        return self.tensor(norm.weight, name)

    def matrix(self, linear: Any, name: str) -> Matrix:
        linear = unwrap(linear)
        if type(linear) is not torch.nn.Linear:
            check_class(linear, "torch.nn.Linear", name)
        return self.tensor(linear.weight, name), None if linear.bias is None else self.tensor(linear.bias, name)

    def layer(self, layer: Any, name: str) -> Layer:
        attention, mlp = unwrap(layer.self_attn), unwrap(layer.mlp)
        check_class(layer, f"{self.family}DecoderLayer", name)
        check_class(attention, f"{self.family}Attention", f"{name}.self_attn")
        check_class(mlp, f"{self.family}MLP", f"{name}.mlp")
        normed = self.family == "Qwen3"
        return Layer(
            attention_gain=self.gain(layer.input_layernorm, f"{name}.input_layernorm"),
            q=self.matrix(attention.q_proj, f"{name}.self_attn.q_proj"),
            k=self.matrix(attention.k_proj, f"{name}.self_attn.k_proj"),
            v=self.matrix(attention.v_proj, f"{name}.self_attn.v_proj"),
            q_gain=self.gain(attention.q_norm, f"{name}.self_attn.q_norm") if normed else None,
            k_gain=self.gain(attention.k_norm, f"{name}.self_attn.k_norm") if normed else None,
            rope=self.family != "SmolLM3" or bool(attention.use_rope),
            o=self.matrix(attention.o_proj, f"{name}.self_attn.o_proj"),
            mlp_gain=self.gain(layer.post_attention_layernorm, f"{name}.post_attention_layernorm"),
            gate=self.matrix(mlp.gate_proj, f"{name}.mlp.gate_proj"),
            up=self.matrix(mlp.up_proj, f"{name}.mlp.up_proj"),
            down=self.matrix(mlp.down_proj, f"{name}.mlp.down_proj"),
        )
