"""Cuts an update into forward and backward passes that fit in memory.

A pass costs the host about the same time whatever its size, so on a GPU there are as few as memory allows.
"""

import gc
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpokern._base.device import available_bytes, free_bytes, upload
from grpokern._base.public import public
from grpokern._models.update import pass_bytes
from grpokern._score.packing import read_rows
from grpokern._score.tree import Ids, shared_lengths, sortable
from grpokern.training._batch import Batch
from grpokern.training._config import Config
from grpokern.training._fallback import update as stock
from grpokern.training._fallback.choice import has_fallen_back

_CPU_TOKENS = 4096  # fixed, so that a run's rounding does not depend on what else the machine is doing
_CPU_PADDED_TOKENS = 1024  # of a model that the engine refuses, whose logits are held whole
_FEWEST_TOKENS = 1024  # where the estimate allows fewer, only running out of memory goes lower
_MOST_TOKENS = 32768  # a larger pass is no faster
_CPU_PREFIXES = 2  # so a pass has at most twice the tokens of a row, which must fit anyway
_MOST_PREFIXES = 16  # beyond this, a pass spends little of its time on what others compute too
_PASS_TOKENS = 512  # take about as long as what a pass does whatever its size: casting weights, adding gradients
_USABLE = 0.95  # of the available memory; the rest is for the allocator's fragments
_DRIVER_BYTES = 256 << 20  # left free for CUDA graphs and NCCL, which can't take memory from torch's cache
_SHRINK = 0.75
_ANY_VOCAB = 1 << 31  # `score` checks the ids against the model


