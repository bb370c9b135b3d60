"""Puts rows whose prompts are equal, or begin alike, into one micro-batch, which computes what they share once.

TRL shuffles a generation's rows into micro-batches. Here rows move only among the micro-batches of one optimizer
step, and only for a loss that is a sum over rows, so the step's gradient stays the same. TRL's metrics are means
over micro-batches, which would change: they are computed by TRL's own code on TRL's own micro-batches, from the
log-probs of the regrouped passes.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpokern._libraries import trl
from grpokern._models.decoder import describe
from grpokern._patch.trl_score import Scored, Scorer
from grpokern._score.tree import sortable

Batch = dict[str, Tensor]

# Each weighs a row by that row alone, or by a count over the whole generation.
_SUMS_OVER_ROWS = ("cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo")

_PER_TOKEN = {
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
}
_PER_ROW = {"prompt_ids", "prompt_mask", "advantages", "old_logps"}
_PER_GENERATION = {"num_items_in_batch"}


def why_rows_must_stay(trainer: Any) -> str | None:
    """The setting under which the gradient depends on which rows share a micro-batch."""
    if getattr(trainer, "loss_type", "grpo") not in _SUMS_OVER_ROWS:  # RLOO has one loss, a mean over rows
        return f"loss_type='{trainer.loss_type}'"
    if getattr(trainer, "top_entropy_quantile", 1.0) < 1.0:
        return "top_entropy_quantile"
    if trl.has_entropy_bonus(trainer):
        return "the entropy bonus"
    if getattr(trainer, "aux_loss_enabled", False) and describe(trainer.model).mixtures:
        return "router_aux_loss_coef"
    return None


def _stacked(tensors: list[Tensor]) -> Tensor:
    """TRL trims each micro-batch to its own longest completion. What is put back here is masked."""
    width = max(tensor.shape[1] for tensor in tensors)
    return torch.cat([pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors])


@dataclass
class _Block:
    """The micro-batches of one generation that train in one optimizer step."""

    first: int  # its place in the trainer's buffer
    stock: list[Batch]
    grouped: list[Batch]
    order: Tensor  # for each regrouped row, its place among the stock rows
    served: int = 0
    scores: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # of the regrouped micro-batches so far


def _regroup(first: int, stock: list[Batch]) -> _Block:
    rows = {
        key: (_stacked if key in _PER_TOKEN else torch.cat)([batch[key] for batch in stock])
        for key in stock[0].keys() - _PER_GENERATION
    }
    prompts = rows["prompt_ids"].masked_fill(rows["prompt_mask"] == 0, -1)
    unpadded = [sortable(prompt[prompt >= 0]) for prompt in prompts.cpu().numpy()]
    order = torch.tensor(sorted(range(len(unpadded)), key=unpadded.__getitem__), device=prompts.device)
    grouped = [stock[0] | {key: value[part] for key, value in rows.items()} for part in order.chunk(len(stock))]
    return _Block(first, stock, grouped, order)


class Grouper:
    """Takes the place of one trainer's `_prepare_inputs` and `_compute_loss`.

    No choice here depends on the rows, so all ranks make the same collective calls.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.stock_prepare, self.stock_loss = getattr(trainer, trl.PREPARE_INPUTS), getattr(trainer, trl.COMPUTE_LOSS)
        self.block: _Block | None = None
        # An optimizer step that is under way has an unknown number of micro-batches left.
        self.state: Any = trainer.state if trainer.is_in_train else None
        self.step: int = trainer.state.global_step
        self.left = 0
        self.warned: set[str] = set()

    def prepare_inputs(self, generation_batch: Any) -> Any:
        trainer = self.trainer
        inputs = self.stock_prepare(generation_batch)
        if not trainer.model.training or not trainer.is_in_train:
            return inputs
        if trainer.state is not self.state or trainer.state.global_step != self.step:
            self.state, self.step, self.block = trainer.state, trainer.state.global_step, None
            self.left = trainer.current_gradient_accumulation_steps
        if self.block is None:
            first = trl.next_micro_batch(trainer)
            stock = trl.micro_batches(trainer)[first : first + max(self.left, 0)]
            if len(stock) > 1 and stock[0] is inputs and self._may_regroup(inputs):
                self.block = _regroup(first, stock)
        self.left -= 1
        if self.block is None:
            return inputs
        if self.block.served != len(self.block.scores):
            raise RuntimeError("grpokern: a regrouped micro-batch did not reach the trainer's _compute_loss")
        self.block.served += 1
        return self.block.grouped[self.block.served - 1]

    def _may_regroup(self, inputs: Batch) -> bool:
        """Looks again at each step, since a trainer can be changed after it was patched."""
        own = vars(self.trainer)
        reason = why_rows_must_stay(self.trainer)
        if unknown := inputs.keys() - _PER_TOKEN - _PER_ROW - _PER_GENERATION:
            reason = f"the batch's field '{min(unknown)}'"
        elif inputs["advantages"].ndim != 1:
            reason = "advantages for each token"
        elif (
            own.keys() & {"training_step", "compute_loss"}
            or (own.get(trl.PREPARE_INPUTS), own.get(trl.COMPUTE_LOSS)) != (self.prepare_inputs, self.compute_loss)
            or not isinstance(getattr(self.trainer, trl.LOGPROBS), Scorer)
        ):
            reason = "a method that was replaced after patch()"
        if reason and reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"grpokern: micro-batches stay as TRL cuts them, because of {reason}", stacklevel=2)
        return reason is None

    def compute_loss(self, model: Any, inputs: Batch) -> Any:
        trainer, block = self.trainer, self.block
        if block is None or inputs is not block.grouped[len(block.scores)]:
            return self.stock_loss(model, inputs)
        logprobs, entropy, _ = getattr(trainer, trl.LOGPROBS)(
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].shape[1],
            compute_entropy=True,
        )
        with trl.metrics_dropped(trainer):
            loss = self.stock_loss(Scored(logprobs, entropy), inputs)
        block.scores.append((logprobs.detach(), entropy.detach()))
        if len(block.scores) == len(block.grouped):
            self.block = None
            self._log(block)
        return loss

    @torch.no_grad()
    def _log(self, block: _Block) -> None:
        places = block.order.argsort()
        logprobs, entropies = (torch.cat(x)[places].chunk(len(block.stock)) for x in zip(*block.scores, strict=True))
        for batch, logprob, entropy in zip(block.stock, logprobs, entropies, strict=True):
            width = batch["completion_ids"].shape[1]
            self.stock_loss(Scored(logprob[:, :width], entropy[:, :width]), batch)

    def hand_over(self) -> None:
        """Lets the stock trainer finish an optimizer step that was begun here, with each row counted once."""
        block, buffer = self.block, trl.micro_batches(self.trainer)
        if block is not None and buffer and buffer[block.first] is block.stock[0]:
            buffer[block.first : block.first + len(block.grouped)] = block.grouped
