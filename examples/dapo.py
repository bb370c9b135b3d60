"""DAPO (Yu et al., 2025), as a changed copy of `grpokern/grpo.py`.

    advantage = (reward - the group's mean reward) / the group's standard deviation
    loss      = -sum over tokens of min(ratio * advantage, clip(ratio, 1 - clip_low, 1 + clip_high) * advantage)
                / the tokens of the mini-batch

The upper clip is wider than the lower, and dynamic sampling is on. The penalty on long completions is a reward of
its own, which is not added here.
"""

# This file uses only public names, so a copy of it runs anywhere: `python copy.py --help`.

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpokern import Scores, training
from grpokern.training import Batch, Clock, Pass, Problem, Run, Setup, generate, run_script, score

__all__ = ["Config", "train"]


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    clip_high: float = 0.28
    dynamic_sampling: bool = True


def train(
    config: Config, reward: Any = None, dataset: Any = None, *, environment: Any = None, tools: Any = None
) -> Path:
    """Trains `config.model` and returns the run's folder, which holds the logs and the trained `model`.

    `reward` follows TRL's convention: it gets the keywords `prompts`, `completions`, `completion_ids` and
    one list for each other column of the data, and returns a float for each completion. It takes the place of
    `config.reward`; with neither, `rewards.math_reward` serves. `dataset` takes the place of `config.data`: a
    sequence of rows such as a `datasets.Dataset`, or a mapping with a `train` and a `test` split.

    With an `environment` class or a list of functions as `tools`, which take the place of those settings, a
    completion is an episode of several turns. Only the model's own tokens are trained.
    """
    with Run(config, dataset) as run:
        setup = run.prepare(reward, environment=environment, tools=tools)
        optimizer = _optimizer(setup)
        # Only the weights and the optimizer are saved, so all else in a step must follow from its number.
        for step in run.steps(optimizer, evaluate=partial(_evaluate, setup)):
            metrics, sampled = _step(setup, optimizer, step)
            run.log(step, metrics, sampled)
    return run.folder


def _step(setup: Setup, optimizer: torch.optim.Optimizer, step: int) -> tuple[dict[str, float], Batch]:
    """One rollout and its updates. Returns the step's metrics, and all that it sampled."""
    config, clock = setup.config, Clock(setup.device)
    sampled, batch = _collect(setup, step, clock)
    parts = _mini_batches(setup, batch)

    # The ratio is to the policy that sampled. The first update still has that policy, and scores its own part.
    for part in parts[1:]:
        with clock.phase("update"), torch.no_grad():
            setup.run_passes(part.batch, part.groups, partial(_score_before_updates, setup, part))

    updates, rate = [], _learning_rate(setup, step)
    for number, part in enumerate(parts * config.inner_epochs):
        with clock.phase("update"):
            metrics = _accumulate_gradient(setup, part, first=number == 0)
        with clock.phase("optimizer"):
            updates.append(metrics | {"grad_norm": _apply_gradient(setup, optimizer, rate, step)})

    metrics = {"zero_advantage_share": 1 - len(_with_advantage(_advantages(sampled))) / len(sampled.problems)}
    metrics |= {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]}
    if config.dynamic_sampling:
        metrics["sampling_rounds"] = len(sampled.problems) // config.prompts_per_step
    return metrics | {"learning_rate": rate} | clock.read(), sampled


# Sampling


def _sample(
    setup: Setup, problems: list[Problem], n: int, done: int, clock: Clock | None = None, **sampling: Any
) -> Batch:
    """`n` rewarded completions of each problem, after `done` steps. They come from the weights that are trained."""
    config = setup.config
    sampling |= {"max_new_tokens": config.max_new_tokens, "top_p": config.top_p, "stop": config.stop}
    if setup.has_environment:
        return setup.play(problems, n, done=done, clock=clock, **sampling)
    return setup.sample(problems, n, partial(generate, setup.model, **sampling), done=done, clock=clock)


