"""PEFT's wrappers and layers as they stand at this moment, read without importing PEFT or changing them."""

from typing import Any, NamedTuple

from grpokern._libraries.torch import children, defined_in, unwrap


class LoraTerm(NamedTuple):
    """It adds scale * b(a(x)) to its layer's output."""

    a: Any
    b: Any
    scale: float
    variant: object  # None, or such as DoRA's, which computes something else
    dropout: Any  # the module that x goes through first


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
    return _is(module, "peft.tuners.lora.layer", "Linear")


def is_lora_stock(module: Any) -> bool:
    return defined_in(type(module).forward) == type(module).__module__


def will_unmerge(module: Any) -> bool:
    """Whether a call of this LoRA layer would first write to its weight."""
    return bool(module.merged_adapters and module.disable_adapters)


def lora_terms(module: Any) -> tuple[Any, list[LoraTerm]]:
    """A LoRA layer's base layer, and what is added to that."""
    parts = children(module)
    firsts, seconds, dropouts = children(parts["lora_A"]), children(parts["lora_B"]), children(parts["lora_dropout"])
    # PEFT would unmerge a disabled layer. We never write to the model, so we subtract instead.
    if module.disable_adapters:
        sign, names = -1, module.merged_adapters
    else:
        sign, names = 1, [] if module.merged else [key for key in module.active_adapters if key in firsts]
    variants = module.lora_variant
    terms = [
        LoraTerm(firsts[key], seconds[key], sign * module.scaling[key], variants.get(key), dropouts[key])
        for key in names
    ]
    return parts["base_layer"], terms
