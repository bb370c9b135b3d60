"""A live model's tensors, gathered afresh for each rollout so that none can be stale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from _grpokern import UnsupportedError
from grpokern._models.decoder import (
    FAMILIES,
    check_class,
    check_device,
    check_tensor,
    check_unmodified,
    layers_of,
    member,
    unwrap,
)
from grpokern._models.lora import Linear, Stacked, active_module, split_linear, stack_adapters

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

    @property
    def dtype(self) -> torch.dtype:
        """Of the matrices and the KV cache. The gains and the embedding may be fp32 instead."""
        return self.head.matrices[0].weight.dtype


def read_weights(decoder: Any, dtype: torch.dtype | None) -> Weights:
    return _read(decoder, dtype, _Reader, None)


def survey_weights(decoder: Any, dtype: torch.dtype | None, destination: torch.device | None) -> Weights:
    """Refuses what `read_weights` would, with no copy and no communication. The result is good for its shapes alone.

    `destination` is where a trainer will put the model, if it will.
    """
    return _read(decoder, dtype, _Surveyor, destination)


@torch.no_grad()
def _read(decoder: Any, dtype: torch.dtype | None, kind: "type[_Reader]", destination: torch.device | None) -> Weights:
    check_unmodified(decoder)
    body, layers = decoder.model, layers_of(decoder)
    embedding = active_module(body.embed_tokens)
    check_class(embedding, "Embedding", "embed_tokens")
    attention = unwrap(layers[0].self_attn)
    device = destination or embedding.weight.device
    check_device(device, "embed_tokens")
    dtype = _compute_dtype(getattr(attention.q_proj, "weight", embedding.weight), device, dtype)
    family, eps = FAMILIES[decoder.config.model_type], decoder.config.rms_norm_eps
    reader = kind(family, None if destination else device, dtype, eps)
    read = reader.layers(layers)
    q, k, _ = read[0].qkv.matrices
    weights = Weights(
        embedding=reader.values(embedding.weight, "embed_tokens"),
        layers=read,
        final_gain=reader.gains({"": body}, "norm")[0],
        head=reader.projections({"": decoder}, "lm_head")[0],
        inv_freq=body.rotary_emb.inv_freq.to(reader.device, torch.float32),
        q_heads=len(q.weight) // attention.head_dim,
        kv_heads=len(k.weight) // attention.head_dim,
        head_dim=attention.head_dim,
        eps=reader.eps,
        rope_scale=body.rotary_emb.attention_scaling,
        attention_scale=attention.scaling,
    )
    if reader.staged:
        torch._foreach_copy_(list(reader.staged.values()), [source for source, _ in reader.staged])
    return weights


def _compute_dtype(weight: torch.Tensor, device: torch.device, asked: torch.dtype | None) -> torch.dtype:
    choices = _COMPUTE_DTYPES[device.type]
    if asked is None:
        return weight.dtype if weight.dtype in choices else choices[0]
    if asked not in choices:
        raise UnsupportedError(f"dtype must be {choices[0]} or {choices[1]} on {device.type}, got {asked!r}")
    return asked


class _Reader:
    """Passes on tensors that the engine can read where they lie, and stages a copy of the others.

    It reads one part of all the layers at a time. `parents` maps the prefix of a part's name to its parent module.
    """

    def __init__(self, family: str, device: torch.device | None, dtype: torch.dtype, eps: float) -> None:
        self.family, self.device, self.dtype, self.eps = family, device, dtype, eps
        # By identity, so that a tied head is staged once.
        self.staged: dict[tuple[torch.Tensor, torch.dtype], torch.Tensor] = {}

    def values(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A gain or an embedding in fp32 stays so, as under a trainer's autocast."""
        return self.tensor(tensor, name, torch.float32 if tensor.dtype == torch.float32 else self.dtype)

    def check(self, tensor: torch.Tensor, name: str) -> None:
        check_tensor(tensor, name)
        if self.device is not None and tensor.device != self.device:
            check_device(tensor.device, name)
            raise UnsupportedError(
                f"model: {name} is on {tensor.device} and embed_tokens on {self.device}: use one device"
            )

    def stack(self, groups: Sequence[Sequence[Linear]]) -> list[Stacked]:
        return stack_adapters(groups, self.dtype)

    def tensor(self, tensor: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        if type(tensor) is not torch.nn.Parameter or tensor.dtype != dtype or tensor.device != self.device:
            self.check(tensor, name)
        if tensor.dtype == dtype and tensor.is_contiguous() and (tensor.data_ptr() % 16 == 0 or tensor.is_cpu):
            return tensor.detach()  # which keeps the memory, should the parameter's `data` be replaced meanwhile
        copy = self.staged.get((tensor, dtype))
        if copy is None:
            copy = torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
            self.staged[tensor, dtype] = copy
        return copy

    def gains(self, parents: dict[str, Any], name: str) -> list[torch.Tensor]:
        gains = []
        for prefix, parent in parents.items():
            norm = active_module(member(parent, name))
            check_class(norm, f"{self.family}RMSNorm", prefix + name)
            if norm.variance_epsilon != self.eps:
                raise UnsupportedError(
                    f"model: {prefix}{name} has an epsilon other than the config's, which is not supported"
                )
            gains.append(self.values(member(norm, "weight"), prefix + name))
        return gains

    def projections(self, parents: dict[str, Any], *names: str) -> list[Projection]:
        groups = [
            [split_linear(member(parent, name), prefix + name) for name in names] for prefix, parent in parents.items()
        ]
        for prefix, parts in zip(parents, groups, strict=True):
            for name, part in zip(names, parts, strict=True):
                for a, b, _ in part.adapters:
                    self.check(a, f"{prefix}{name}.lora_A")
                    self.check(b, f"{prefix}{name}.lora_B")
        projections = []
        for prefix, parts, (lowering, adapters) in zip(parents, groups, self.stack(groups), strict=True):
            matrices = []
            for name, part, adapter in zip(names, parts, adapters, strict=True):
                bias = None if part.bias is None else self.tensor(part.bias, prefix + name, self.dtype)
                matrices.append(Matrix(self.tensor(part.weight, prefix + name, self.dtype), bias, adapter))
            projections.append(Projection(tuple(matrices), lowering))
        return projections

    def checked(self, modules: dict[str, Any], kind: str) -> dict[str, Any]:
        for prefix, module in modules.items():
            check_class(module, self.family + kind, prefix[:-1])
        return modules

    def layers(self, modules: list[Any]) -> tuple[Layer, ...]:
        layers = self.checked({f"layers.{index}.": layer for index, layer in enumerate(modules)}, "DecoderLayer")
        attentions, mlps = (
            self.checked({f"{prefix}{name}.": unwrap(member(layer, name)) for prefix, layer in layers.items()}, kind)
            for name, kind in (("self_attn", "Attention"), ("mlp", "MLP"))
        )
        for prefix, mlp in mlps.items():
            activation = member(mlp, "act_fn")
            activation = unwrap(activation) if isinstance(activation, torch.nn.Module) else activation
            if type(activation) is not torch.nn.SiLU and activation is not torch.nn.functional.silu:
                check_class(activation, "SiLUActivation", prefix + "act_fn")
        normed, absent = self.family == "Qwen3", [None] * len(layers)
        fields = (
            self.gains(layers, "input_layernorm"),
            self.projections(attentions, "q_proj", "k_proj", "v_proj"),
            self.gains(attentions, "q_norm") if normed else absent,
            self.gains(attentions, "k_norm") if normed else absent,
            [self.family != "SmolLM3" or bool(attention.use_rope) for attention in attentions.values()],
            self.projections(attentions, "o_proj"),
            self.gains(layers, "post_attention_layernorm"),
            self.projections(mlps, "gate_proj", "up_proj"),
            self.projections(mlps, "down_proj"),
        )
        return tuple(map(Layer._make, zip(*fields, strict=True)))


class _Surveyor(_Reader):
    """Makes the reader's checks, and reads no values."""

    def check(self, tensor: Any, name: str) -> None:
        # Of FSDP2, which a rollout gathers: `sharded_units` refuses the others.
        super().check(tensor._local_tensor if hasattr(tensor, "placements") else tensor, name)

    def stack(self, groups: Sequence[Sequence[Linear]]) -> list[Stacked]:
        return [Stacked(None, [None] * len(group)) for group in groups]

    def tensor(self, tensor: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        self.check(tensor, name)
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
