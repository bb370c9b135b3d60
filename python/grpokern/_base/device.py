"""What the extension needs to know about torch's devices."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch

import _grpokern
from grpokern._libraries.torch import raw_stream


def queue_of(device: torch.device) -> tuple[int, int]:
    """The extension's `queue` argument: torch's current stream and its thread count."""
    return (raw_stream(device), 1) if device.type == "cuda" else (0, torch.get_num_threads())


@contextmanager
def queue_on(device: torch.device) -> Iterator[tuple[int, int]]:
    """Yields `queue_of(device)` with that device current, which a tensor's `__dlpack__` may insist on."""
    with torch.cuda.device(device.index) if device.type == "cuda" else nullcontext():
        yield queue_of(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor on `device`, with no wait. CUDA may read it late, and torch keeps only pinned memory that long."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def try_gpu(index: int) -> str:
    """Describes a GPU once one of our kernels has run on it. Otherwise raises UnsupportedError with the reason."""
    if "cuda" not in _grpokern.backends():
        raise _grpokern.UnsupportedError("grpokern was built without CUDA: reinstall it with GRPOKERN_CUDA=1")
    try:
        name = _grpokern.describe("cuda", index, (0, 1))
        if not torch.cuda.is_available():
            raise RuntimeError("this torch can't use CUDA")
        device = torch.device("cuda", index)
        logprob, lse = (torch.ones(1, dtype=torch.float32, device=device) for _ in range(2))
        logits = torch.zeros(1, 1, dtype=torch.float32, device=device)
        with queue_on(device) as queue:
            _grpokern.logprob_forward(logprob, None, lse, logits, logits[0].long(), 1.0, queue)
        if logprob.item() != 0:  # of the only token
            raise RuntimeError("a kernel ran and gave a wrong result")
    except RuntimeError as error:
        raise _grpokern.UnsupportedError(str(error).partition("\n")[0]) from error
    return name


def free_bytes(device: torch.device) -> int:
    """What CUDA could still allocate. Where the CPU shares that memory, CUDA counts its file cache as taken."""
    if torch.cuda.get_device_properties(device).is_integrated:
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0]


def available_bytes(device: torch.device) -> int:
    """What torch could still allocate on a GPU, its own cache included."""
    index = torch.cuda.current_device() if device.index is None else device.index
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    reserved, allocated = (stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated"))
    allowed = torch.cuda.get_device_properties(index).total_memory * torch.cuda.get_per_process_memory_fraction(index)
    return max(0, int(min(free_bytes(device) + reserved, allowed) - allocated))
