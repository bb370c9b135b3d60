"""Keeps a CPU model's weights where they are while the engine reads them.

Sharing a tensor with another process, as `multiprocessing.Queue.put` does from its own thread, frees the memory under
every view of it. No reference prevents that, but torch first waits for whatever it finds in its table of moves.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from grpokern._libraries.torch import all_modules, own_tensors, storage_key, storage_moves, storage_moves_lock

_PLAIN = (torch.Tensor, nn.Parameter)
_changed = threading.Condition(storage_moves_lock)


class _Hold:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.readers = storage, 0

    def __enter__(self) -> None:
        """Called by the thread that wants to move the storage."""
        with _changed:
            _changed.wait_for(lambda: not self.readers)
        # The move that torch goes on to make is not in the table, so the next rollout would not wait for it.
        self.storage.share_memory_()

    def __exit__(self, *_: object) -> None:
        pass


@contextmanager
def held_in_place(model: Any) -> Iterator[None]:
    modules = all_modules(model) if model.device.type == "cpu" else []
    tensors = [tensor for module in modules for tensor in own_tensors(module) if type(tensor) in _PLAIN]
    holds: list[_Hold] = []
    try:
        _acquire(
            [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided], holds
        )
        yield
    finally:
        with _changed:
            for hold in holds:
                hold.readers -= 1
                if not hold.readers:
                    del storage_moves[storage_key(hold.storage)]
            _changed.notify_all()


def _acquire(storages: list[torch.UntypedStorage], holds: list[_Hold]) -> None:
    while len(holds) < len(storages):
        with _changed:
            for storage in storages[len(holds) :]:
                entry = storage_moves.setdefault(storage_key(storage), _Hold(storage))
                if not isinstance(entry, _Hold):
                    break
                entry.readers += 1
                holds.append(entry)
        if len(holds) < len(storages):
            with entry:  # a move that is under way
                pass


def _forget_holds() -> None:
    """The rollouts of other threads don't go on in a forked child."""
    for key in [key for key, entry in storage_moves.items() if isinstance(entry, _Hold)]:
        del storage_moves[key]


os.register_at_fork(after_in_child=_forget_holds)
