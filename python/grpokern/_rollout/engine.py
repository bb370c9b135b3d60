"""`grpokern.Engine`: `generate` with a cache that lasts, for any number of callers at once."""

import asyncio
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack, cast

import torch
from transformers import PreTrainedTokenizerBase

from grpokern._base.public import public
from grpokern._rollout.call import Call, Model, Options, Subject, check_cache_bytes
from grpokern._rollout.core import progress_bar
from grpokern._rollout.generate import generate
from grpokern._rollout.request import Drawn
from grpokern._rollout.result import Rollout
from grpokern._rollout.worker import Job, Worker

_DEFAULTS = {name: inspect.signature(generate).parameters[name].default for name in Options.__annotations__}


@public("grpokern")
class Engine:
    """Samples from one model, and keeps what it has computed: a prompt that goes on from an earlier one, or from its
    completion, costs only its new tokens. Leaving `with`, or `close`, gives the memory back.

    Change the weights, or the adapter, only while no request is running. The next one sees that, and empties the cache.
    The arguments are `generate`'s.
    """

    def __init__(
        self,
        model: Model,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: torch.dtype | None = None,
        kv_cache_bytes: int | None = None,
    ) -> None:
        kv_cache_bytes = check_cache_bytes(kv_cache_bytes)
        self._subject = Subject(model, tokenizer, dtype)
        self._worker = Worker(self._subject.model, dtype, kv_cache_bytes)
        self._tokenizing = threading.Lock()  # a fast tokenizer is not for two threads at once

    def generate(self, prompts: Any, **options: Unpack[Options]) -> Rollout:
        """Takes the other arguments of `grpokern.generate`. Calls from several threads share one batch."""
        with self._submitted(prompts, options) as (call, job):
            try:
                outcome = job.outcome.result()
            except BaseException:
                self._worker.drop(job)
                job.outcome.result()  # after which the caller may change the weights
                raise
        return self._rollout(call, outcome)

    async def agenerate(self, prompts: Any, **options: Unpack[Options]) -> Rollout:
        """Joins the batch that is running, and returns when its own rows have ended. Cancelling it frees their pages.

        It shows a bar only with `progress=True`.
        """
        with self._submitted(prompts, options | {"progress": bool(options.get("progress"))}) as (call, job):
            try:
                outcome = await asyncio.wrap_future(job.outcome)
            except asyncio.CancelledError:
                self._worker.drop(job)
                await asyncio.wrap_future(job.outcome)
                raise
        return self._rollout(call, outcome)

    def close(self) -> None:
        """Requests that are still running raise RuntimeError."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _submitted(self, prompts: Any, options: Options) -> Iterator[tuple[Call, Job]]:
        for name in sorted(options.keys() - _DEFAULTS.keys()):
            hint = ". Give it to Engine()" if name in inspect.signature(Engine).parameters else ""
            raise TypeError(f"{name!r} is not an argument of an Engine's generate{hint}")
        call = Call(prompts, cast(Options, _DEFAULTS | options))
        with self._tokenizing:
            request = call.request(self._subject)
        with progress_bar(request, call.options["progress"]) as report:
            job = self._worker.submit(request, report)
            try:
                yield call, job
            finally:
                self._worker.drop(job)

    def _rollout(self, call: Call, outcome: Drawn | BaseException) -> Rollout:
        if isinstance(outcome, BaseException):
            raise outcome
        with self._tokenizing:
            return call.rollout(outcome)
