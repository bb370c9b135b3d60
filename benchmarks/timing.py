"""Timers and a memory meter that the benchmarks share."""

import statistics
from collections.abc import Callable

import torch

from grpokern._perf.device import seconds_of
from shapes import DEVICE, GPU


def wall_seconds(work: Callable[[], object]) -> float:
    return seconds_of(work, DEVICE)


def best_seconds(work: Callable[[], object], budget: float = 1.0) -> float:
    """The fastest of up to three calls, starting none once `budget` seconds are spent."""
    times = [wall_seconds(work)]
    while len(times) < 3 and sum(times) < budget:
        times.append(wall_seconds(work))
    return min(times)


class Peak:
    """The most that torch's allocations have grown since this was made. Only a GPU counts them."""

    def __init__(self) -> None:
        self.before = torch.cuda.memory_allocated()
        if GPU:
            torch.cuda.reset_peak_memory_stats()

    def mib(self) -> int:
        return (torch.cuda.max_memory_allocated() - self.before) >> 20


def graph_ms(work: Callable[[], object], replays: int = 30) -> float:
    """The median time of `work` as a CUDA graph, with L2 flushed before each replay."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(3 + replays)]
    for start, end in events:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events[3:]))
