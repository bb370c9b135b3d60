"""Tells the Hub kernels that transformers picks, which compute what the module's class does, from any others.

`kernels` binds a downloaded class's `forward` to the module. It is never imported here, and nothing is downloaded.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from _grpokern import UnsupportedError
from grpokern._libraries.accelerate import forward_slot

FUNCTIONS = "_kernel_funcs"  # the attribute that holds a module's `kernel_functions`


class Kernel(NamedTuple):
    source: str
    is_default: bool  # transformers' own table names it for this kind of module
    has_backward: bool


_defaults: dict[tuple[str, Any], Kernel] = {}  # by the kind of module and the function


def kernel_of(module: Any, function: Any) -> Kernel | None:
    """The Hub kernel that `function` is, as the forward of `module`."""
    kind = getattr(type(module), "kernel_layer_name", None)
    if kind is None or not hasattr(function, "__code__"):
        return None
    if (kind, function) in _defaults:
        return _defaults[kind, function]
    # `kernels` keeps each class that it has loaded. The mark on the module would outlast a forward put over it.
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    loaded = getattr(decorator, "__globals__", {}).get("_CACHED_LAYER", {})
    found = [_describe(kind, repo, layer) for repo, layer in list(loaded.items()) if layer.forward is function]
    for kernel in found:
        if kernel.is_default:
            return _defaults.setdefault((kind, function), kernel)
    if found:
        return found[0]
    # Should a release keep them elsewhere, go by the mark and the name of the class.
    repo = vars(module).get("_kernel_repo")
    if repo is None or repo in loaded or hasattr(function, "__wrapped__"):
        return None
    name = getattr(repo, "layer_name", "")
    if function.__qualname__.split(".")[-2:] != [name, "forward"]:
        return None
    return _describe(kind, repo, function.__globals__.get(name))


def _identity(repo: Any) -> tuple[str | None, ...]:
    """Without the version, which a user may pin."""
    return getattr(repo, "_repo_id", None), getattr(repo, "layer_name", None), getattr(repo, "func_name", None)


def _describe(kind: str, repo: Any, layer: Any) -> Kernel:
    integration = sys.modules.get("transformers.integrations.hub_kernels")
    table: Any = getattr(integration, "get_kernel_mapping_transformers", dict)
    mode = sys.modules["kernels"].Mode
    modes = [
        listed_for
        for choice in table().get(kind, {}).values()
        for listed_for, default in (choice if isinstance(choice, dict) else {mode.TRAINING: choice}).items()
        if _identity(default) == _identity(repo)
    ]
    trains = not modes or any(mode.TRAINING in listed_for for listed_for in modes)
    source = ":".join(filter(None, _identity(repo)))  # str(repo) may ask the Hub
    return Kernel(source, bool(modes), trains and getattr(layer, "has_backward", True))


def kernel_functions(module: Any) -> Iterable[Any]:
    """Functions that `module` calls, such as RoPE, which `kernels` has made into modules outside the model's tree."""
    functions: dict[str, Any] | None = module.__dict__.get(FUNCTIONS)
    return functions.values() if functions else ()


def make_differentiable(modules: Iterable[Any]) -> None:
    """Takes off kernels that have no backward, as `model.train()` would. They would cut the gradient in silence.

    They stay off, since gradient checkpointing runs the modules again during backward.
    """
    for module in modules:
        attributes = vars(module)
        if FUNCTIONS in attributes:
            make_differentiable(kernel_functions(module))
        if "forward" not in attributes:
            continue
        slot = forward_slot(module)
        kernel = kernel_of(module, getattr(attributes.get(slot), "__func__", None))
        if kernel is None or kernel.has_backward:
            continue
        if not kernel.is_default:
            raise UnsupportedError(f"model: its kernel {kernel.source} has no backward. Call model.train()")
        attributes[slot] = type(module).forward.__get__(module)
        attributes.pop("_kernel_repo", None)
