"""Finds code that was put into a model, and looks through what libraries put there without changing its maths."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

from _grpokern import UnsupportedError
from grpokern._libraries import accelerate, trl
from grpokern._libraries.kernels import FUNCTIONS, kernel_functions, kernel_of
from grpokern._libraries.peft import active_module
from grpokern._libraries.torch import (
    all_modules,
    checkpointed_module,
    compiled_module,
    defined_in,
    forward_hooks,
    has_backward_hooks,
    input_hooks,
    is_copy_of,
    not_bare,
    output_hooks,
    unwrap,
)
from grpokern._libraries.transformers import is_inert_hook, is_neftune_hook
from grpokern._models.description import Delta, Description, Experts
from grpokern._models.sharding import is_sharding_hook

NOISE = "model: NEFTune (neftune_noise_alpha) adds noise to its embeddings in training mode, which is not supported"
_TAPS = 4
_LIBRARIES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")


def check_unmodified(model: Description) -> None:
    """The engine reads weights and runs no module, so it would skip any code that was put in."""
    decoder, frame, name = model.decoder, model.frame, model.family.name
    if type(decoder).forward.__qualname__.removesuffix(".forward") not in model.family.decoders:
        raise UnsupportedError(f"model: {type(decoder).__name__} has its own forward, which the engine would skip")
    check_noiseless(frame.embedding)
    for module in not_bare(all_modules(decoder), FUNCTIONS):
        if found := alteration(module):
            raise UnsupportedError(f"model: {found.replace('{}', model.name_of(module))}, which the engine would skip")

    check_class(model, frame.embedding, name("Embedding"), active_module)
    check_class(model, frame.final_norm.module, name("RMSNorm"), active_module)
    for layer in model.layers:
        for kind, module in layer.containers.items():
            check_class(model, module, name(kind))
        for norm in layer.norms:
            check_class(model, norm.module, name("RMSNorm"), active_module)
        if not is_silu(activation := layer.mlp.activation) and not is_gelu(activation):
            where, kind = model.name_of(layer.mlp.block.module), type(activation).__name__
            raise UnsupportedError(
                f"model: the activation of {where} is a {kind}. Only SiLU and GELU by tanh are supported"
            )
        beside = layer.mlp.shared if isinstance(layer.mlp, Experts) else layer.token_gate
        if beside and not (is_gelu if is_gelu(activation) else is_silu)(beside.activation):
            where = model.name_of(layer.module)
            raise UnsupportedError(f"model: the activations in {where} differ, which is not supported")
    if inputs := frame.layer_inputs:
        check_class(model, inputs.embedding, name("Embedding"), active_module)
        check_class(model, inputs.norm.module, name("RMSNorm"), active_module)
    for delta in model.deltas:
        check_class(model, delta.norm.module, name("RMSNormGated"), active_module)
        check_convolution(model, delta)


def check_convolution(model: Description, delta: Delta) -> None:
    """transformers reads its weight and never calls it, so an adapter on it would do nothing."""
    check_class(model, delta.convolution, "Conv1d")
    if delta.convolution.bias is not None or delta.convolution.kernel_size != (_TAPS,):
        name = model.name_of(delta.convolution)
        raise UnsupportedError(f"model: {name} must have {_TAPS} taps and no bias. Others are not supported")


def check_class(model: Description, module: Any, expected: str, inside: Any = unwrap) -> None:
    if type(module).__name__ == expected and type(module).__module__.startswith(_LIBRARIES):
        return  # the usual case, and this runs for every part in every call
    is_module = isinstance(module, nn.Module)
    kind = own_class(inside(module) if is_module else module, expected)
    if kind.__name__ != expected or not kind.__module__.startswith(_LIBRARIES):
        name, found = model.name_of(module) if is_module else "a part", f"{kind.__module__}.{kind.__name__}"
        raise UnsupportedError(f"model: {name} is a {found}, and the engine only runs a plain {expected} there")


def own_class(module: Any, name: str) -> type:
    """Looks through the subclass that FSDP2 makes when it shards a module of the class `name`."""
    kind: type = type(module)
    return kind.__bases__[-1] if kind.__name__ == f"FSDP{name}" else kind


def is_stock(module: Any, name: str) -> bool:
    """Whether its `forward` is that of the library's class of this name."""
    forward: Any = getattr(type(module), "forward", None)
    return getattr(forward, "__qualname__", "") == f"{name}.forward" and is_library_code(forward)


