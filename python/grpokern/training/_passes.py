"""Cuts an update into forward and backward passes that fit in memory.

A pass costs the host about the same time whatever its size, so on a GPU there are as few as memory allows.
"""

import bisect
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpokern._base.device import available_bytes, free_bytes, upload
from grpokern._base.public import public
from grpokern._models.update import pass_bytes
from grpokern.training._batch import Batch
from grpokern.training._config import Config

_CPU_TOKENS = 4096  # fixed, so that a run's rounding does not depend on what else the machine is doing
_FEWEST_TOKENS = 1024  # where the estimate allows fewer, only running out of memory goes lower
_MOST_TOKENS = 32768  # a larger pass is no faster
_USABLE = 0.95  # of the available memory; the rest is for the allocator's fragments
_DRIVER_BYTES = 256 << 20  # left free for CUDA graphs and NCCL, which can't take memory from torch's cache
_SHRINK = 0.75


@public("grpokern.training")
@dataclass(frozen=True, kw_only=True, eq=False)
class Pass:
    """The rows of a batch that go through the model together, from `Setup.run_passes`."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    # Picks them from a tensor `[the batch's rows, tokens or 1]` on the model's device, cut to their longest.
    index: tuple[Tensor, slice]


OnePass = Callable[[Pass], Mapping[str, Tensor] | None]
Sums = tuple[list[str], Tensor]  # names, and their values on the device


class Passes:
    def __init__(self, model: Any, config: Config) -> None:
        self._model, self._asked = model, config.micro_batch_tokens
        self._ceiling = math.inf  # lowered when memory runs out
        self._fixed_bytes, self._token_bytes = pass_bytes(model)

    def run(self, groups: Sequence[range], batch: Batch, one_pass: OnePass) -> list[Sums]:
        """Calls `one_pass` until it has had every row once. The model must have no gradient yet.

        A backward pass that runs out of memory has already added to some gradients, so all passes start again.
        """
        while True:
            results: list[Sums] = []
            cuts = self._cut(groups, batch)
            try:
                for rows in cuts:
                    results.append(self._one(rows, batch, one_pass))
                break
            except torch.OutOfMemoryError as error:
                tokens = count_tokens(cuts[len(results)], batch)
                if tokens > self._ceiling:  # only a row by itself can exceed a budget
                    raise MemoryError(
                        f"one prompt and completion of {tokens} tokens do not fit in memory: "
                        "try gradient_checkpointing, offload_checkpoints, lora_rank or a smaller max_new_tokens"
                    ) from error
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self._ceiling = int(_SHRINK * tokens)
            self._model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            message = f"a pass of {tokens} tokens ran out of memory; passes now have at most {self._ceiling}"
            warnings.warn(message, stacklevel=2)
        if self._model.device.type == "cuda" and free_bytes(self._model.device) < _DRIVER_BYTES:
            torch.cuda.empty_cache()
        return results

    def _one(self, rows: list[int], batch: Batch, one_pass: OnePass) -> Sums:
        prompts, completions = [batch.prompt_ids[row] for row in rows], [batch.completion_ids[row] for row in rows]
        index = upload(torch.tensor(rows), self._model.device), slice(max(map(len, completions)))
        sums = one_pass(Pass(prompt_ids=prompts, completion_ids=completions, index=index))
        return (list(sums), torch.stack([value.detach() for value in sums.values()])) if sums else ([], torch.empty(0))

    def _cut(self, groups: Sequence[range], batch: Batch) -> list[list[int]]:
        device = self._model.device
        if self._asked or device.type == "cpu":
            return list(micro_batches(groups, batch, int(min(self._asked or _CPU_TOKENS, self._ceiling))))
        fitting = (_USABLE * available_bytes(device) - self._fixed_bytes) / self._token_bytes
        return even_micro_batches(groups, batch, int(min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS, self._ceiling)))


def count_tokens(rows: Sequence[int], batch: Batch) -> int:
    """A group's prompt counts once."""
    n = batch.rewards.shape[1]
    prompts = sum(len(batch.prompt_ids[group * n]) for group in {row // n for row in rows})
    return prompts + sum(len(batch.completion_ids[row]) for row in rows)


def micro_batches(groups: Sequence[range], batch: Batch, budget: int) -> Iterator[list[int]]:
    """Lists of rows with at most `budget` tokens. A longer row goes alone.

    A group is split only if it exceeds the budget by itself, since each part computes the prompt again.
    """
    rows: list[int] = []
    used = 0
    for group in groups:
        prompt = len(batch.prompt_ids[group[0]])
        lengths = [len(batch.completion_ids[row]) for row in group]
        if rows and used + prompt + sum(lengths) > budget:
            yield rows
            rows, used = [], 0
        used += prompt
        for row, length in zip(group, lengths, strict=True):
            if rows and used + length > budget:
                yield rows
                rows, used = [], prompt
            rows.append(row)
            used += length
    if rows:
        yield rows


def even_micro_batches(groups: Sequence[range], batch: Batch, budget: int) -> list[list[int]]:
    """No more lists than `micro_batches` gives, of more even sizes: a small last pass would wait for the host."""
    cuts = list(micro_batches(groups, batch, budget))
    budgets = range(max((count_tokens(group, batch) for group in groups), default=0), budget + 1)
    if len(cuts) < 2 or not budgets:
        return cuts
    least = bisect.bisect_left(budgets, True, key=lambda b: len(list(micro_batches(groups, batch, b))) <= len(cuts))
    return list(micro_batches(groups, batch, budgets[least]))
