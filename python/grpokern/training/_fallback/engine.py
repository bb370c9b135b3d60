"""`Engine.agenerate` on transformers' `generate`, which nothing can join: turns that wait together run together."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from grpokern._rollout.request import Request
from grpokern._rollout.result import Rollout
from grpokern.training._fallback.rollout import StockSubject, complete, drawn
from grpokern.training._fallback.sampler import Row

_LULL = 0.02  # seconds with no new turn, after which a batch starts


class _Turn(NamedTuple):
    request: Request
    rows: list[Row]
    done: Future[None]


class StockEngine:
    """For one event loop, which it never blocks. Calls may differ only in prompts, seed and `max_new_tokens`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._subject, self._closed = StockSubject(model, tokenizer), threading.Event()
        self._waiting, self._thread = SimpleQueue[_Turn](), ThreadPoolExecutor(1, "grpokern")

    async def agenerate(self, prompts: Any, **options: Any) -> Rollout:
        call, request, rows = self._subject.read(prompts, options)
        self._waiting.put(turn := _Turn(request, rows, Future()))
        self._thread.submit(self._serve)
        await asyncio.wrap_future(turn.done)
        return call.rollout(drawn(rows))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)

    def _serve(self) -> None:
        if not (turns := [turn for turn in self._gather() if turn.done.set_running_or_notify_cancel()]):
            return
        try:
            rows = [row for turn in turns for row in turn.rows]
            complete(self._subject.model, turns[0].request, rows, halt=self._closed)
        except BaseException as error:
            for turn in turns:
                turn.done.set_exception(error)
        else:
            for turn in turns:
                turn.done.set_result(None)

    def _gather(self) -> list[_Turn]:
        turns: list[_Turn] = []
        while True:
            try:
                turns.append(self._waiting.get(block=bool(turns), timeout=_LULL))
            except Empty:
                return turns