@lru_cache(256)
def is_library_code(function: Any) -> bool:
    """With all that it wraps. `kernels` turns some functions into modules."""
    source = defined_in(function) or type(function).__module__
    inner = getattr(function, "__dict__", {}).get("__wrapped__")
    return source.startswith(("torch.", "transformers.", "kernels.")) and (inner is None or is_library_code(inner))


def why_it_may_interfere(module: nn.Module) -> str | None:
    """For a layer or a module around it: code that runs before the layer, and might change it or run it again later."""
    if not all(is_inert_hook(hook) or ignores_values(hook) for hook in input_hooks(module)):
        return "{} has a forward pre-hook"
    if checkpointed_module(module) is not None:
        return "{} is checkpointed as a whole"
    return _other_forward(module) if "forward" in vars(module) and compiled_module(module) is None else None


def is_silu(activation: Any) -> bool:
    inner = unwrap(activation) if isinstance(activation, nn.Module) else activation
    return activation is silu or is_stock(inner, "SiLU") or is_stock(inner, "SiLUActivation")


def is_gelu(activation: Any) -> bool:
    """By tanh."""
    inner = unwrap(activation) if isinstance(activation, nn.Module) else activation
    return is_stock(inner, "GELUTanh") or is_stock(inner, "NewGELUActivation")


def why_it_must_run(module: nn.Module) -> str | None:
    """As `alteration`, for a pass that has a backward and gathers no weights."""
    if has_backward_hooks(module):
        return "{} has a backward hook"
    if accelerate.has_hook(module):  # it may move the part's inputs to another device
        return "{} has a hook of Accelerate's"
    return "{} is sharded by itself" if any(map(is_sharding_hook, forward_hooks(module))) else alteration(module)


def alteration(module: nn.Module) -> str | None:
    """What makes a call of `module` do more than its class's forward, with {} for the module's name."""
    for hook in forward_hooks(module):
        if trl.embedding_cast(hook) and isinstance(active_module(module), nn.Embedding):
            continue  # see `rounds_output`
        if not (is_inert_hook(hook) or (is_neftune_hook(hook) and not module.training) or ignores_values(hook)):
            return "{} has a forward hook"
    if "forward" in module.__dict__ and compiled_module(module) is None and (found := _other_forward(module)):
        return found
    for function in kernel_functions(module):
        if found := alteration(function):
            return found.replace("{}", f"{function.kernel_layer_name} in {{}}")
    return None


def ignores_values(hook: Any) -> bool:
    return is_sharding_hook(hook) or trl.is_offloading_hook(hook)


def rounds_output(embedding: nn.Module) -> bool:
    """Whether TRL, having made a tied head fp32, casts the embedding's output back to 16 bits."""
    return any(trl.embedding_cast(hook) not in (None, torch.float32) for hook in output_hooks(embedding))


def check_noiseless(embedding: nn.Module) -> None:
    """The size of the noise depends on the length of a row, so packing would change it too."""
    if embedding.training and any(map(is_neftune_hook, output_hooks(embedding))):
        raise UnsupportedError(NOISE)


def _other_forward(module: Any) -> str | None:
    replaced = "the forward of {} was replaced"
    forward = vars(module)["forward"]
    forward = getattr(forward, "grpokern_replaced", forward)  # score() is running in another thread
    if forward is None:
        return None
    # Regional compilation makes shallow copies, whose methods may stay bound to the original.
    if not is_copy_of(module, getattr(forward, "__self__", module)):
        return replaced
    while True:
        function = forward.func if isinstance(forward, partial) else getattr(forward, "__func__", forward)
        if accelerate.is_hook_wrapper(module, function):
            if hook := accelerate.active_hook(module):
                return f"{{}} has Accelerate's {hook}"
            forward = getattr(module, accelerate.forward_slot(module))
        elif isinstance(forward, partial):
            return replaced
        elif (inner := accelerate.beneath_mixed_precision(function)) is not None:
            forward = inner
        elif trl.is_fp32_head(module, function):
            return None
        elif trl.is_fused_head(function):
            if (forward := trl.beneath_fused_head(function)) is None:
                return None
        else:
            break
    if kernel := kernel_of(module, function):
        return None if kernel.is_default else f"{{}} runs the kernel {kernel.source} in place of transformers' choice"
    own = type(module).forward
    while own is not None and own is not function:  # the class's may have been wrapped since this was bound
        own = getattr(own, "__wrapped__", None)
    return replaced if own is None else None
