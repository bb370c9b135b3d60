"""PEFT's wrappers and layers as they stand at this moment, read without importing PEFT or changing them."""

from typing import Any

from grpokern._libraries.torch import defined_in, unwrap

# (a, b, scale, variant, dropout) adds scale * b(a(dropout(x))) to its layer's output, unless it has a variant, such as
# DoRA's. It is no named tuple, since each call makes hundreds.
LoraTerm = tuple[Any, Any, float, object, Any]


def _is(module: Any, source: str, name: str) -> bool:
    kind = type(module)
    return kind.__name__ == name and kind.__module__ == source


def base_model(model: Any) -> Any:
    """The HF model inside a PEFT model, and any other model as it is."""
    if _is(model, "peft.mixed_model", "PeftMixedModel"):
        return model.base_model.model
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def active_module(module: Any) -> Any:
    """The copy that runs, if `modules_to_save` has wrapped this module."""
    if not module._modules:
        return module
    module = unwrap(module)
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(name in module.modules_to_save for name in names):
        return unwrap(module.modules_to_save[names[0]])
    return unwrap(module.original_module)


def adapter_state(module: Any) -> object:
    """Changes when the module's adapters are switched."""
    return [str(getattr(module, name, None)) for name in ("active_adapters", "disable_adapters", "merged")]


def is_lora_linear(module: Any) -> bool:
    return _is(module, "peft.tuners.lora.layer", "Linear") or _is(module, "peft.tuners.lora.bnb", "Linear4bit")


def parameter_adapters(module: Any) -> list[Any]:
    """The LoRA layers that `target_parameters` has put around a module, one for each `parameter_name`."""
    found = []
    while _is(module, "peft.tuners.lora.layer", "ParamWrapper"):
        found.append(module)
        module = module.base_layer
    return found


def beneath_adapters(module: Any) -> Any:
    return wrappers[-1].base_layer if (wrappers := parameter_adapters(module)) else module


def is_lora_stock(module: Any) -> bool:
    return defined_in(type(module).forward) == type(module).__module__


def will_unmerge(module: Any) -> bool:
    """Whether a call of this LoRA layer would first write to its weight."""
    return bool(module.merged_adapters and module.disable_adapters)


def lora_terms(module: Any) -> tuple[Any, list[LoraTerm]]:
    """A LoRA layer's base layer, and what is added to that."""
    parts = module._modules
    firsts, seconds, dropouts = parts["lora_A"]._modules, parts["lora_B"]._modules, parts["lora_dropout"]._modules
    # PEFT would unmerge a disabled layer. We never write to the model, so we subtract instead.
    if module.disable_adapters:
        sign, names = -1, module.merged_adapters
    else:
        sign, names = 1, () if module.merged_adapters else module.active_adapters
    terms = []
    for key in names:
        if key in firsts:
            terms.append(
                (firsts[key], seconds[key], sign * module.scaling[key], module.lora_variant.get(key), dropouts[key])
            )
    return parts["base_layer"], terms
