"""What a first rollout or log-prob pass would refuse, found by its own checks without running the model.

Nothing here communicates, and no answer depends on a rank's own rows.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers import GenerationConfig

from _grpokern import UnsupportedError
from grpokern._models.altered import NOISE
from grpokern._models.decoder import check_device, check_shapes, describe
from grpokern._models.description import Description
from grpokern._models.positions import for_lengths
from grpokern._models.reader import layer_dtype, survey_weights
from grpokern._models.sharding import sharded_units
from grpokern._models.trained import Unfit, trained_layers
from grpokern._patch.generate import check_generation
from grpokern._score.attention import attention_sources
from grpokern._score.delta import why_plain
from grpokern._score.routing import with_experts_on_the_pass
from grpokern._score.score import check_model, check_temperature
from grpokern.ops._dualkv import Layout, dualkv_attention

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def why_no_engine(
    model: Any, config: GenerationConfig | None = None, destination: torch.device | None = None
) -> str | None:
    """Why `model.generate` with `config` would be stock, on the device `destination` if the model is to be moved."""
    try:
        described = describe(model)
        sharded_units(model)
        for_lengths(described, check_generation(described.decoder, config))
        weights = survey_weights(described, destination)
        device = destination or described.decoder.device
        _check_attention(described, device, weights.dtype)
        check_shapes(described, device)
    except UnsupportedError as error:
        return str(error)
    return None


def why_no_rollouts(trainer: Any) -> str | None:
    if reason := _why_hooked_later(trainer):
        return reason
    if trainer.accelerator.state.mixed_precision == "fp8":
        return "fp8 training replaces the model's linear layers"
    config = getattr(trainer, "generation_config", None)
    return why_no_engine(trainer.model, config if isinstance(config, GenerationConfig) else None, _destination(trainer))


def why_no_scores(trainer: Any, *, replays: bool) -> str | None:
    """For a GRPO or RLOO trainer."""
    if reason := _why_hooked_later(trainer):
        return reason
    if trainer.args.n_gpu > 1 and not getattr(trainer.model, "is_loaded_in_8bit", False):
        return "with several GPUs in one process the trainer uses DataParallel. Start it with `accelerate launch`"
    longest = getattr(getattr(trainer, "generation_config", None), "max_new_tokens", None)
    autocast = _AUTOCAST.get(trainer.accelerator.mixed_precision)
    try:
        check_temperature(trainer.temperature)
        for model in filter(lambda model: model is not None, (trainer.model, trainer.ref_model)):
            described = describe(model)
            for_lengths(described, longest or trainer.max_completion_length or 1)
            check_model(described, training=model is trainer.model)
            attention_sources(described)
            device = _destination(trainer) or described.decoder.device
            check_device(device, "it")
            _check_attention(described, device, autocast or layer_dtype(described))
            layers = trained_layers(model, described, device, autocast is not None)  # it may refuse recurrent layers
            if model is trainer.model and (replays or getattr(trainer, "aux_loss_enabled", False)):
                with_experts_on_the_pass(described, list(layers))
    except UnsupportedError as error:
        return str(error)
    return None


def how_layers_run(trainer: Any) -> str:
    """In the log-prob passes of a trainer that `why_no_scores` has no reason against."""
    described = describe(trainer.model)
    device, autocast = (
        _destination(trainer) or described.decoder.device,
        trainer.accelerator.mixed_precision in _AUTOCAST,
    )
    layers = list(trained_layers(trainer.model, described, device, autocast))
    unfit = [layer for layer in layers if isinstance(layer, Unfit)]
    plain = why_plain(device) if described.deltas and device.type == "cuda" else None
    rule = f". The gated delta rule runs in plain torch, which is slower, since {plain}" if plain else ""
    if not unfit:
        return "layers run on the training pass" + rule
    which = "layers" if len(unfit) == len(layers) else f"{len(unfit)} of {len(layers)} layers"
    return f"{which} run on the model's own modules, since {unfit[0].reason(described)}{rule}"


def _why_hooked_later(trainer: Any) -> str | None:
    """These hooks appear only when training starts."""
    if trainer.neftune_noise_alpha is not None:
        return NOISE
    if "underflow_overflow" in trainer.args.debug:
        return "debug='underflow_overflow' puts a forward hook on every module"
    return None


def _destination(trainer: Any) -> torch.device | None:
    """Under FSDP a model may wait on the CPU, or on some ranks on the meta device, until training starts."""
    return None if trainer.is_model_parallel else torch.device(trainer.accelerator.device)


def _check_attention(model: Description, device: torch.device, dtype: torch.dtype) -> None:
    """On one token. The back end alone knows its devices, dtypes and head sizes, which are the same for a rollout."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for head_dim in {attention.head_dim for attention in model.attentions}:
            x = torch.zeros(1, 1, head_dim, dtype=dtype, device=device)
            dualkv_attention(x, x, x, Layout([1], [-1]))


def calls_generate(trainer: Any) -> bool:
    """Whether the code of the trainer's classes, or a function that it calls, names `generate`."""
    for kind in type(trainer).__mro__:
        if kind.__module__ == "transformers.trainer":  # it names the method only to wrap it for FSDP
            continue
        for method in filter(inspect.isfunction, (getattr(value, "__func__", value) for value in vars(kind).values())):
            method = inspect.unwrap(method)
            names = set(_names(method))
            helpers = map(getattr(method, "__globals__", {}).get, names)
            if "generate" in names or any("generate" in _names(helper) for helper in helpers):
                return True
    return False


def _names(function: Any) -> Iterator[str]:
    """The attributes and globals that a function uses."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        yield from code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
