"""What the extension needs to know about torch's devices."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


def queue_of(device: torch.device) -> tuple[int, int]:
    """The extension's `queue` argument: torch's current stream and its thread count."""
    if device.type == "cuda":
        # The public call would make a Stream object each time.
        return torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index), 1
    return 0, torch.get_num_threads()


@contextmanager
def queue_on(device: torch.device) -> Iterator[tuple[int, int]]:
    """Yields `queue_of(device)` with that device current, which a tensor's `__dlpack__` may insist on."""
    with torch.cuda.device(device.index) if device.type == "cuda" else nullcontext():
        yield queue_of(device)
