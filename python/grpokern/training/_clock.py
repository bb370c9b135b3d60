"""Times the phases of a training step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from grpokern._base.public import public

PHASES = ("rollout", "reward", "update", "optimizer")


@public("grpokern.training")
class Clock:
    """Times a step from the moment that it is made, and the phases in it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Also a range in torch.profiler. It ends once the device has done the phase's work."""
        with torch.profiler.record_function(f"grpokern.{name}"):
            start = time.perf_counter()
            yield
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """`NAME_seconds` for each phase, and `step_seconds`."""
        whole = {"step_seconds": time.perf_counter() - self._start}
        return {f"{name}_seconds": seconds for name, seconds in self._seconds.items()} | whole
