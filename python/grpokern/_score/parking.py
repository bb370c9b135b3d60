"""Keeps checkpointed layers' inputs in pinned host memory. Each copy runs on a side stream, beside a layer's work."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _copying(to: Tensor, source: Tensor, device: torch.device) -> Iterator[None]:
    """Later work waits for the copy, so the GPU's tensor may be read or freed as usual once this ends."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            to.copy_(source, non_blocking=True)
        yield
    finally:
        main.wait_stream(side)


class Parking:
    """Of one pass. Each layer's node owns its copy, so that it goes when backward is done with it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parked: list[weakref.ref[Tensor]] = []
        self._fetched: dict[int, Tensor] = {}

    @contextmanager
    def leaving(self, residual: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields its number and its copy."""
        host = torch.empty(residual.shape, dtype=residual.dtype, device="cpu", pin_memory=True)
        self._parked.append(weakref.ref(host))
        with _copying(host, residual, self._device):
            yield len(self._parked) - 1, host

    @contextmanager
    def returning(self, number: int, host: Tensor, *, more: bool) -> Iterator[Tensor]:
        """Yields it on the GPU. With `more`, the one before it comes meanwhile."""
        residual = self._fetched.pop(number, None)
        if residual is None:
            residual = host.to(self._device, non_blocking=True)
        if not (more and number > 0) or (earlier := self._parked[number - 1]()) is None:
            yield residual
            return
        fetched = torch.empty_like(earlier, device=self._device)
        with _copying(fetched, earlier, self._device):
            yield residual
        self._fetched = {number - 1: fetched}
