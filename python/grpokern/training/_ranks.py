"""The processes that `torchrun` or `accelerate launch` started for one run.

Each holds the whole model. There is no DDP wrapper, whose hooks would need every rank to make the same number of
passes: gradients are summed once, after all ranks have said that theirs went well.
"""

import atexit
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from traceback import format_exception_only
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from tqdm.auto import tqdm

from grpokern._models.loading import find_device
from grpokern._rollout.request import first_row

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)  # for another rank's reward or checkpoint; a rank that dies is noticed at once


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1
    messages: Any = None  # a process group on the host, which works when a GPU is full

    def share(self, items: int) -> slice:
        """This rank's part of a list. The parts are in rank order, and some may be empty."""
        return slice(-(-items * self.index // self.count), -(-items * (self.index + 1) // self.count))

    @contextmanager
    def drawing_share(self, prompts: int, n: int) -> Iterator[None]:
        """Makes `generate` on this rank's share draw the samples that it would on all the prompts."""
        outer = first_row.set(self.share(prompts).start * n)
        try:
            yield
        finally:
            first_row.reset(outer)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on one rank, all raise, so that none is left waiting."""
        if self.messages is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._exchange(None, f"rank {self.index} failed with {''.join(format_exception_only(error)).strip()}")
            raise
        outcomes = self._exchange(result, None)
        for _, failure in outcomes:
            if failure:
                raise ChildProcessError(failure)
        return [result for result, _ in outcomes]

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, (result, failure), self.messages)
        return outcomes

    def together(self, work: Callable[[], T]) -> T:
        """Like `gather`, for a result that stays on its rank."""
        own: list[T] = []
        self.gather(lambda: own.append(work()))
        return own[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result or its failure."""
        result: Any = self.gather(lambda: None if self.index else work())[0]
        return result  # type: ignore[no-any-return]

    def agree(self, values: dict[str, Any]) -> None:
        for index, theirs in enumerate(everyones := self.gather(lambda: values)):
            for name, first in everyones[0].items():
                if theirs.get(name) != first:
                    raise ValueError(f"{name} is {first!r} on rank 0 and {theirs.get(name)!r} on rank {index}")

    def sum_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        if self.messages is None:
            return
        for parameter in parameters:
            if parameter.grad is None:  # this rank had nothing to score
                parameter.grad = torch.zeros_like(parameter)
        for pending in [dist.all_reduce(parameter.grad, async_op=True) for parameter in parameters]:
            pending.wait()

    def bar(self, **options: Any) -> Any:
        return tqdm(**options, disable=True) if self.index else tqdm(**options)

    def say(self, text: str) -> None:
        if self.index == 0:
            with tqdm.external_write_mode():
                print(text, flush=True)


def find_ranks(device: str | None) -> Ranks:
    """Joins the launcher's other processes, if there is a launcher. Each then takes the GPU of its local rank."""
    asked, gpus = find_device(device), torch.cuda.device_count()
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ
    if not (several or dist.is_torchelastic_launched()):
        return Ranks(asked)
    if several and asked.index is not None:
        raise ValueError(f"device is {device}, but each rank takes its own GPU: choose them with CUDA_VISIBLE_DEVICES")
    if not dist.is_initialized():
        if asked.type == "cuda" and (local := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
            raise ValueError(f"{local} processes were started on this machine, but torch sees {gpus} GPUs")
        atexit.register(_leave)
    state = PartialState(cpu=asked.type == "cpu")
    own = state.device if asked == torch.device("cuda") else asked
    return Ranks(own, state.process_index, state.num_processes, _host_group(dist.group.WORLD))


@functools.cache
def _host_group(_world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
