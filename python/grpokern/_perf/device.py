"""What a device can do, measured now: bandwidth, arithmetic and launch time. Also its clock and energy meter."""

import time
from collections.abc import Callable
from typing import TypedDict

import torch

import _grpokern
from grpokern._base.device import queue_on

_CHAIN = 256  # kernels in the graph that times a launch
_ENERGY_SECONDS = 1.0  # NVML's counter moves only every 20 to 100 ms


class Ceilings(TypedDict):
    bytes_per_second: float
    flops_per_second: float
    launch_seconds: float | None


def describe(device: torch.device) -> str:
    with queue_on(device) as queue:
        return _grpokern.describe(device.type, device.index or 0, queue)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """From an idle device until it is idle again."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    started = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - started


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    gpu = device.type == "cuda"

    def best(work: Callable[[], object], gpu_calls: int = 10) -> float:
        calls = gpu_calls if gpu else 1  # enough to hide the wait at the end
        return min(seconds_of(lambda: [work() for _ in range(calls)], device) for _ in range(3)) / calls

    source, target = torch.ones((2, 1 << 27 if gpu else 1 << 25), device=device)  # far larger than the caches
    copy = 2 * source.nbytes / best(lambda: target.copy_(source), 100)
    side = 8192 if gpu else 1024
    a, b, out = torch.randn((3, side, side), dtype=dtype if gpu else torch.float32, device=device)
    multiply = 2 * side**3 / best(lambda: torch.mm(a, b.T, out=out))
    if not gpu:
        return Ceilings(bytes_per_second=copy, flops_per_second=multiply, launch_seconds=None)

    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=device).add_(1)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        for _ in range(_CHAIN):
            counter.add_(1)
    return Ceilings(bytes_per_second=copy, flops_per_second=multiply, launch_seconds=best(graph.replay) / _CHAIN)


def energy_of(work: Callable[[], object], device: torch.device) -> tuple[float, float] | None:
    """The whole board's joules for one call of `work` and its mean watts, or None where NVML has no meter."""
    if device.type != "cuda":
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            board = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            before, seconds, calls = pynvml.nvmlDeviceGetTotalEnergyConsumption(board), 0.0, 0
            while seconds < _ENERGY_SECONDS:
                seconds, calls = seconds + seconds_of(work, device), calls + 1
            joules = (pynvml.nvmlDeviceGetTotalEnergyConsumption(board) - before) / 1e3
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return (joules / calls, joules / seconds) if joules > 0 else None
