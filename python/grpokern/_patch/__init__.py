"""`patch` and `unpatch`."""

import sys
from typing import Any, TypeVar

from grpokern._patch.forecast import why_no_engine
from grpokern._patch.generate import patch_model, unpatch_model

Target = TypeVar("Target")


def patch(model_or_trainer: Target, *, strict: bool = False, replay_experts: bool = False) -> Target:
    """Puts `model.generate`, or a trainer's rollouts and log-probs, on grpokern. Returns its argument.

    What grpokern can't do stays stock, with one warning that names the reason. With `strict` it raises
    UnsupportedError instead: here if a GRPO or RLOO trainer's settings show it, or else from the call that meets it.

    With `replay_experts`, such a trainer's log-prob passes take the experts that its rollouts chose.
    """
    if _is_trainer(model_or_trainer):
        from grpokern._patch.trainer import patch_trainer

        patch_trainer(model_or_trainer, strict=strict, replay_experts=replay_experts)
    else:
        if replay_experts:
            raise ValueError("replay_experts is for a trainer. With a model, give a rollout's `experts` to score()")
        hook = patch_model(model_or_trainer, strict=strict)
        # Never an error: the model may yet be merged or moved, and a call may override its generation config.
        if reason := why_no_engine(model_or_trainer):
            hook.warn(reason, stacklevel=2)
    return model_or_trainer


def unpatch(model_or_trainer: Target) -> Target:
    """Undoes `patch`, if it was applied. Returns its argument."""
    if _is_trainer(model_or_trainer):
        from grpokern._patch.trainer import unpatch_trainer

        unpatch_trainer(model_or_trainer)
    else:
        unpatch_model(model_or_trainer)
    return model_or_trainer


def _is_trainer(target: Any) -> bool:
    module = sys.modules.get("transformers.trainer")  # slow to import, and loaded if there is a trainer
    return module is not None and isinstance(target, module.Trainer)
