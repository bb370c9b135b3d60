"""A step of the training loop: the time of each phase, and how much of it the GPU works."""

from typing import TypedDict

import torch

from grpokern import grpo
from grpokern._perf.trace import busy_seconds, trace
from grpokern.training import Batch, Setup
from grpokern.training._batch import describe
from grpokern.training._clock import PHASES


class Phase(TypedDict):
    name: str
    seconds: float
    gpu_busy_seconds: float | None


class Step(TypedDict):
    seconds: float
    phases: list[Phase]
    mean_length: float
    zero_advantage_share: float
    peak_bytes: int | None
    device_bytes: int | None


def time_step(setup: Setup, optimizer: torch.optim.Optimizer) -> tuple[Step, Batch]:
    """The second step and its samples: the first warms up, and makes the optimizer's state."""
    device = setup.device
    gpu = device.type == "cuda"
    grpo._step(setup, optimizer, 1)
    if gpu:
        torch.cuda.reset_peak_memory_stats(device)
    metrics, sampled = grpo._step(setup, optimizer, 2)
    step = Step(
        seconds=metrics["step_seconds"],
        phases=[Phase(name=name, seconds=metrics[f"{name}_seconds"], gpu_busy_seconds=None) for name in PHASES],
        mean_length=describe(sampled)["length"],
        zero_advantage_share=metrics["zero_advantage_share"],
        peak_bytes=torch.cuda.max_memory_allocated(device) if gpu else None,
        device_bytes=torch.cuda.get_device_properties(device).total_memory if gpu else None,
    )
    return step, sampled


def add_busy_times(step: Step, setup: Setup, optimizer: torch.optim.Optimizer) -> None:
    """Traces the timed step again. With a learning rate of 0 it draws the same samples."""
    spans, ranges = trace(lambda: grpo._step(setup, optimizer, 2), setup.device, ranges=True)
    for phase in step["phases"]:
        own = [marked for marked in ranges if marked.name == f"grpokern.{phase['name']}"]
        busy = sum(busy_seconds(spans, marked.start, marked.end) for marked in own)
        phase["gpu_busy_seconds"] = min(busy, phase["seconds"])  # tracing stretches each kernel a little