def _collect(setup: Setup, step: int, clock: Clock) -> tuple[Batch, Batch]:
    """All that a step samples, and the `prompts_per_step` groups of it to train on."""
    config, rounds = setup.config, list[Batch]()
    for refill in range(config.max_sampling_rounds if config.dynamic_sampling else 1):
        sampling = {"seed": setup.seed(step, refill), "temperature": config.temperature, "progress": False}
        rounds.append(_sample(setup, setup.choose(step, refill), config.group_size, step - 1, clock, **sampling))
        sampled = Batch.join(rounds)
        useful = _with_advantage(_advantages(sampled))
        if len(useful) >= config.prompts_per_step:
            break
    if config.dynamic_sampling and len(useful) < config.prompts_per_step:
        warnings.warn(
            f"dynamic_sampling found too few groups with an advantage in max_sampling_rounds = {len(rounds)} rounds. "
            "Such a step fills its batch with groups that have none",
            stacklevel=1,
        )
    others = sorted(set(range(len(sampled.problems))) - set(useful))
    return sampled, sampled.select(sorted((useful + others)[: config.prompts_per_step]))


def _evaluate(setup: Setup, step: int) -> Batch:
    """Samples the held-out problems, with the same noise at every step."""
    config = setup.config
    temperature = config.temperature if config.eval_temperature is None else config.eval_temperature
    return _sample(setup, setup.held_out, config.eval_samples, step, seed=setup.seed(0), temperature=temperature)


# The advantage


def _advantages(batch: Batch) -> Tensor:
    """[groups, group size]. A completion to which no reward applied has the reward NaN, and no advantage."""
    advantages = batch.rewards - batch.group_means
    variances = advantages.square().nansum(1, keepdim=True) / ((~advantages.isnan()).sum(1, keepdim=True) - 1)
    return (advantages / (variances.sqrt() + 1e-4)).nan_to_num(0)


def _with_advantage(advantages: Tensor) -> list[int]:
    return [group for group, found in enumerate(advantages.any(1).tolist()) if found]


@dataclass(frozen=True)
class _MiniBatch:
    """What one optimizer step trains on. The tensors are on the model's device."""

    batch: Batch
    groups: list[int]  # those to score. The others have no gradient, and still count in the normaliser
    advantages: Tensor  # [rows, 1]
    mask: Tensor  # [rows, longest]: the tokens that the model sampled, and none of an environment's
    old: Tensor  # [rows, longest]: log-probs under the policy that sampled, as `score` computes them
    anchor: Tensor  # the same under the starting model, for a KL term


def _mini_batches(setup: Setup, batch: Batch) -> list[_MiniBatch]:
    parts, size = [], len(batch.problems) // setup.config.mini_batches
    for index, advantages in enumerate(_advantages(batch).split(size)):
        part = batch.select(range(index * size, (index + 1) * size))
        # A term that needs no advantage, as KL does, needs every group. If none is left, one is scored
        # anyway: the update then has its diagnostics, and a gradient of zero.
        groups = list(range(size)) if setup.config.kl_coef else _with_advantage(advantages) or [0]
        old, anchor = torch.zeros(2, *part.logprobs.shape, device=setup.device)
        advantages = advantages.reshape(-1, 1).to(setup.device, torch.float32)
        parts.append(_MiniBatch(part, groups, advantages, part.mask.to(setup.device), old, anchor))
    return parts


# The loss