@public("grpokern.training")
@dataclass(frozen=True, kw_only=True, eq=False)
class Pass:
    """The rows of a batch that go through the model together, from `Setup.run_passes`."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    # Picks them from a tensor `[the batch's rows, tokens or 1]` on the model's device, cut to their longest.
    index: tuple[Tensor, slice]
    experts: list[Tensor] | None = None  # the choices that sampled them, for `score`


OnePass = Callable[[Pass], Mapping[str, Tensor] | None]
Sums = tuple[list[str], Tensor]  # names, and their values on the device


class Passes:
    def __init__(self, model: Any, config: Config) -> None:
        self._model, self._asked = model, config.micro_batch_tokens
        self._ceiling = math.inf  # lowered when memory runs out
        self._padded = has_fallen_back(model)
        checkpointed = config.gradient_checkpointing or config.offload_checkpoints
        sizes = stock.pass_bytes(model, checkpointed=checkpointed) if self._padded else pass_bytes(model)
        self._fixed_bytes, self._token_bytes = sizes

    def run(self, groups: Sequence[range], batch: Batch, one_pass: OnePass) -> list[Sums]:
        """Calls `one_pass` until it has had every row once. The model must have no gradient yet.

        A backward pass that runs out of memory has already added to some gradients, so all passes start again.
        """
        tree = PaddedRows(groups, batch) if self._padded else RowTree(groups, batch)
        while True:
            results: list[Sums] = []
            cuts = tree.cut(self._budget(tree))
            try:
                for cut in cuts:
                    results.append(self._one(cut.rows, batch, one_pass))
                break
            except torch.OutOfMemoryError as error:
                tokens = cuts[len(results)].tokens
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
        experts = batch.experts and [batch.experts[row] for row in rows]
        sums = one_pass(Pass(prompt_ids=prompts, completion_ids=completions, index=index, experts=experts))
        return (list(sums), torch.stack([value.detach() for value in sums.values()])) if sums else ([], torch.empty(0))

    def _budget(self, tree: "RowTree | PaddedRows") -> int:
        """The fixed sizes give way to a long prefix, which each pass computes again."""
        device = self._model.device
        if self._asked or device.type == "cpu":
            usual = _CPU_PADDED_TOKENS if self._padded else _CPU_TOKENS
            budget: float = self._asked or max(usual, _CPU_PREFIXES * tree.longest_shared)
        else:
            fitting = (_USABLE * available_bytes(device) - self._fixed_bytes) / self._token_bytes
            budget = min(max(fitting, _FEWEST_TOKENS), max(_MOST_TOKENS, _MOST_PREFIXES * tree.longest_shared))
        return int(min(budget, self._ceiling))


class Cut(NamedTuple):
    rows: list[int]  # in the batch's order
    tokens: int


class PaddedRows:
    """The rows of some groups, for a model that shares nothing: a pass has its rows times its longest."""

    longest_shared = 0

    def __init__(self, groups: Sequence[range], batch: Batch) -> None:
        rows = (row for group in groups for row in group)
        self._lengths = {row: len(batch.prompt_ids[row]) + len(batch.completion_ids[row]) for row in rows}

    def cut(self, budget: int) -> list[Cut]:
        """Rows of like length go together, in passes of at most `budget` tokens. A longer row goes alone."""
        cuts, waiting = [], sorted(self._lengths, key=self._lengths.__getitem__)
        while waiting:
            longest = self._lengths[waiting[-1]]
            rows = [waiting.pop() for _ in range(min(len(waiting), max(1, budget // longest)))]
            cuts.append(Cut(sorted(rows), len(rows) * longest))
        return cuts


class RowTree:
    """The rows of some groups, in an order where those that begin alike are neighbours.

    A stretch of them has the tokens of its prefix tree. Each group stays together, so where a prompt is or begins
    another group's, what their completions share may count twice.
    """

    def __init__(self, groups: Sequence[range], batch: Batch) -> None:
        prompts = read_rows("prompt_ids", batch.prompt_ids, _ANY_VOCAB)
        completions = read_rows("completion_ids", batch.completion_ids, _ANY_VOCAB)
        ids = {row: sortable(prompts[row], completions[row]) for group in groups for row in group}
        members = sorted((sorted(group, key=ids.__getitem__) for group in groups), key=lambda rows: ids[rows[0]])
        self._rows = [row for rows in members for row in rows]
        self._borders = list(accumulate(map(len, members), initial=0))
        self._shared = np.array(shared_lengths([ids[row] for row in self._rows]), np.int64)
        lengths = np.array([prompts[row].size + completions[row].size for row in self._rows], np.int64)
        self._before = np.append(0, (lengths - self._shared).cumsum())  # the tree's tokens before each row
        self.longest_shared = int(self._shared.max(initial=0))

    def _tokens(self, first: int | Ids, end: int) -> Any:
        return self._shared[first] + self._before[end] - self._before[first]

    def cut(self, budget: int) -> list[Cut]:
        """Passes of at most `budget` tokens. A longer row goes alone, and only a longer group is split.

        They are as few as can be, unless one more saves computing a long prefix again. Of such cuts the most even
        wins, since a small pass would wait for the host.
        """
        allowed = [0]
        for first, end in pairwise(self._borders):
            allowed += range(first + 1, end + 1) if self._tokens(first, end) > budget else [end]
        places = np.array(allowed)
        prices = 1 + self._shared[places[:-1]] // _PASS_TOKENS  # of a pass that starts there

        # The best way to reach each place: its price, the sum of its squared sizes, and where its last pass starts.
        totals, squares, starts = np.zeros((3, len(places)), np.int64)
        earliest = 0
        for at in range(1, len(places)):
            while earliest < at - 1 and self._tokens(allowed[earliest], allowed[at]) > budget:
                earliest += 1
            options = slice(earliest, at)
            total = totals[options] + prices[options]
            square = squares[options] + self._tokens(places[options], allowed[at]) ** 2
            best = np.lexsort((square, total))[0]
            totals[at], squares[at], starts[at] = total[best], square[best], earliest + best

        cuts, at = [], len(places) - 1
        while at:
            first, end, at = allowed[starts[at]], allowed[at], starts[at]
            cuts.append(Cut(sorted(self._rows[first:end]), int(self._tokens(first, end))))
        return cuts[::-1]
