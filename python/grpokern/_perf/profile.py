"""What `grpokern profile` runs, and the report that comes of it."""

import sys
from dataclasses import replace
from typing import Any, TypedDict

import torch
from transformers import AutoConfig

from grpokern import grpo
from grpokern._models.loading import auto_class, load_model
from grpokern._perf.advice import on_decode, on_step, on_update
from grpokern._perf.decode import Decode, DecodeProfiler
from grpokern._perf.device import describe
from grpokern._perf.step import Step, add_busy_times, time_step
from grpokern._perf.update import Update, UpdateProfiler
from grpokern._perf.workload import made_up_setup
from grpokern.training._config import Config
from grpokern.training._policy import load_policy
from grpokern.training._ranks import find_ranks
from grpokern.training._setup import prepare


class Report(TypedDict):
    model: str
    device: str
    data: str | None  # None for the made-up workload
    step: Step | None
    update: Update | None
    decode: Decode
    advice: list[str]


def profile(
    config: Config, prompt_length: int | None, *, decode_only: bool, random_weights: bool, sampling: dict[str, Any]
) -> Report:
    """With a `prompt_length`, the workload is made up, and otherwise it is the config's data."""
    ranks = find_ranks(config.device)
    if ranks.count > 1:
        raise ValueError("it measures one device: run it without torchrun, with one rank's share of the prompts")
    config = replace(config, learning_rate=0.0, eval_problems=0)
    model = _model(config, ranks.device, decode_only, random_weights)
    setup = made_up_setup(config, model, prompt_length) if prompt_length else prepare(config, model=model)
    config, optimizer = setup.config, grpo._optimizer(setup)
    assert config.max_new_tokens is not None
    prompts = [setup._task.prompt_ids(problem) for problem in setup.choose(2)]

    # All plain timings come before the first trace, after which launches may stay slower.
    print("Timing the rollout", file=sys.stderr)
    options = {"temperature": config.temperature, **sampling}
    profiler = DecodeProfiler(setup.model, prompts, config.group_size, config.max_new_tokens, **options)
    step, updater = None, None
    if not decode_only:
        print("Timing two training steps", file=sys.stderr)
        step, sampled = time_step(setup, optimizer)
        updater = UpdateProfiler(setup, sampled)
    print("Tracing", file=sys.stderr)
    decode = profiler.finish()
    update = updater.finish(decode["ceilings"]) if updater else None
    if step and ranks.device.type == "cuda":
        add_busy_times(step, setup, optimizer)

    advice = [
        *(on_step(step, config) if step else []),
        *(on_update(update, config) if update else []),
        *on_decode(decode),
    ]
    data = None if prompt_length else config.data
    device = describe(model.device)
    return Report(model=config.model, device=device, data=data, step=step, update=update, decode=decode, advice=advice)


def _model(config: Config, device: torch.device, decode_only: bool, random_weights: bool) -> Any:
    """The loop trains fp32 weights. A GPU holds those that stay as they are in bf16."""
    dtype = torch.bfloat16 if device.type == "cuda" and (decode_only or config.lora_rank) else torch.float32
    if random_weights:
        if config.load_in_4bit:
            raise ValueError(
                "--load-in-4bit quantises a checkpoint as it is read, so it can't go with --random-weights"
            )
        settings = AutoConfig.from_pretrained(config.model)
        with device:
            return auto_class(settings.model_type).from_config(settings, dtype=dtype)
    if decode_only:
        return load_model(config.model, dtype=dtype, device=device, in_4bit=config.load_in_4bit)
    return load_policy(config, device)
