"""Accelerate's wrappers of a module's `forward`. It is never imported here."""

from typing import Any

from grpokern._libraries.torch import defined_in


def has_hook(module: Any) -> bool:
    return "_hf_hook" in vars(module)


def forward_slot(module: Any) -> str:
    """The attribute that holds the module's `forward`, beneath any hook."""
    return "_old_forward" if has_hook(module) else "forward"


def is_hook_wrapper(module: Any, function: Any) -> bool:
    return has_hook(module) and defined_in(function) == "accelerate.hooks"


def active_hook(module: Any) -> str | None:
    """Names the module's hook, unless it only moves inputs to where the weights are."""
    return _active(module._hf_hook)


def _active(hook: Any) -> str | None:
    kind = type(hook)
    if kind.__module__ == "accelerate.hooks" and kind.__name__ == "SequentialHook":
        return next(filter(None, map(_active, hook.hooks)), None)
    if kind.__module__ == "accelerate.hooks" and kind.__name__ == "AlignDevicesHook":
        return "AlignDevicesHook for offloaded weights" if hook.offload else None
    return kind.__name__


def beneath_mixed_precision(function: Any) -> Any:
    """What `function` wraps, if it is one of the two wrappers of mixed precision. Otherwise None."""
    source = defined_in(function)
    if source == "accelerate.utils.operations":
        return function.__wrapped__.model_forward
    return function.__wrapped__ if source == "torch.amp.autocast_mode" else None
