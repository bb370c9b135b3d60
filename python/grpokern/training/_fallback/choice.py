"""Decides once for a run whether its model is on the engine, and sends each call that way."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from _grpokern import UnsupportedError
from grpokern._models.decoder import describe, inner_model
from grpokern._models.positions import for_lengths, most_positions
from grpokern._rollout.engine import Engine
from grpokern._rollout.generate import generate as engine_generate
from grpokern._rollout.result import Rollout
from grpokern._score.result import Scores
from grpokern._score.score import score as engine_score
from grpokern.training._config import Config
from grpokern.training._fallback.engine import StockEngine
from grpokern.training._fallback.model import autocast, check_fits
from grpokern.training._fallback.rollout import stock_generate
from grpokern.training._fallback.score import stock_score
from grpokern.training._fallback.update import check_trainable
from grpokern.training._task import Task

_MARK = "_grpokern_fallback"  # on the model, so that a copy has it too


def fall_back_if_refused(model: Any, config: Config, task: Task, *, trained: bool, quiet: bool) -> None:
    """Goes by all of the task's prompts, so that a run never changes its way, or meets the context, after it starts."""
    assert config.max_new_tokens is not None
    if not (lengths := task.lengths()):
        return  # which is Setup's to report
    longest = max(lengths, key=lengths.__getitem__)
    prompt, shortest, new = lengths[longest], min(lengths.values()), config.max_new_tokens
    if task.environment:  # an episode ends at the context, and an Engine caches rows of every length
        shortest, new = 1, min(new, task.context - prompt)
    if (reason := _why_refused(model, prompt + new - 1, shortest, trained)) is None:
        if task.environment and (most := most_positions(describe(model))):  # `reset` may lengthen a prompt
            task.context = min(task.context, most + 1)  # the last token takes no position
        return
    advice = ". Lower max_new_tokens, or leave long prompts out with max_prompt_tokens"
    check_fits(model, longest.where, prompt, new, advice)
    if trained:
        check_trainable(model, reason)
    fall_back(model)
    if not quiet:
        how = (
            "transformers' own generate and forward, which are slower" + ", and compile has no effect" * config.compile
        )
        warnings.warn(f"the model runs on {how}. The engine refuses it: {reason}", stacklevel=1)


def _why_refused(model: Any, longest: int, shortest: int, trained: bool) -> str | None:
    """On rows of these lengths. It runs a few tokens, since only the back end knows the sizes that it takes."""
    try:
        for_lengths(describe(model), longest, shortest)
        out = engine_generate(model, [[0]], max_new_tokens=2, eos_token_id=[], seed=0, progress=False)
        if trained:
            with torch.no_grad(), autocast(model):
                engine_score(model, out.prompt_ids, out.completion_ids, experts=out.experts)
    except UnsupportedError as error:
        return str(error).removeprefix("model: ")
    return None


def fall_back(model: Any) -> None:
    setattr(inner_model(model), _MARK, True)


def has_fallen_back(model: Any) -> bool:
    return isinstance(model, nn.Module) and hasattr(inner_model(model), _MARK)


def generate(model: Any, prompts: Any, **options: Any) -> Rollout:
    """`grpokern.generate`, but on transformers' `generate` for a `Setup`'s model that the engine refuses."""
    return (stock_generate if has_fallen_back(model) else engine_generate)(model, prompts, **options)


def score(
    model: nn.Module, prompt_ids: Sequence[Sequence[int]], completion_ids: Sequence[Sequence[int]], **options: Any
) -> Scores:
    """`grpokern.score`, but on the model's own forward for a `Setup`'s model that the engine refuses."""
    return (stock_score if has_fallen_back(model) else engine_score)(model, prompt_ids, completion_ids, **options)


def engine_for(model: Any, tokenizer: Any) -> Engine | StockEngine:
    return StockEngine(model, tokenizer) if has_fallen_back(model) else Engine(model, tokenizer=tokenizer)
