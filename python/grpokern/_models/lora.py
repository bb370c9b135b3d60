"""Splits a projection into its matrix and its LoRA adapters, and stacks those for the engine."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from _grpokern import UnsupportedError
from grpokern._libraries.bitsandbytes import is_linear_4bit
from grpokern._libraries.peft import (
    LoraTerm,
    active_module,
    beneath_adapters,
    is_lora_linear,
    lora_terms,
    parameter_adapters,
)
from grpokern._libraries.torch import member
from grpokern._models.altered import check_class
from grpokern._models.description import Description
from grpokern._models.quantised import Quantised, read_quantised, why_unreadable

_RANK_STEP = 8  # elements in the kernels' 16-byte loads


class Adapter(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float


class Split(NamedTuple):
    weight: torch.Tensor | Quantised
    bias: torch.Tensor | None
    adapters: list[Adapter]


class Stacked(NamedTuple):
    lowering: torch.Tensor | None
    adapters: Sequence[torch.Tensor | None]  # scaled


def split_linear(model: Description, module: Any) -> Split:
    if type(module) is not torch.nn.Linear:
        if is_lora_linear(module):
            return _split_lora(model, module)
        if isinstance(module, torch.nn.Module) and (inner := active_module(module)) is not module:
            return split_linear(model, inner)
        if is_linear_4bit(module):
            if text := why_unreadable(module):
                raise UnsupportedError(f"model: {text.replace('{}', model.name_of(module))}, which is not supported")
            return Split(read_quantised(module), member(module, "bias"), [])
        if method := getattr(getattr(model.decoder, "hf_quantizer", None), "quantization_config", None):
            raise UnsupportedError(
                f"model: {model.name_of(module)} is a {type(module).__name__}, from a {type(method).__name__}. "
                "Of quantised weights, only bitsandbytes' NF4 and FP4 are supported"
            )
        check_class(model, module, "Linear")
    return Split(member(module, "weight"), member(module, "bias"), [])


def _split_lora(model: Description, module: Any) -> Split:
    base, terms = lora_terms(module)
    return _with_terms(model, module, terms, split_linear(model, base))


def split_parameter(model: Description, module: Any, name: str) -> Split:
    """Of a module that is no Linear. If it has a matrix for each expert, so have the adapters: see `stack_experts`."""
    split = Split(member(beneath_adapters(module), name), None, [])
    for wrapper in parameter_adapters(module):
        if wrapper.parameter_name == name:
            split = _with_terms(model, wrapper, lora_terms(wrapper)[1], split)
    return split


def _with_terms(model: Description, module: Any, terms: list[LoraTerm], base: Split) -> Split:
    weight, bias, adapters = base
    for a, b, scale, variant, _ in terms:
        if variant is not None:
            name, kind = model.name_of(module), type(variant).__name__
            raise UnsupportedError(f"model: {name} uses {kind}, and only plain LoRA is supported")
        adapters.append(Adapter(member(a, "weight"), member(b, "weight"), scale))
        if (added := member(b, "bias")) is not None:
            bias = scale * added if bias is None else bias + scale * added
    return Split(weight, bias, adapters)


def stack_adapters(groups: Sequence[Sequence[Split]], dtype: torch.dtype) -> list[Stacked]:
    """For each group of layers that share an input: one A for all their adapters, and for each a B that picks its own.

    Groups that are alike are made together, so a model takes a few dozen torch calls and not a few thousand.
    """
    stacked = [Stacked(None, [None] * len(group)) for group in groups]
    alike = defaultdict(list)
    for index, group in enumerate(groups):
        kind = tuple(
            (place, linear.weight.shape, a.shape, a.dtype, b.dtype, scale)
            for place, linear in enumerate(group)
            for a, b, scale in linear.adapters
        )
        if kind:
            alike[kind].append(index)
    for indices in alike.values():
        for index, made in zip(indices, _stack_alike([groups[index] for index in indices], dtype), strict=True):
            stacked[index] = made
    return stacked


def stack_experts(adapters: Sequence[Adapter], experts: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """[experts, rank, k] and [experts, n, rank], from PEFT's [experts x rank, k] and [n, rank x experts]."""
    firsts = torch.cat([a.unflatten(0, (experts, -1)).to(dtype) for a, _, _ in adapters], 1)
    seconds = torch.cat(
        [(scale * b).to(dtype).unflatten(1, (-1, experts)).permute(2, 0, 1) for _, b, scale in adapters], 2
    )
    padding = -firsts.shape[1] % _RANK_STEP
    return pad(firsts, (0, 0, 0, padding)).contiguous(), pad(seconds, (0, padding)).contiguous()


def _stack_alike(groups: list[Sequence[Split]], dtype: torch.dtype) -> list[Stacked]:
    firsts = [adapter.a for linear in groups[0] for adapter in linear.adapters]
    rank = -(-sum(len(a) for a in firsts) // _RANK_STEP) * _RANK_STEP
    lowering = firsts[0].new_zeros((len(groups), rank, firsts[0].shape[1]), dtype=dtype)
    seconds, start = [], 0
    for linears in zip(*groups, strict=True):
        second = lowering.new_zeros((len(groups), linears[0].weight.shape[0], rank))
        for adapters in zip(*(linear.adapters for linear in linears), strict=True):
            a, b, scales = zip(*adapters, strict=True)
            end = start + len(a[0])
            lowering[:, start:end] = torch.stack(a)
            torch.mul(torch.stack(b), scales[0], out=second[:, :, start:end])
            start = end
        seconds.append(second.unbind())
    return list(map(Stacked, lowering.unbind(), zip(*seconds, strict=True)))
