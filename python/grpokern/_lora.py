"""PEFT's layers as they stand at this moment, read without importing PEFT or changing them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from _grpokern import UnsupportedError
from grpokern._model import check_class, check_tensor, unwrap

_RANK_STEP = 8  # elements in the kernels' 16-byte loads


class Adapter(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float


class Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    adapters: list[Adapter]


def active_module(module: Any) -> Any:
    """The copy that runs, if `modules_to_save` has wrapped this module."""
    module = unwrap(module)
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(name in module.modules_to_save for name in names):
        return module.modules_to_save[names[0]]
    return module.original_module


def split_linear(module: Any, name: str) -> Linear:
    module = active_module(module)
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        check_class(module, "Linear", name)
        return Linear(module.weight, module.bias, [])

    weight, bias, adapters = split_linear(module.base_layer, name)
    # PEFT would unmerge a disabled layer. We never write to the model, so we subtract instead.
    if module.disable_adapters:
        sign, names = -1, module.merged_adapters
    else:
        sign, names = 1, [] if module.merged else [key for key in module.active_adapters if key in module.lora_A]
    for key in names:
        if key in module.lora_variant:
            variant = type(module.lora_variant[key]).__name__
            raise UnsupportedError(f"model: {name} uses {variant}, and only plain LoRA is supported")
        a, b, scale = module.lora_A[key], module.lora_B[key], sign * module.scaling[key]
        check_tensor(a.weight, f"{name}.lora_A")
        check_tensor(b.weight, f"{name}.lora_B")
        adapters.append(Adapter(a.weight, b.weight, scale))
        if b.bias is not None:
            bias = scale * b.bias if bias is None else bias + scale * b.bias
    return Linear(weight, bias, adapters)


def stack_adapters(
    linears: Sequence[Linear], dtype: torch.dtype
) -> tuple[torch.Tensor | None, Sequence[torch.Tensor | None]]:
    """One A for all the adapters of layers that share an input, and for each layer a scaled B that picks its own."""
    firsts = [adapter.a for linear in linears for adapter in linear.adapters]
    if not firsts:
        return None, [None] * len(linears)
    used = sum(len(a) for a in firsts)
    rank, heights = -(-used // _RANK_STEP) * _RANK_STEP, [len(linear.weight) for linear in linears]
    lowering = firsts[0].new_zeros((rank, firsts[0].shape[1]), dtype=dtype)
    seconds = lowering.new_zeros((sum(heights), rank)).split(heights)
    start = 0
    for linear, second in zip(linears, seconds, strict=True):
        for a, b, scale in linear.adapters:
            lowering[start : start + len(a)] = a
            torch.mul(b, scale, out=second[:, start : start + len(a)])
            start += len(a)
    return lowering, seconds