def _accumulate_gradient(setup: Setup, part: _MiniBatch, first: bool) -> dict[str, float]:
    """Gives the model the gradient of the mini-batch's loss. In a step's `first` update, fills `old` and `anchor`."""
    config, sampled = setup.config, part.batch.logprobs.to(setup.device)
    # Of the whole mini-batch, so that the gradient does not depend on how passes and ranks divide it.
    normaliser = int(part.batch.mask.sum())

    def one_pass(rows: Pass) -> dict[str, Tensor]:
        at = rows.index
        if first:
            _score_reference(setup, part, rows)
        scores = _own(_score(setup, setup.model, rows, entropy=True), part, rows)
        if first:
            part.old[at] = scores.logprobs.detach()

        log_ratio = scores.logprobs - part.old[at]
        losses, clipped = _clipped_loss(log_ratio, part.advantages[at], config.clip_low, config.clip_high)
        kl = _k3(scores.logprobs, part.anchor[at]) if config.kl_coef else torch.zeros_like(scores.logprobs)
        loss = ((losses + config.kl_coef * kl) * scores.mask).sum() / normaliser
        loss.backward()

        assert scores.entropy is not None
        per_token = {"entropy": scores.entropy, **({"kl": kl} if config.kl_coef else {}), "clip_fraction": clipped}
        per_token |= {"logprob_gap": (part.old[at] - sampled[at]).abs(), "tokens": scores.mask}
        return {"loss": loss} | {name: (values.detach() * scores.mask).sum() for name, values in per_token.items()}

    sums = setup.run_passes(part.batch, part.groups, one_pass)
    loss, tokens = sums.pop("loss"), sums.pop("tokens")
    return {"loss": loss} | {name: total / tokens for name, total in sums.items()}


def _clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip has stopped its gradient."""
    ratio = log_ratio.exp()
    free, clipped = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def _k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) from the sampled token: unbiased, and never negative."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def _score(setup: Setup, model: nn.Module, rows: Pass, entropy: bool = False) -> Scores:
    """A mixture of experts takes the experts that sampled, so that the update trains that network."""
    options: dict[str, Any] = {"temperature": setup.config.temperature, "entropy": entropy, "experts": rows.experts}
    with torch.autocast(setup.device.type, torch.bfloat16, enabled=setup.device.type == "cuda"):
        return score(model, rows.prompt_ids, rows.completion_ids, **options)


def _own(scores: Scores, part: _MiniBatch, rows: Pass) -> Scores:
    """An environment's tokens become like the padding past a row's end: masked, with a log-prob of 0."""
    mask = part.mask[rows.index]
    return replace(scores, logprobs=scores.logprobs.where(mask, 0), mask=mask)


def _score_reference(setup: Setup, part: _MiniBatch, rows: Pass) -> None:
    if setup.config.kl_coef:
        with torch.no_grad(), setup.reference() as reference:
            part.anchor[rows.index] = _own(_score(setup, reference, replace(rows, experts=None)), part, rows).logprobs


def _score_before_updates(setup: Setup, part: _MiniBatch, rows: Pass) -> None:
    _score_reference(setup, part, rows)
    part.old[rows.index] = _own(_score(setup, setup.model, rows), part, rows).logprobs


# The optimizer step


def _optimizer(setup: Setup) -> torch.optim.Optimizer:
    config = setup.config
    assert config.learning_rate is not None
    return torch.optim.AdamW(
        setup.parameters, config.learning_rate, betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True
    )


def _learning_rate(setup: Setup, step: int) -> float:
    """Steps count from 1. The warm-up ends at the full rate, and a decay would reach 0 one step after the last."""
    config = setup.config
    assert config.learning_rate is not None and config.steps is not None
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.learning_rate * factors[config.lr_schedule]


def _apply_gradient(setup: Setup, optimizer: torch.optim.Optimizer, rate: float, step: int) -> float:
    """Clips the gradient and steps, unless it is not finite. Returns its norm before clipping."""
    norm = nn.utils.clip_grad_norm_(setup.parameters, setup.config.max_grad_norm or math.inf).item()
    if math.isfinite(norm):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    else:
        warnings.warn(f"step {step}: the gradient is not finite, so the weights were left as they were", stacklevel=4)
    optimizer.zero_grad()
    return norm


if __name__ == "__main__":
    run_script(train, Config)
