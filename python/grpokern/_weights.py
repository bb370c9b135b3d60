"""A live model's tensors, gathered afresh for each rollout so that none can be stale."""

from typing import Any, NamedTuple

import torch

from _grpokern import UnsupportedError
from grpokern._lora import active_module, split_linear, stack_adapters
from grpokern._model import FAMILIES, check_class, check_tensor, check_unmodified, layers_of, unwrap

_COMPUTE_DTYPES = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.float32, torch.bfloat16)}


# csrc/binding/weights.c reads these four by position.
class Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    adapter: torch.Tensor | None


class Projection(NamedTuple):
    """Matrices with one input x. Each gives x weight^T + (x lowering^T) adapter^T + bias."""

    matrices: tuple[Matrix, ...]
    lowering: torch.Tensor | None


class Layer(NamedTuple):
    attention_gain: torch.Tensor
    qkv: Projection
    q_gain: torch.Tensor | None
    k_gain: torch.Tensor | None
    rope: bool
    o: Projection
    mlp_gain: torch.Tensor
    gate_up: Projection
    down: Projection


class Weights(NamedTuple):
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_gain: torch.Tensor
    head: Projection
    inv_freq: torch.Tensor
    q_heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope_scale: float
    attention_scale: float


@torch.no_grad()
def read_weights(decoder: Any, dtype: torch.dtype | None) -> Weights:
    check_unmodified(decoder)
    body, layers = decoder.model, layers_of(decoder)
    embedding = active_module(body.embed_tokens)
    check_class(embedding, "Embedding", "embed_tokens")
    check_tensor(embedding.weight, "embed_tokens")
    attention, norm = unwrap(layers[0].self_attn), active_module(body.norm)
    device = embedding.weight.device
    dtype = _compute_dtype(getattr(attention.q_proj, "weight", embedding.weight), device, dtype)
    reader = _Reader(FAMILIES[decoder.config.model_type], device, dtype, decoder.config.rms_norm_eps)
    read = tuple(reader.layer(layer, f"layers.{index}.") for index, layer in enumerate(layers))
    q, k, _ = read[0].qkv.matrices
    weights = Weights(
        embedding=reader.tensor(embedding.weight, "embed_tokens"),
        layers=read,
        final_gain=reader.gain(norm, "norm"),
        head=reader.projection(decoder, "", "lm_head"),
        inv_freq=body.rotary_emb.inv_freq.to(device, torch.float32),
        q_heads=len(q.weight) // attention.head_dim,
        kv_heads=len(k.weight) // attention.head_dim,
        head_dim=attention.head_dim,
        eps=reader.eps,
        rope_scale=body.rotary_emb.attention_scaling,
        attention_scale=attention.scaling,
    )
    if reader.staged:
        torch._foreach_copy_(list(reader.staged.values()), list(reader.staged))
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

    def __init__(self, family: str, device: torch.device, dtype: torch.dtype, eps: float) -> None:
        self.family, self.device, self.dtype, self.eps = family, device, dtype, eps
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

    def gain(self, norm: Any, name: str) -> torch.Tensor:
        norm = active_module(norm)
        check_class(norm, f"{self.family}RMSNorm", name)
        if norm.variance_epsilon != self.eps:
            raise UnsupportedError(f"model: {name} has an epsilon other than the config's, which is not supported")
        return self.tensor(norm.weight, name)

    def projection(self, parent: Any, prefix: str, *names: str) -> Projection:
        parts = [split_linear(getattr(parent, name), prefix + name) for name in names]
        lowering, adapters = stack_adapters(parts, self.dtype)
        matrices = []
        for name, part, adapter in zip(names, parts, adapters, strict=True):
            bias = None if part.bias is None else self.tensor(part.bias, prefix + name)
            matrices.append(Matrix(self.tensor(part.weight, prefix + name), bias, adapter))
        return Projection(tuple(matrices), lowering)

    def layer(self, layer: Any, prefix: str) -> Layer:
        attention, mlp = unwrap(layer.self_attn), unwrap(layer.mlp)
        check_class(layer, f"{self.family}DecoderLayer", prefix[:-1])
        check_class(attention, f"{self.family}Attention", f"{prefix}self_attn")
        check_class(mlp, f"{self.family}MLP", f"{prefix}mlp")
        normed = self.family == "Qwen3"
        return Layer(
            attention_gain=self.gain(layer.input_layernorm, f"{prefix}input_layernorm"),
            qkv=self.projection(attention, f"{prefix}self_attn.", "q_proj", "k_proj", "v_proj"),
            q_gain=self.gain(attention.q_norm, f"{prefix}self_attn.q_norm") if normed else None,
            k_gain=self.gain(attention.k_norm, f"{prefix}self_attn.k_norm") if normed else None,
            rope=self.family != "SmolLM3" or bool(attention.use_rope),
            o=self.projection(attention, f"{prefix}self_attn.", "o_proj"),
            mlp_gain=self.gain(layer.post_attention_layernorm, f"{prefix}post_attention_layernorm"),
            gate_up=self.projection(mlp, f"{prefix}mlp.", "gate_proj", "up_proj"),
            down=self.projection(mlp, f"{prefix}mlp.", "down_proj"),
        )
