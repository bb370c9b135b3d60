"""`patch(trainer)`: decides which parts of a trainer can be swapped, swaps them, and says so.

TRL is never imported here: a trainer is recognised by its classes, and changed through instance attributes alone.
"""

import inspect
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch

from _grpokern import UnsupportedError
from grpokern._libraries import trl
from grpokern._models.decoder import describe, find_decoder
from grpokern._models.sharding import beneath_fsdp, sharded_units
from grpokern._patch.forecast import calls_generate, how_layers_run, why_no_rollouts, why_no_scores
from grpokern._patch.generate import PatchedGenerate, patch_model, reason_kind, unpatch_model
from grpokern._patch.replay import Replay
from grpokern._patch.trl_groups import Grouper, why_rows_must_stay
from grpokern._patch.trl_score import Scorer
from grpokern._rollout.core import keeping

_RECORD = "_grpokern_patch"
_ROLLOUTS, _PASSES = "the rollouts", "the log-prob passes"


@dataclass
class _Patch:
    strict: bool
    has_generate: bool = False
    left_stock: dict[str, str] = field(default_factory=dict)  # a message for each kind of reason
    foreseen: set[str] = field(default_factory=set)  # kinds of reason that `patch` warned of, and steps look at again
    swapped: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # name: the instance's own before, and ours
    grouper: Grouper | None = None
    replay: Replay | None = None

    def swap(self, trainer: Any, name: str, method: Any) -> None:
        self.swapped[name] = vars(trainer).get(name), method
        setattr(trainer, name, method)

    def leave_stock(self, part: str, reason: object, *, for_now: bool = False) -> None:
        message = f"{part} cannot be swapped: {reason}"
        if self.strict:
            raise UnsupportedError(message)
        kind = reason_kind(message)
        if kind not in self.left_stock and reason_kind(str(reason)) not in self.foreseen:
            warnings.warn(f"grpokern: {part} stay stock, because of this: {reason}", stacklevel=2)
        if for_now:
            self.foreseen.add(reason_kind(str(reason)))
        else:
            self.left_stock.setdefault(kind, message)

    def foresee(self, trainer: Any, *, rollouts_hooked: bool, passes_hooked: bool) -> tuple[str | None, str | None]:
        """Why the first step would leave the rollouts, and the log-prob passes, stock even though they are hooked."""
        rollouts = why_no_rollouts(trainer) if rollouts_hooked else None
        replays = self.replay is not None and rollouts_hooked and not rollouts
        passes = why_no_scores(trainer, replays=replays) if passes_hooked else None
        if rollouts and rollouts == passes:
            self.leave_stock("the rollouts and log-prob passes", rollouts, for_now=True)
        for part, reason in (_ROLLOUTS, rollouts), (_PASSES, passes):
            if reason:
                self.leave_stock(part, reason, for_now=True)
        return rollouts, passes


def _changed(trainer: Any, base: type, *names: str) -> str | None:
    """Names the first of these methods that is not TRL's own."""
    for name in names:
        if not hasattr(base, name):
            return f"this TRL's {base.__name__} has no {name}"
        method = getattr(trainer, name)
        own = getattr(method, "__func__", method) is getattr(base, name)
        if not own or getattr(method, "__module__", None) != base.__module__:
            return f"{type(trainer).__name__} has its own {name}"
    return None


def _why_not_at_all(trainer: Any) -> str | None:
    """Reads the settings too, since the trainer shards the model only when training starts."""
    state = trainer.accelerator.state
    if getattr(getattr(state, "fsdp_plugin", None), "fsdp_version", 2) != 2:
        return "FSDP1 is not supported. DDP and FSDP2 are"
    if getattr(getattr(state, "deepspeed_plugin", None), "zero_stage", 0) == 3:
        return "DeepSpeed ZeRO-3 is not supported. DDP and FSDP2 are"
    for short, kind in (("tp", "tensor"), ("cp", "context"), ("sp", "sequence")):
        if getattr(getattr(state, "parallelism_config", None), f"{short}_enabled", False):
            return f"{kind} parallelism is not supported. DDP and FSDP2 are"
    if trainer.args.use_liger_kernel:
        return "use_liger_kernel replaces the model's layers"
    try:
        sharded_units(trainer.model_wrapped)
        find_decoder(trainer.model)
    except UnsupportedError as error:
        return str(error)
    return None


