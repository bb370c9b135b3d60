"""The private methods and state of TRL's GRPO and RLOO trainers. TRL is never imported here."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpokern._libraries.torch import defined_in, is_copy_of

# The update leans on these names and on what each loss computes, so only releases that were tested get it.
OLDEST, NEWEST = (1, 17), (1, 21)
_TRAINERS = {("trl.trainer.grpo_trainer", "GRPOTrainer"), ("trl.trainer.rloo_trainer", "RLOOTrainer")}

LOGPROBS, PREPARE_INPUTS, COMPUTE_LOSS = "_get_per_token_logps_and_entropies", "_prepare_inputs", "_compute_loss"
LOGPROBS_ARGUMENTS = ("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size", "compute_entropy")
GENERATION = "_generate"  # all the turns of a batch
GENERATING = (GENERATION, "_generate_single_turn")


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
    return _captured(function, "original_forward")


def is_fp32_head(module: Any, forward: Any) -> bool:
    """Whether it is the `forward` that `cast_lm_head_to_fp32` gave this module: its weight and bias, in fp32."""
    return _is_head_cast(forward, "cast_forward_to_fp32") and is_copy_of(module, _captured(forward, "lm_head"))


def embedding_cast(hook: Any) -> Any:
    """The dtype to which `cast_lm_head_to_fp32` casts a tied embedding's output, or None for any other hook."""
    return _captured(hook, "original_dtype_local") if _is_head_cast(hook, "cast_outputs_to_original_dtype") else None


def _is_head_cast(function: Any, name: str) -> bool:
    return (
        defined_in(function) == "trl.trainer.grpo_trainer"
        and function.__code__.co_qualname.endswith(f"._cast_lm_head_to_fp32.<locals>.{name}")
        and not untested_version()
    )


def _captured(function: Any, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None
