"""The private methods and state of TRL's GRPO and RLOO trainers. TRL is never imported here."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpokern._libraries.torch import defined_in

# The update leans on these names and on what each loss computes, so only releases that were tested get it.
OLDEST, NEWEST = (1, 17), (1, 20)
_TRAINERS = {("trl.trainer.grpo_trainer", "GRPOTrainer"), ("trl.trainer.rloo_trainer", "RLOOTrainer")}

LOGPROBS, PREPARE_INPUTS, COMPUTE_LOSS = "_get_per_token_logps_and_entropies", "_prepare_inputs", "_compute_loss"
LOGPROBS_ARGUMENTS = ("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size", "compute_entropy")
GENERATING = ("_generate", "_generate_single_turn")


def trainer_class(trainer: Any) -> type | None:
    return next((kind for kind in type(trainer).__mro__ if (kind.__module__, kind.__name__) in _TRAINERS), None)


def untested_version() -> str | None:
    version: str = sys.modules["trl"].__version__
    return None if OLDEST <= tuple(int(part) for part in version.split(".")[:2]) <= NEWEST else version


def has_entropy_bonus(trainer: Any) -> bool:
    return bool(getattr(trainer, "_entropy_bonus_enabled", False))


def micro_batches(trainer: Any) -> Any:
    """The list of the present generation's, or None before the first."""
    return trainer._buffered_inputs


def next_micro_batch(trainer: Any) -> int:
    return int(trainer._step % trainer.args.steps_per_generation)


@contextmanager
def metrics_dropped(trainer: Any) -> Iterator[None]:
    metrics, trainer._metrics = trainer._metrics, {"train": defaultdict(list)}
    try:
        yield
    finally:
        trainer._metrics = metrics


def is_offloading_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "trl.models.activation_offloading"


def is_fused_head(function: Any) -> bool:
    """Whether it is TRL's wrapper of a model's `forward`, which passes ordinary calls on."""
    return defined_in(function) == "trl.trainer.utils"


def beneath_fused_head(function: Any) -> Any:
    """None in releases where that is always the class's own."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["original_forward"].cell_contents if "original_forward" in cells else None