def _why_not_rollouts(trainer: Any, base: type) -> str | None:
    for option in ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(trainer, option, False):
            return f"{option} does not call model.generate"
    own = _changed(trainer, base, *trl.GENERATING)
    if getattr(trainer, "rollout_func", None) is not None:
        own = "the trainer has a rollout_func"
    return own and f"{own}, which gets the engine only where it calls model.generate"


def _why_not_logprobs(trainer: Any, base: type) -> str | None:
    if version := trl.untested_version():
        return "TRL {} is outside the tested {}.{} to {}.{}".format(version, *trl.OLDEST, *trl.NEWEST)
    if reason := _changed(trainer, base, trl.LOGPROBS):
        return reason
    taken = tuple(inspect.signature(getattr(trainer, trl.LOGPROBS)).parameters)
    if taken[: len(trl.LOGPROBS_ARGUMENTS)] != trl.LOGPROBS_ARGUMENTS:
        return f"this TRL's {trl.LOGPROBS} takes other arguments"
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed's wrapper is not supported"
    # Not `model.dtype`: `cast_lm_head_to_fp32` widens a tied embedding alone.
    narrow = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in trainer.model.parameters())
    in_fp32 = trainer.accelerator.mixed_precision == "no" and not narrow
    if in_fp32 and trainer.accelerator.device.type == "cuda":
        return "attention on a GPU takes bfloat16 or float16, and the trainer computes in float32. Set bf16=True"
    return None


def _patch_generate(trainer: Any, patch: _Patch) -> PatchedGenerate:
    with beneath_fsdp(trainer.model, "generate"):
        hook = patch_model(trainer.model, strict=patch.strict)
    hook.warned |= patch.foreseen
    patch.has_generate = True
    return hook


def _around_generation(trainer: Any, patch: _Patch) -> None:
    """TRL's tool loop calls `generate` for each turn, with the whole history. All turns share a cache and a record."""
    stock = getattr(trainer, trl.GENERATION)

    @wraps(stock)
    def generation(*args: Any, **kwargs: Any) -> Any:
        with (
            keeping(trainer.model) if getattr(trainer, "tools", None) else nullcontext(),
            patch.replay.recording(trainer.model) if patch.replay else nullcontext(),
        ):
            return stock(*args, **kwargs)

    patch.swap(trainer, trl.GENERATION, generation)


def _patch_trl(trainer: Any, base: type, patch: _Patch) -> list[str]:
    # Whatever can raise comes before the first change.
    no_rollouts, no_logprobs = _why_not_rollouts(trainer, base), _why_not_logprobs(trainer, base)
    if no_rollouts:
        patch.leave_stock(_ROLLOUTS, no_rollouts)
    if no_logprobs:
        patch.leave_stock(_PASSES, no_logprobs)
    # These parts are hooked all the same, since the model or the settings may change before a step.
    refused_rollouts, refused_passes = patch.foresee(
        trainer, rollouts_hooked=not no_rollouts, passes_hooked=not no_logprobs
    )
    _patch_generate(trainer, patch)
    news = [] if no_rollouts or refused_rollouts else ["rollouts run on the engine"]
    has_tools = getattr(trainer, "tools", None)
    if (has_tools or patch.replay) and hasattr(base, trl.GENERATION):
        _around_generation(trainer, patch)
        news += ["the turns of a generation share its cache"] if news and has_tools else []
    if no_logprobs:
        return news
    patch.swap(trainer, trl.LOGPROBS, Scorer(trainer, lambda error: patch.leave_stock(_PASSES, error), patch.replay))
    if refused_passes:
        return news
    news += "log-prob passes use DualKV and the fused head", how_layers_run(trainer)
    if patch.replay and describe(trainer.model).mixtures:
        unseen = "they can't replay the experts of rollouts that stay stock"
        news.append(unseen if no_rollouts or refused_rollouts else "they take the experts that the rollouts chose")

    setting = why_rows_must_stay(trainer)
    reason = _changed(trainer, base, "training_step", trl.PREPARE_INPUTS, "compute_loss", trl.COMPUTE_LOSS)
    if not reason and hasattr(base, "get_gamma_weights"):
        reason = _changed(trainer, base, "get_gamma_weights", "get_off_policy_mask")
    if reason or setting:
        return [*news, f"micro-batches stay as TRL cuts them, since {reason or f'{setting} depends on them'}"]
    patch.grouper = Grouper(trainer)
    patch.swap(trainer, trl.PREPARE_INPUTS, patch.grouper.prepare_inputs)
    patch.swap(trainer, trl.COMPUTE_LOSS, patch.grouper.compute_loss)
    return [*news, "micro-batches keep a prompt's rows together"]


