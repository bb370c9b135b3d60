"""Makes an FSDP2 model's weights whole for a rollout, and refuses other sharding before any address is read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from _grpokern import UnsupportedError
from grpokern._libraries.torch import FSDP1_MARK, FSDP2, all_modules, defined_in, local_part, parameter_marks
from grpokern._libraries.transformers import is_tensor_parallel

_held: WeakSet[nn.Module] = WeakSet()  # FSDP2 units that an enclosing `gathered` will reshard


def is_sharding_hook(hook: Any) -> bool:
    """Whether `hook` is one of FSDP2's own, whose work `gathered` does."""
    return (getattr(hook, "__module__", None) or "").startswith(FSDP2)


def _instances(modules: list[nn.Module], package: str, name: str) -> list[Any]:
    # Nothing is an instance of a class that was never imported.
    kind = getattr(sys.modules.get(package), name, None)
    if kind is None or not any(issubclass(found, kind) for found in set(map(type, modules))):
        return []
    return [module for module in modules if isinstance(module, kind)]


def _refuse(sharding: str) -> UnsupportedError:
    return UnsupportedError(f"model: it is sharded by {sharding}, which is not supported. DDP and FSDP2 are")


def sharded_units(model: nn.Module) -> list[Any]:
    """The FSDP2 units of `model`. Raises for other sharding, alike on every rank and with no communication."""
    modules = all_modules(model)
    if _instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        raise _refuse("FSDP1 (FullyShardedDataParallel)")
    units = _instances(modules, "torch.distributed.fsdp", "FSDPModule")
    kinds, marks = parameter_marks(modules)
    if is_tensor_parallel(modules):
        raise _refuse("tensor parallelism")
    if "ds_id" in marks:
        raise _refuse("DeepSpeed ZeRO-3")
    if FSDP1_MARK in marks:
        raise _refuse("FSDP1 (FullyShardedDataParallel)")
    if not units and ("placements" in marks or any(hasattr(kind, "placements") for kind in kinds)):
        raise _refuse("tensor parallelism (DTensor weights)")
    return units


def is_sharded(model: nn.Module) -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized() and bool(sharded_units(model))


@contextmanager
def gathered(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Inside, the parameters of `model` are plain whole tensors. Gives this rank's shards of them, if it gathered.

    Under FSDP2 every rank must enter, as for a forward pass. There is no communication after that, so ranks
    may then run for different numbers of steps. The model must not be called inside: its hooks would reshard it.
    """
    units = [unit for unit in sharded_units(model) if unit not in _held]
    if not units:
        yield []
        return
    _held.update(units)
    try:
        # FSDP2 keeps the tensors that it makes here for training, so they must not be inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            # A forward pass with no backward leaves some units whole, and those copies miss later updates.
            for unit in units:
                unit.reshard()
            shards = [local_part(parameter).detach() for parameter in model.parameters()]
            for unit in units:
                unit.unshard()
        if any(hasattr(parameter, "placements") for parameter in model.parameters()):
            raise _refuse("tensor parallelism, or by an FSDP2 wrapper outside the module that was given")
        yield shards
    finally:
        for unit in units:
            _held.discard(unit)
            unit.reshard()


@contextmanager
def agreed(model: nn.Module) -> Iterator[None]:
    """Under FSDP2, an UnsupportedError raised inside on any rank is raised on all.

    For checks that depend on a rank's own rows: a rank that went the stock way alone would wait for the others.
    """
    if not is_sharded(model):
        yield
        return
    refusal = None
    try:
        yield
    except UnsupportedError as error:
        refusal = str(error)
    refusals: list[str | None] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(refusals, refusal)
    if any(refusals):
        raise UnsupportedError(refusal or next(filter(None, refusals)))


def own_method(model: nn.Module, name: str) -> Any:
    """The instance's own method `name`, if any, without the wrappers of `register_fsdp_forward_method`."""
    method = wrapped = vars(model).get(name)
    while defined_in(method).startswith(FSDP2):
        method = method.__wrapped__  # type: ignore[union-attr]
    is_the_classes = getattr(method, "__func__", None) is getattr(type(model), name, model)
    return None if method is not wrapped and is_the_classes else method


@contextmanager
def beneath_fsdp(model: nn.Module, name: str) -> Iterator[None]:
    """Inside, the method `name` is without the wrappers that `register_fsdp_forward_method` put around it."""
    method = own_method(model, name)
    if method is vars(model).get(name):
        yield
        return
    if method is None:
        del vars(model)[name]
    else:
        vars(model)[name] = method
    try:
        yield
    finally:
        sys.modules["torch.distributed.fsdp"].register_fsdp_forward_method(model, name)
