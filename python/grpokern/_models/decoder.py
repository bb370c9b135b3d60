"""Finds the decoder in a wrapped model, and refuses one whose maths we don't implement."""

from typing import Any

import torch
from torch import nn

from _grpokern import UnsupportedError
from grpokern._models.altered import alteration, check_noiseless
from grpokern._models.sharding import all_modules

# The prefix of each family's class names. All share one layout of modules.
FAMILIES = {"qwen2": "Qwen2", "qwen3": "Qwen3", "llama": "Llama", "mistral": "Mistral", "smollm3": "SmolLM3"}
_FIXED_ROPE = ("default", "linear", "yarn", "llama3")
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_LIBRARIES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")


def unwrap(module: Any) -> Any:
    """Looks through torch.compile, DDP, and torch's wrappers that checkpoint or offload activations."""
    module = _unwrap_whole(module)
    while "_checkpoint_wrapped_module" in module._modules and type(module).forward.__module__ == _CHECKPOINTING:
        module = _unwrap_whole(module._checkpoint_wrapped_module)
    return module


def _unwrap_whole(module: Any) -> Any:
    """Not through checkpointing, which around a whole model would replay its head without score()."""
    while True:
        if "module" in module._modules and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def member(module: Any, name: str) -> Any:
    """A parameter or submodule, as `getattr` gives it. That is slow, as it finds them only after an AttributeError."""
    if name not in module.__dict__:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._modules:
            return module._modules[name]
    return getattr(module, name)


def inner_model(model: Any) -> Any:
    """The HF model inside a PEFT, DDP or compiled model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Hugging Face or PEFT model, got {type(model).__name__}")
    model = _unwrap_whole(model)
    if (type(model).__module__, type(model).__name__) == ("peft.mixed_model", "PeftMixedModel"):
        return _unwrap_whole(model.base_model.model)
    return _unwrap_whole(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def find_decoder(model: Any) -> Any:
    """`inner_model`, if it is a ...ForCausalLM that we support."""
    outer, model = model, inner_model(model)
    peft = getattr(_unwrap_whole(outer), "active_peft_config", None)
    if peft is not None and peft.is_prompt_learning:
        raise UnsupportedError(f"model: PEFT's {peft.peft_type.value} is not supported")
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    if family is None or not any(cls.__name__ == f"{family}ForCausalLM" for cls in type(model).__mro__):
        supported = ", ".join(f"{prefix}ForCausalLM" for prefix in FAMILIES.values())
        raise UnsupportedError(f"model: {type(model).__name__} is not supported. These are: {supported}")
    return model


def layers_of(decoder: Any) -> list[Any]:
    return [unwrap(layer) for layer in list(decoder.model.layers)[: decoder.config.num_hidden_layers]]


def check_positions(decoder: Any, tokens: int) -> None:
    """Refuses what would make attention over `tokens` tokens other than plain causal attention with fixed RoPE."""
    rope = decoder.model.rotary_emb.rope_type
    if rope not in _FIXED_ROPE:
        raise UnsupportedError(f"model: RoPE type '{rope}' depends on the length, and is not supported")
    if getattr(decoder.config, "is_causal", True) is False:
        raise UnsupportedError("model: attention that is not causal (config.is_causal) is not supported")
    default = decoder.config.sliding_window if decoder.config.model_type == "mistral" else None
    for layer in layers_of(decoder):
        window = getattr(member(layer, "self_attn"), "sliding_window", default)
        if window is not None and tokens > window:
            raise UnsupportedError(
                f"model: a sequence of {tokens} tokens would exceed its sliding window of {window}, "
                "and sliding windows are not supported"
            )


def check_unmodified(decoder: Any) -> None:
    """The engine reads weights and runs no module, so it would skip any code that was put in."""
    family = FAMILIES[decoder.config.model_type]
    if type(decoder).forward.__qualname__ != f"{family}ForCausalLM.forward":
        raise UnsupportedError(f"model: {type(decoder).__name__} has its own forward, which the engine would skip")
    if decoder.config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"model: the activation '{decoder.config.hidden_act}' is not supported, only SiLU")
    check_noiseless(decoder.model.embed_tokens)
    for module in all_modules(decoder):
        if found := alteration(module):
            name = next(name for name, other in decoder.named_modules() if other is module)
            raise UnsupportedError(f"model: {found.replace('{}', name or 'the model')}, which the engine would skip")


def own_class(module: Any, name: str) -> type:
    """Looks through the subclass that FSDP2 makes when it shards a module of the class `name`."""
    kind: type = type(module)
    return kind.__bases__[-1] if kind.__name__ == f"FSDP{name}" else kind


def check_class(module: Any, expected: str, name: str) -> None:
    kind = own_class(module, expected)
    if kind.__name__ != expected or not kind.__module__.startswith(_LIBRARIES):
        found = f"{kind.__module__}.{kind.__name__}"
        raise UnsupportedError(f"model: {name} is a {found}, and the engine only runs a plain {expected} there")


def check_tensor(tensor: torch.Tensor, name: str) -> None:
    """Comes before any address is read."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.is_floating_point() or tensor.itemsize < 2:
        kind = f"{type(tensor).__name__} of {tensor.dtype}"
        raise UnsupportedError(f"model: {name} is a {kind}. Quantised and sharded weights are not supported")


def check_device(device: torch.device, name: str) -> None:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"model: {name} is on the {device.type} device, and only cpu and cuda are supported")
