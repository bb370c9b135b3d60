"""torch's internals: most for speed, and some because nothing public shows them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.storage
from torch import Tensor, nn

FSDP2 = "torch.distributed.fsdp._fully_shard"  # where its hooks and wrappers are defined
FSDP1_MARK = "_fsdp_flattened"  # on its parameters
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
COMPILED_CALL = "_compiled_call_impl"  # where `module.compile()` leaves what runs in place of a call

below_autograd = torch._C._AutoDispatchBelowAutograd  # a `with` in which ops record no gradient

# By `storage_key`, what a thread enters before it moves a storage to shared memory, and the lock of that table.
storage_moves: dict[int, Any] = torch.storage._share_memory_map
storage_moves_lock = torch.storage._share_memory_lock


def storage_key(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def raw_stream(device: torch.device) -> int:
    """The public call would make a Stream object each time."""
    return torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a few launches."""
    torch._foreach_copy_(list(targets), list(sources))


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def was_never_written(tensor: Tensor) -> bool:
    """False if that can't be told without reading it."""
    return not tensor.is_inference() and tensor._version == 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """They rise with each change in place."""
    return [tensor._version for tensor in tensors]


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, with no autograd node; any other tensor as it is."""
    return tensor._local_tensor if hasattr(tensor, "placements") else tensor


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_marks(modules: list[nn.Module]) -> tuple[set[type], set[str]]:
    """The classes of the modules' parameters, and the names of all attributes that were set on any."""
    found = [parameter for module in modules for parameter in module._parameters.values() if parameter is not None]
    return set(map(type, found)), set().union(*map(vars, found))


def own_tensors(module: nn.Module) -> tuple[Any, ...]:
    """Its parameters and buffers, some of which may be None."""
    return (*module._parameters.values(), *module._buffers.values())


def optional_member(module: Any, name: str) -> Any:
    """`getattr(module, name, None)`, sooner."""
    own = getattr(module, "__dict__", {})
    if name in own:
        return own[name]
    if name in (modules := own.get("_modules", ())):
        return modules[name]
    return getattr(module, name, None)


def member(module: Any, name: str) -> Any:
    """A parameter or submodule, as `getattr` gives it. That is slow, as it finds them only after an AttributeError."""
    own = module.__dict__
    if name not in own:
        if name in (parameters := own["_parameters"]):
            return parameters[name]
        if name in (modules := own["_modules"]):
            return modules[name]
    return getattr(module, name)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """What `model.modules()` yields, parents first, without the names that take most of its time."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def not_bare(modules: list[nn.Module], attribute: str) -> list[nn.Module]:
    """Those with any hook, a `forward` of their own, or this attribute. Few have, and a LoRA model has thousands."""
    return [
        module
        for module in modules
        if (own := module.__dict__)["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or attribute in own
    ]


def is_copy_of(module: nn.Module, other: object) -> bool:
    """Whether the two are one module, or shallow copies of one."""
    return getattr(other, "_parameters", None) is module._parameters


def compiled_module(module: nn.Module) -> Any:
    """What `torch.compile` has wrapped in `module`, or None."""
    return module._modules.get("_orig_mod")


def checkpointed_module(module: nn.Module) -> Any:
    """What `module` wraps, if it is torch's CheckpointWrapper. Otherwise None."""
    forward = type(module).forward
    wraps = forward.__module__ == _CHECKPOINTING and forward.__qualname__ == "CheckpointWrapper.forward"
    return module._checkpoint_wrapped_module if wraps else None


def unwrap_whole(module: Any) -> Any:
    """Looks through torch.compile and DDP."""
    while True:
        if "module" in module._modules and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def unwrap(module: Any) -> Any:
    """Also through the wrappers that checkpoint or offload activations."""
    module = unwrap_whole(module)
    while "_checkpoint_wrapped_module" in module._modules and type(module).forward.__module__ == _CHECKPOINTING:
        module = unwrap_whole(module._checkpoint_wrapped_module)
    return module


def input_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def output_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def forward_hooks(module: nn.Module) -> tuple[Any, ...]:
    """Those before the call too."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return ()
    return (*module._forward_hooks.values(), *module._forward_pre_hooks.values())


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def is_linear_stock() -> bool:
    return defined_in(nn.Linear.forward) == nn.modules.linear.__name__


def defined_in(function: Any) -> str:
    """The name of a function's module. A wrapper takes on the `__module__` of what it wraps, but not its globals."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
