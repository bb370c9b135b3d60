"""The thread that runs an Engine's requests, and how they get to it and leave it."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field

import numpy as np
import torch

import _grpokern
from grpokern._models.decoder import describe, find_decoder
from grpokern._models.positions import for_lengths
from grpokern._models.reader import list_weights
from grpokern._models.sharding import gathered
from grpokern._rollout.core import Core, Report
from grpokern._rollout.request import Drawn, Request
from grpokern._rollout.stamp import fingerprint, stamp_of
from grpokern._rollout.storage import held_in_place

_CLOSED = "the engine is closed"
_CHANGED = "model: its weights or adapters changed while this request was running"
_CHECKS_APART = 50  # times what a check of the weights takes, while requests run


@dataclass(eq=False)
class Job:
    request: Request
    report: Report | None
    stream: torch.cuda.Stream | None  # the caller's
    # Set once the engine is done with it. A failure is a result too, since a caller who has left would never fetch it.
    outcome: Future[Drawn | BaseException] = field(default_factory=Future)
    dropped: str | None = None  # why it is to end early
    ticket: int | None = None


class Worker:
    """`submit`, `drop` and `close` are for any thread, and the rest is for its own."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype | None, kv_cache_bytes: int | None) -> None:
        self.model, self.decoder, self.dtype, self.core = model, find_decoder(model), dtype, Core(kv_cache_bytes)
        self.lock, self.closing = threading.Lock(), threading.Lock()
        self.arrivals: list[Job] = []
        self.jobs: list[Job] = []
        self.signal = np.zeros(1, np.int32)
        self.serving = self.closed = False
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.thread, self.process = ThreadPoolExecutor(1, "grpokern"), os.getpid()
        self.next_check = 0.0
        with ExitStack() as stack:
            # Ranks make their requests at their own pace, so this is the one time that they can gather.
            self.shards = stack.enter_context(gathered(model))
            self.shard_print = fingerprint(self.shards)[0] if self.shards else None
            self.described = describe(model)
            list_weights(self.described, dtype)  # refuses now what the first request would
            self.resharding = stack.pop_all()

    def submit(self, request: Request, report: Report | None) -> Job:
        if os.getpid() != self.process:
            raise RuntimeError("the engine was opened before this process was forked: open another here")
        device = self.decoder.device
        job = Job(request, report, torch.cuda.current_stream(device) if device.type == "cuda" else None)
        job.outcome.set_running_or_notify_cancel()  # only `drop` can end it
        with self.lock:
            if self.closed:
                raise RuntimeError(_CLOSED)
            if not self.serving:
                self.thread.submit(copy_context().run, self._serve)
                self.serving = True
            self.arrivals.append(job)
            self.signal[0] = max(self.signal[0], _grpokern.RETURN_SOON)
        return job

    def drop(self, job: Job, reason: str = "the request was cancelled") -> None:
        with self.lock:
            if not job.outcome.done():
                job.dropped = job.dropped or reason
                alone = all(other.dropped for other in self.jobs)
                self.signal[0] = _grpokern.STOP_NOW if alone else _grpokern.RETURN_SOON

    def close(self) -> None:
        with self.closing:
            with self.lock:
                self.closed, left = True, self.arrivals + self.jobs
            for job in left:
                self.drop(job, _CLOSED)
            self.thread.shutdown()
            self.core.close()
            self.resharding.close()

    def _serve(self) -> None:
        with ExitStack() as busy:
            while self._take_arrivals():
                try:
                    self._turn(busy)
                except BaseException as error:  # no one request's fault, or they have all been dropped
                    for job in list(self.jobs):
                        self._end(job, RuntimeError(job.dropped) if job.dropped else error)

    def _take_arrivals(self) -> bool:
        with self.lock:
            self.jobs += self.arrivals
            self.arrivals.clear()
            self.signal[0] = 0
            self.serving = bool(self.jobs)
            return self.serving

    def _turn(self, busy: ExitStack) -> None:
        for job in [job for job in self.jobs if job.dropped]:
            self._end(job, RuntimeError(job.dropped))
        new = [job for job in self.jobs if job.ticket is None]
        if new:
            self._check_weights(busy, new)
        for job in new:
            try:
                for_lengths(self.described, job.request.positions)  # the cache holds keys of short rows
                job.ticket = self.core.submit(job.request)
            except Exception as error:
                self._end(job, error)
        if self.jobs:
            ended = self.core.run(self.signal, self._report if any(job.report for job in self.jobs) else None)
            for job in [job for job in self.jobs if job.ticket in ended]:
                self._end(job, ended[job.ticket or 0])

    def _check_weights(self, busy: ExitStack, new: list[Job]) -> None:
        """Always if the engine is idle. Otherwise now and then, in case the caller has forgotten a request."""
        started, running = time.monotonic(), [job for job in self.jobs if job.ticket is not None]
        if running and started < self.next_check:
            return
        if running and not self.core.was_made_with(stamp_of(describe(self.model), self.dtype)):
            while running:
                self._end(running.pop(), RuntimeError(_CHANGED))
        if not running:
            busy.close()
            self._wake(busy, new)
        self.next_check = started + _CHECKS_APART * (time.monotonic() - started)

    def _wake(self, busy: ExitStack, jobs: list[Job]) -> None:
        for theirs in {job.stream for job in jobs if job.stream}:
            # Always the same one, since torch reuses freed memory in the order of the stream that allocated it.
            ours = self.streams.setdefault(theirs.device, theirs)
            if ours != theirs:
                ours.wait_stream(theirs)
            busy.enter_context(torch.cuda.stream(ours))
        if self.shards and fingerprint(self.shards)[0] != self.shard_print:
            raise RuntimeError(
                "model: its shards have changed since the Engine gathered them. Close it before the update, and open "
                "another after"
            )
        busy.enter_context(held_in_place(self.decoder))
        self.described = describe(self.model)
        self.core.refresh(self.described, self.dtype)

    def _report(self) -> None:
        for job in self.jobs:
            if job.report and job.ticket:
                job.report(self.core.loaded.progress(job.ticket))

    def _end(self, job: Job, outcome: Drawn | BaseException) -> None:
        if job.ticket is not None:
            self.core.loaded.cancel(job.ticket)
        with self.lock:
            self.jobs.remove(job)
        job.outcome.set_result(outcome)
