"""What the extension needs to know about torch's devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def queue_on(device: torch.device) -> Iterator[tuple[int, int]]:
    """Yields the extension's `queue` argument: torch's current stream and its thread count."""
    if device.type != "cuda":
        yield 0, torch.get_num_threads()
        return
    with torch.cuda.device(device):  # torch exports tensors of the current device only
        yield torch.cuda.current_stream().cuda_stream, 1
