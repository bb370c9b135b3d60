"""PEFT's wrappers and layers as they stand at this moment, read without importing PEFT or changing them."""

from typing import Any, NamedTuple

from grpokern._libraries.torch import children, member, unwrap


class LoraTerm(NamedTuple):
    """It adds scale * b(a(x)) to its layer's output."""

    a: Any
    b: Any
    scale: float
    variant: object  # None, or such as DoRA's, which computes something else


def _is(module: Any, source: str, name: str) -> bool:
    return (type(module).__module__, type(module).__name__) == (source, name)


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


def lora_terms(module: Any) -> tuple[Any, list[LoraTerm]]:
    """A LoRA layer's base layer, and what is added to that."""
    firsts, seconds = children(member(module, "lora_A")), children(member(module, "lora_B"))
    # PEFT would unmerge a disabled layer. We never write to the model, so we subtract instead.
    if module.disable_adapters:
        sign, names = -1, module.merged_adapters
    else:
        sign, names = 1, [] if module.merged else [key for key in module.active_adapters if key in firsts]
    variants = module.lora_variant
    terms = [LoraTerm(firsts[key], seconds[key], sign * module.scaling[key], variants.get(key)) for key in names]
    return member(module, "base_layer"), terms
