"""Makes a model's head return log-probs in place of logits, for the length of one call.

That keeps the head inside the model's forward pass, where DDP, FSDP2 and Accelerate's autocast expect it.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from _grpokern import UnsupportedError
from grpokern._libraries import trl
from grpokern._libraries.peft import active_module, adapter_state
from grpokern._libraries.torch import compiled_module, is_linear_stock, was_never_written
from grpokern._models.altered import own_class, why_it_must_run
from grpokern._models.description import Description, Frame
from grpokern._models.reader import layer_dtype
from grpokern._score.heads.head import Others, linear_head, wrapped_head
from grpokern._score.shadows import Shadow

# Other threads' calls of the model find no request here. And torch.compile would fix its tensors' sizes if it
# reached them through the module.
_this_thread = threading.local()


class Answer(NamedTuple):
    """The values are `[columns, targets]`: the target's log-prob, the entropy if asked for, then the others'."""

    returned: Tensor
    copy: Tensor
    top_ids: Tensor | None  # kept out of the model's output, which may be scaled or rounded
    entropy_uses: list[None]  # see `_Stack`

    def watch(self, entropy: Tensor) -> Tensor:
        """Returns `entropy`, which is the only way for a gradient to reach the head's."""
        if entropy.requires_grad:
            uses = self.entropy_uses
            entropy.register_hook(lambda _: None if uses else uses.append(None))
        return entropy


class _Stack(torch.autograd.Function):
    """Gives the entropy a gradient only once `uses` has an entry. torch.stack would give zeros where a loss only logs
    it, and a frozen head would then compute its logits again for nothing."""

    @staticmethod
    def forward(ctx: Any, logprob: Tensor, entropy: Tensor, uses: list[None]) -> Tensor:
        ctx.uses = uses
        return torch.stack([logprob, entropy])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient[0], gradient[1] if ctx.uses else None, None


def heads(model: Description) -> list[Any]:
    """The head, and what it wraps if regional compilation has compiled it. The last one computes the logits."""
    head = model.frame.head.module
    return [head] if (inner := compiled_module(head)) is None else [head, inner]


def _matrix_of(head: Any) -> Any:
    """The Linear whose weight and bias are all that the head applies, or None."""
    own_forward = vars(head).get("forward")
    if trl.is_fp32_head(head, own_forward):
        return head
    linear = active_module(head)  # `modules_to_save` may have wrapped it
    is_bare = own_forward is None and (linear is head or not why_it_must_run(linear))
    return linear if is_bare and own_class(linear, "Linear") is nn.Linear and is_linear_stock() else None


@contextmanager
def scoring_head(
    model: Description, targets: Tensor, others: Others | None, temperature: float, entropy: bool, shadow: Shadow
) -> Iterator[list[Answer]]:
    """Yields a list that gets an entry for each call of the head."""
    head, vocab, dtype = heads(model)[-1], model.vocab, layer_dtype(model)
    temperature /= model.frame.logit_scale
    cap = float(model.frame.logit_cap or 0)
    answers: list[Answer] = []
    forward, matrix = head.forward, _matrix_of(head)
    rounded_to = dtype if trl.is_fp32_head(head, vars(head).get("forward")) else torch.float32

    def scoring_forward(hidden: Tensor) -> Any:
        request = getattr(_this_thread, "request", None)
        if request is None:
            return forward(hidden)
        targets, others = request
        if not torch.compiler.is_compiling():
            torch.clear_autocast_cache()  # the layers' 16-bit weights would sit under the head's peak
        if matrix is not None:
            results = linear_head(
                hidden.squeeze(0), matrix.weight, matrix.bias, targets, temperature, others, rounded_to, cap
            )
        else:
            state = partial(adapter_state, head)
            results = wrapped_head(
                forward, state, vocab, hidden.squeeze(0).to(dtype), targets, temperature, others, cap
            )
        uses: list[None] = []
        watched = entropy and not torch.compiler.is_compiling()
        stacked, top_ids = _Stack.apply(*results[:2], uses) if watched else torch.stack(results[: 1 + entropy]), None
        if others is not None:
            stacked, top_ids = torch.cat([stacked, results[2].T]), results[3]
        copy = stacked.detach().clone()
        if cap:  # the model will cap what it gets, so it gets ones, which carry only the gradient
            stacked = (stacked - copy).masked_fill(~copy.isfinite(), 0) + 1
        answers.append(Answer(stacked, copy, top_ids, uses))
        return stacked

    shadow(head, "forward", scoring_forward)
    _this_thread.request = targets, others
    try:
        yield answers
    finally:
        del _this_thread.request


def recovered(results: Tensor, answers: list[Answer], frame: Frame, sharded: bool) -> Tensor:
    """What the head returned, from the model's `results`, on which its wrappers' backward hooks hang."""
    scale, cap = frame.logit_scale, frame.logit_cap
    if cap and len(answers) == 1:
        one = math.tanh(1 / cap)
        if results.shape == answers[0].copy.shape and ((results - cap * one).abs() <= 2**-7 * cap * one).all():
            return answers[0].copy + (results - results.detach()).float() / (1 - one**2)
    if scale != 1:  # the head has applied that, and the model then scales what it returned
        results = results / scale
    tolerance = 2**-7 if sharded else 2**-21 if scale != 1 else 0  # FSDP2 may round a model's output to 16 bits
    if cap or len(answers) != 1 or not _is_unchanged(results, answers[0], tolerance, scale):
        raise UnsupportedError("model: its forward skips its head or changes the logits after it, and score() has none")
    if not tolerance:
        return results
    zeros = results - results.detach()
    if answers[0].top_ids is not None:  # tokens that the head rules out have a log-prob of -inf
        zeros = zeros.masked_fill(results.isneginf(), 0)
    return answers[0].copy + zeros


def _is_unchanged(results: Tensor, answer: Answer, tolerance: float, scale: float) -> bool:
    if results is answer.returned and was_never_written(results):
        return True  # the usual case, with no wait for the device
    floor = 1e-7 / min(scale, 1)  # float16 loses values near 0, and more of them once they are scaled down
    copy = answer.copy
    return results.shape == copy.shape and torch.allclose(results.float(), copy, tolerance, floor, equal_nan=True)
