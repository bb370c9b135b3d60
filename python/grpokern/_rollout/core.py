"""The C engine, kept in step with a model's weights and run in the calling thread."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

import _grpokern
from grpokern._base.checks import MAX_ROWS
from grpokern._base.device import available_bytes, queue_on
from grpokern._models.decoder import describe, inner_model
from grpokern._models.description import Description
from grpokern._models.positions import for_lengths
from grpokern._models.reader import read_weights
from grpokern._models.sharding import gathered
from grpokern._models.weights import Weights
from grpokern._rollout.request import Drawn, Request
from grpokern._rollout.stamp import Stamp, stamp_of
from grpokern._rollout.storage import held_in_place
from grpokern._rollout.tuned import stored_table

Report = Callable[[int], object]  # is told how much of a request's `most_tokens` is behind it
# Called while a decode step is issued, with the fields of context.h's gk_event.
Observer = Callable[[str | None, str | None, int, int, int], object]
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


class Core:
    """For one thread at a time. With `rows` it serves one request of that size, and otherwise keeps its cache."""

    def __init__(self, kv_cache_bytes: int | None = None, *, rows: int | None = None) -> None:
        self.kv_cache_bytes, self.rows = kv_cache_bytes, rows
        self.engine: _grpokern.Engine | None = None
        self.device = torch.device("cpu")
        self.stamp: Stamp | None = None

    def refresh(self, model: Description, dtype: torch.dtype | None) -> None:
        """While it has no request: takes the weights as they are now, and drops a cache that others made."""
        stamp = None if self.rows else stamp_of(model, dtype)
        if stamp and self.stamp == stamp:
            return
        if not (stamp and self.was_made_with(stamp)):
            self.close()
        weights = read_weights(model, dtype)
        self.load(weights, stored_table(weights.embedding.device))
        self.stamp = stamp

    def was_made_with(self, stamp: Stamp) -> bool:
        return self.stamp is not None and self.stamp.content == stamp.content

    def load(self, weights: Weights, tuned: NDArray[np.int32]) -> None:
        self.device = weights.embedding.device
        engine = self.engine or _grpokern.Engine(
            self.rows is None,
            self.rows or MAX_ROWS,
            self.kv_cache_bytes or _spare_bytes(self.device),
            self.kv_cache_bytes is not None,
            partial(_allocate, self.device),
        )
        with queue_on(self.device) as queue:
            engine.load(weights, tuned, queue)
        self.engine = engine

    @property
    def loaded(self) -> _grpokern.Engine:
        assert self.engine is not None, "`refresh` or `load` comes first"
        return self.engine

    def submit(self, request: Request) -> int:
        with queue_on(self.device) as queue:
            return self.loaded.submit(request, queue)

    def run(self, signal: NDArray[np.int32], look: Callable[[], object] | None) -> dict[int, Drawn | Exception]:
        """Until a request ends, or another thread sets `signal`. Gives what ended, by ticket."""
        with queue_on(self.device) as queue:
            ended = self.loaded.run(signal, look, observer.get(), queue)
        return {ticket: Drawn(*outcome) if isinstance(outcome, tuple) else outcome for ticket, outcome in ended}

    def complete(self, request: Request, report: Report | None = None) -> Drawn:
        ticket = self.submit(request)
        try:
            ended = self.run(np.zeros(1, np.int32), lambda: report and report(self.loaded.progress(ticket)))
        finally:
            self.loaded.cancel(ticket)
        if isinstance(ended[ticket], Exception):
            raise ended.pop(ticket)  # type: ignore[misc]  # a name for it would keep this frame in a cycle
        return ended[ticket]  # type: ignore[return-value]

    def close(self) -> None:
        engine, self.engine, self.stamp = self.engine, None, None
        if engine is not None:
            engine.close()


class _Kept(threading.local):
    decoder: torch.nn.Module | None = None
    core: Core | None = None


_kept = _Kept()


@contextmanager
def keeping(model: torch.nn.Module) -> Iterator[None]:
    """Inside, this thread's calls of `run` for `model` share one engine."""
    outer = _kept.decoder, _kept.core
    with closing(Core()) as core:
        _kept.decoder, _kept.core = inner_model(model), core
        try:
            yield
        finally:
            _kept.decoder, _kept.core = outer


def run(
    model: torch.nn.Module,
    request: Request,
    dtype: torch.dtype | None = None,
    kv_cache_bytes: int | None = None,
    progress: bool | None = False,
) -> Drawn:
    described = for_lengths(describe(model), request.positions, int(request.prompt_lengths.min()))
    kept = _kept.core if _kept.decoder is described.decoder and kv_cache_bytes is None else None
    with (
        gathered(model),
        held_in_place(described.decoder),
        progress_bar(request, progress) as report,
        nullcontext(kept) if kept else closing(Core(kv_cache_bytes, rows=len(request.rows.prompt))) as core,
    ):
        core.refresh(described, dtype)
        return core.complete(request, report)


@contextmanager
def progress_bar(request: Request, shown: bool | None) -> Iterator[Report | None]:
    hidden = None if shown is None else not shown  # tqdm's None: only in a terminal or a notebook
    total = request.most_tokens
    with tqdm(desc="generate", total=total, unit="tok", leave=False, disable=hidden, delay=0 if shown else 2) as bar:
        yield None if bar.disable else lambda done: bar.update(done - bar.n)


def _allocate(device: torch.device, size: int) -> torch.Tensor | None:
    refusal = torch.OutOfMemoryError if device.type == "cuda" else RuntimeError
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except refusal:
        return None


def _spare_bytes(device: torch.device) -> int:
    """The most that a growing cache may take, leaving room for scratch and for others."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return int(0.8 * available_bytes(device))