def _patch_other(trainer: Any, patch: _Patch) -> list[str]:
    hook = _patch_generate(trainer, patch)
    if trainer.model_init is not None:  # train() will make another model
        stock = trainer.call_model_init

        def call_model_init(*args: Any, **kwargs: Any) -> Any:
            model = stock(*args, **kwargs)
            patch_model(model, strict=patch.strict)
            return model

        patch.swap(trainer, "call_model_init", call_model_init)
    if not calls_generate(trainer):
        return ["training gains nothing, since it never calls model.generate, which is all that is hooked"]
    if getattr(trainer.args, "use_vllm", False):
        return ["training gains nothing, since vLLM samples in place of model.generate, which is all that is hooked"]
    # Never an error: we don't know whether this trainer will call generate, or with what.
    if reason := why_no_rollouts(trainer):
        hook.warn(reason, stacklevel=4)
        return []
    if hasattr(trainer.args, "generate_during_eval") or hasattr(trainer.args, "predict_with_generate"):
        return ["model.generate runs on the engine, but training gains nothing, since only evaluation calls it"]
    return ["model.generate runs on the engine"]


def patch_trainer(trainer: Any, *, strict: bool, replay_experts: bool) -> None:
    if replay_experts and not trl.trainer_class(trainer):
        raise ValueError("replay_experts is for a GRPO or RLOO trainer")
    if (patch := vars(trainer).get(_RECORD)) is not None:
        if replay_experts != (patch.replay is not None):
            raise ValueError("the trainer is patched with another replay_experts: unpatch() it first")
        if strict and patch.left_stock:
            raise UnsupportedError(next(iter(patch.left_stock.values())))
        if strict and trl.trainer_class(trainer):
            _Patch(strict, replay=patch.replay).foresee(trainer, rollouts_hooked=True, passes_hooked=True)
        patch.strict = strict
        if patch.has_generate:
            _patch_generate(trainer, patch)
        return
    patch, base = _Patch(strict, replay=Replay() if replay_experts else None), trl.trainer_class(trainer)
    if reason := _why_not_at_all(trainer):
        patch.leave_stock("the rollouts and log-prob passes" if base else "the calls of model.generate", reason)
        news = []
    else:
        news = _patch_trl(trainer, base, patch) if base else _patch_other(trainer, patch)
    setattr(trainer, _RECORD, patch)
    if news and trainer.is_world_process_zero():
        print(f"grpokern: patched {type(trainer).__name__}: {'; '.join(news)}.", file=sys.stderr)


def unpatch_trainer(trainer: Any) -> None:
    patch = vars(trainer).get(_RECORD)
    if patch is not None:
        _restore(trainer, patch)
    with beneath_fsdp(trainer.model, "generate"):
        unpatch_model(trainer.model)


def _restore(trainer: Any, patch: _Patch) -> None:
    for name, (_, ours) in patch.swapped.items():
        if vars(trainer).get(name) is not ours:
            raise RuntimeError(f"trainer.{name} was replaced after patch(). Undo that before unpatch()")
    if patch.grouper is not None:
        patch.grouper.hand_over()
    for name, (own, _) in patch.swapped.items():
        if own is None:
            delattr(trainer, name)
        else:
            setattr(trainer, name, own)
    delattr(trainer, _RECORD)
