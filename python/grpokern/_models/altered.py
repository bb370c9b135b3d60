"""Finds code that was put into a module, and looks through what libraries put there without changing its maths."""

from functools import partial
from typing import Any

from torch import nn

from _grpokern import UnsupportedError
from grpokern._models.hub_kernels import kernel_functions, kernel_of
from grpokern._models.sharding import is_sharding_hook

NOISE = "model: NEFTune (neftune_noise_alpha) adds noise to its embeddings in training mode, which is not supported"
_INERT_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad", "output_capturing_hook")


def alteration(module: nn.Module) -> str | None:
    """What makes a call of `module` do more than its class's forward, with {} for the module's name."""
    attributes = module.__dict__
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            inert = getattr(hook, "__name__", "") in _INERT_HOOKS or (_is_neftune(hook) and not module.training)
            if not (inert or ignores_values(hook)):
                return "{} has a forward hook"
    if "forward" in attributes and "_orig_mod" not in module._modules and (found := _other_forward(module)):
        return found
    if "_kernel_funcs" in attributes:
        for function in kernel_functions(module):
            if found := alteration(function):
                return found.replace("{}", f"{function.kernel_layer_name} in {{}}")
    return None


def ignores_values(hook: Any) -> bool:
    """Whether a forward hook is FSDP2's, or that of TRL's `activation_offloading`."""
    return is_sharding_hook(hook) or getattr(hook, "__module__", None) == "trl.models.activation_offloading"


def check_noiseless(embedding: nn.Module) -> None:
    """The size of the noise depends on the length of a row, so packing would change it too."""
    if embedding.training and any(map(_is_neftune, embedding._forward_hooks.values())):
        raise UnsupportedError(NOISE)


def _is_neftune(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "neftune_post_forward_hook"


def _other_forward(module: Any) -> str | None:
    replaced = "the forward of {} was replaced"
    forward = vars(module)["forward"]
    forward = getattr(forward, "grpokern_replaced", forward)  # score() is running in another thread
    if forward is None:
        return None
    # Regional compilation makes shallow copies, whose methods may stay bound to the original.
    if getattr(getattr(forward, "__self__", module), "_parameters", None) is not module._parameters:
        return replaced
    while True:
        function: Any = forward.func if isinstance(forward, partial) else getattr(forward, "__func__", forward)
        # A wrapper takes on the name and module of what it wraps, but not its globals.
        source = getattr(function, "__globals__", {}).get("__name__")
        if source == "accelerate.hooks" and "_hf_hook" in vars(module):
            if hook := _active_hook(module._hf_hook):
                return f"{{}} has Accelerate's {hook}"
            forward = module._old_forward
        elif isinstance(forward, partial):
            return replaced
        elif source == "accelerate.utils.operations":  # mixed precision: this, around autocast
            forward = function.__wrapped__.model_forward
        elif source == "torch.amp.autocast_mode":
            forward = function.__wrapped__
        elif source == "trl.trainer.utils":  # its fused head passes ordinary calls on
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            if "original_forward" not in cells:
                return None
            forward = cells["original_forward"].cell_contents
        else:
            break
    if kernel := kernel_of(module, function):
        return None if kernel.is_default else f"{{}} runs the kernel {kernel.source} in place of transformers' choice"
    own = type(module).forward
    while own is not None and own is not function:  # the class's may have been wrapped since this was bound
        own = getattr(own, "__wrapped__", None)
    return replaced if own is None else None


def _active_hook(hook: Any) -> str | None:
    """Names a hook of Accelerate's, unless it only moves inputs to where the weights are."""
    kind = type(hook)
    if kind.__module__ == "accelerate.hooks" and kind.__name__ == "SequentialHook":
        return next(filter(None, map(_active_hook, hook.hooks)), None)
    if kind.__module__ == "accelerate.hooks" and kind.__name__ == "AlignDevicesHook":
        return "AlignDevicesHook for offloaded weights" if hook.offload else None
    return kind.__name__
