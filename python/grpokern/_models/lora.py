"""PEFT's layers as they stand at this moment, read without importing PEFT or changing them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from _grpokern import UnsupportedError
from grpokern._models.decoder import check_class, member, unwrap

_RANK_STEP = 8  # elements in the kernels' 16-byte loads


class Adapter(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float


class Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    adapters: list[Adapter]


class Stacked(NamedTuple):
    lowering: torch.Tensor | None
    adapters: Sequence[torch.Tensor | None]  # scaled


def active_module(module: Any) -> Any:
    """The copy that runs, if `modules_to_save` has wrapped this module."""
    module = unwrap(module)
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(name in module.modules_to_save for name in names):
        return unwrap(module.modules_to_save[names[0]])
    return unwrap(module.original_module)


def split_linear(module: Any, name: str) -> Linear:
    if type(module) is not torch.nn.Linear:
        module = active_module(module)
        if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
            return _split_lora(module, name)
        check_class(module, "Linear", name)
    return Linear(member(module, "weight"), member(module, "bias"), [])


def _split_lora(module: Any, name: str) -> Linear:
    weight, bias, adapters = split_linear(member(module, "base_layer"), name)
    firsts, seconds = member(module, "lora_A")._modules, member(module, "lora_B")._modules
    # PEFT would unmerge a disabled layer. We never write to the model, so we subtract instead.
    if module.disable_adapters:
        sign, names = -1, module.merged_adapters
    else:
        sign, names = 1, [] if module.merged else [key for key in module.active_adapters if key in firsts]
    for key in names:
        if key in module.lora_variant:
            variant = type(module.lora_variant[key]).__name__
            raise UnsupportedError(f"model: {name} uses {variant}, and only plain LoRA is supported")
        a, b, scale = member(firsts[key], "weight"), member(seconds[key], "weight"), sign * module.scaling[key]
        adapters.append(Adapter(a, b, scale))
        if (added := member(seconds[key], "bias")) is not None:
            bias = scale * added if bias is None else bias + scale * added
    return Linear(weight, bias, adapters)


def stack_adapters(groups: Sequence[Sequence[Linear]], dtype: torch.dtype) -> list[Stacked]:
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


def _stack_alike(groups: list[Sequence[Linear]], dtype: torch.dtype) -> list[Stacked]:
    firsts = [adapter.a for linear in groups[0] for adapter in linear.adapters]
    rank = -(-sum(len(a) for a in firsts) // _RANK_STEP) * _RANK_STEP
    lowering = firsts[0].new_zeros((len(groups), rank, firsts[0].shape[1]), dtype=dtype)
    seconds, start = [], 0
    for linears in zip(*groups, strict=True):
        second = lowering.new_zeros((len(groups), len(linears[0].weight), rank))
        for adapters in zip(*(linear.adapters for linear in linears), strict=True):
            a, b, scales = zip(*adapters, strict=True)
            end = start + len(a[0])
            lowering[:, start:end] = torch.stack(a)
            torch.mul(torch.stack(b), scales[0], out=second[:, :, start:end])
            start = end
        seconds.append(second.unbind())
    return list(map(Stacked, lowering.unbind(), zip(*seconds, strict=True)))
