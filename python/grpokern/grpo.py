"""Dr. GRPO: sample a group of completions for each problem, and move towards the better ones.

    advantage = reward - the group's mean reward
    loss      = -sum over tokens of min(ratio * advantage, clip(ratio, 0.8, 1.2) * advantage)
                / (completions * max_new_tokens)

Nothing is divided by a group's deviation or by a completion's own length, which are the two biases
that Dr. GRPO removes from GRPO. Rollouts read the weights that the optimizer writes.
"""

import math
import warnings
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpokern import generate, score
from grpokern._base.device import upload
from grpokern._data.load import Problem, load_problems
from grpokern._models.loading import load_tokenizer
from grpokern._models.update import compile_layers
from grpokern.rewards._functions import load_reward, needs_answers
from grpokern.training._batch import Batch, describe, joined, rewarded, sample_record, telling_rows
from grpokern.training._clock import Clock
from grpokern.training._config import Config, with_data_defaults
from grpokern.training._evaluation import Z, mean_reward
from grpokern.training._passes import Passes
from grpokern.training._policy import Reference, load_policy, make_trainable
from grpokern.training._ranks import Ranks, equals_adjacent, find_ranks
from grpokern.training._run.folder import Run
from grpokern.training._task import Reward, Task

__all__ = ["Config", "train"]

_CLIP = 0.2
_BETAS = (0.9, 0.95)
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class _State:
    config: Config
    ranks: Ranks
    task: Task
    problems: list[Problem]
    held_out: list[Problem]
    model: Any
    reference: Reference | None  # for a KL term
    parameters: list[nn.Parameter]  # those that are trained
    optimizer: torch.optim.Optimizer
    passes: Passes


def train(config: Config, reward: Reward | None = None, dataset: Any = None) -> Path:
    """Trains `config.model` and returns the run's folder, which holds the logs and the trained `model`.

    `reward` follows TRL's convention: it gets the keywords `prompts`, `completions`, `completion_ids` and
    one list for each other column of the data, and returns a float for each completion. It takes the place of
    `config.reward`; with neither, `rewards.math_reward` serves. `dataset` takes the place of `config.data`: a
    sequence of rows such as a `datasets.Dataset`, or a mapping with a `train` and a `test` split.
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a grpokern.grpo.Config, not {type(config).__name__}")
    config = with_data_defaults(config, dataset)
    assert config.steps is not None
    ranks = find_ranks(config.device)

    with Run(config, ranks) as run:
        state = ranks.together(lambda: _prepare(config, reward, dataset, ranks=ranks, now=run.began))
        done = run.start(state.model, state.optimizer, map(state.task.prompt_ids, state.problems))
        where = ranks.device if ranks.count == 1 else f"{ranks.count} ranks"
        ranks.say(f"Training on {where} with {len(state.problems)} problems, from step {done}, in {run.folder}")

        with ranks.bar(total=config.steps, initial=done, desc="train", unit="step") as bar:
            for step in range(done, config.steps + 1):
                if step > done:
                    metrics, samples = _step(state, step)
                    run.log(step, metrics=[metrics], samples=samples)
                    bar.set_postfix(reward=f"{metrics['reward']:.3f}", length=f"{metrics['length']:.0f}", refresh=False)
                    bar.update()
                # A checkpoint comes before its step's evaluation, which a resumed run therefore makes again.
                stopping = run.is_stopping()
                if saving := step == config.steps or (step > done and (stopping or step % config.save_every == 0)):
                    run.save(step, state.model, state.optimizer, state.task.tokenizer)
                if stopping:
                    run.stop(step)
                due = step in (0, config.steps) or (config.eval_every and step % config.eval_every == 0)
                if due and state.held_out:
                    run.log(step, eval=[_evaluate(state, step)])
                if saving or due:
                    run.plot()

    ranks.say(f"Saved the model in {run.folder / 'model'}")
    return run.folder


def _prepare(
    config: Config,
    reward: Reward | None = None,
    dataset: Any = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    ranks: Ranks | None = None,
    now: datetime | None = None,
) -> _State:
    """Loads all that a step needs, what is quick to check first. Writes nothing."""
    config, ranks = with_data_defaults(config, dataset), ranks or find_ranks(config.device)
    assert config.learning_rate is not None
    if reward is None and config.reward is not None:
        reward = load_reward(config.reward)
    problems, held_out = load_problems(
        config.data,
        dataset,
        config.eval_problems,
        need_answers=needs_answers(reward),
        prompt_column=config.prompt_column,
        answer_column=config.answer_column,
        eval_data=config.eval_data,
    )

    tokenizer = load_tokenizer(config.model) if tokenizer is None else tokenizer
    model, reference = make_trainable(load_policy(config, ranks.device) if model is None else model, config)
    if config.compile:
        compile_layers(model)
    prompting: dict[str, Any] = {"max_prompt_tokens": config.max_prompt_tokens, "system_prompt": config.system_prompt}
    task = Task(tokenizer, reward, problems + held_out, model.config.max_position_embeddings, now=now, **prompting)

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, config.learning_rate, _BETAS, weight_decay=0, fused=True)
    problems, held_out, passes = task.fitting(problems), task.fitting(held_out), Passes(model, config)
    return _State(config, ranks, task, problems, held_out, model, reference, parameters, optimizer, passes)


def _step(state: _State, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """One rollout and its update. Returns the step's metrics and a few of its completions.

    A step's problems and noise depend on the seed and its number alone, so a resumed run repeats them.
    """
    config, clock = state.config, Clock(state.ranks.device)
    problems = equals_adjacent([state.problems[i] for i in _choose(len(state.problems), step, config)], state.task)
    sampling = {"n": config.group_size, "progress": False, **_sampling(step, config)}
    batch = _sample(state.model, state.task, problems, sampling, config, state.ranks, clock, step - 1)

    epochs = []
    starting = torch.zeros(2, *batch.logprobs.shape, device=state.ranks.device)
    for epoch in range(config.inner_epochs):
        with clock.phase("update"):
            metrics = _accumulate_gradient(state, batch, starting, first=epoch == 0)
        with clock.phase("optimizer"):
            epochs.append(metrics | {"grad_norm": _apply_gradient(state, step)})

    metrics = {name: sum(epoch[name] for epoch in epochs) / len(epochs) for name in epochs[0]}
    metrics = {**describe(batch), "zero_advantage_share": 1 - batch.mixed.double().mean().item(), **metrics}
    samples = [sample_record(batch, problems, row) for row in telling_rows(batch)[: config.log_samples]]
    return batch.with_reward_metrics(metrics | clock.read()), samples


def _choose(count: int, step: int, config: Config) -> list[int]:
    """The problems of a step. Each epoch visits all of them, in a new order."""
    places = range((step - 1) * config.prompts_per_step, step * config.prompts_per_step)
    epochs = {place // count for place in places}
    orders = {epoch: np.random.default_rng([config.seed, epoch]).permutation(count) for epoch in epochs}
    return [int(orders[place // count][place % count]) for place in places]


def _sampling(step: int, config: Config) -> dict[str, Any]:
    seed = int(np.random.SeedSequence(config.seed, spawn_key=[step]).generate_state(1, np.uint64)[0]) >> 1
    return {"seed": seed, "max_new_tokens": config.max_new_tokens, "temperature": config.temperature}


def _sample(
    model: nn.Module,
    task: Task,
    problems: list[Problem],
    sampling: dict[str, Any],
    config: Config,
    ranks: Ranks,
    clock: Clock,
    done: int = 0,
) -> Batch:
    """Each rank samples and rewards its share of the problems, and all get the whole batch."""

    def sample_share() -> Batch | None:
        if not (share := problems[ranks.share(len(problems))]):
            return None
        with clock.phase("rollout"), ranks.drawing_share(len(problems), sampling["n"]):
            prompts = [task.prompt_ids(problem) for problem in share]
            rollout = generate(model, prompts, tokenizer=task.tokenizer, **sampling)
        with clock.phase("reward"):
            assert rollout.texts is not None
            rows = [problem for problem in share for _ in range(sampling["n"])]
            grades = task.grade(rows, rollout.texts, rollout.completion_ids, step=done, steps=config.steps or 0)
            return rewarded(rollout, grades, sampling["n"], config.reward_truncated)

    batch = joined(ranks.gather(sample_share))
    if done == 0 and batch.rewards.isnan().all():
        raise ValueError(
            f"reward gave None for all of the first {len(batch.texts)} completions, from {problems[0].where}"
        )
    return batch


def _accumulate_gradient(state: _State, batch: Batch, starting: Tensor, first: bool) -> dict[str, float]:
    """Gives the model the gradient of the batch's loss, summed over micro-batches and ranks.

    The `first` epoch on a batch puts the policy's and the reference's log-probs in `starting`, for later ones.
    """
    config, device = state.config, state.ranks.device
    assert config.max_new_tokens is not None
    problems, n = batch.rewards.shape
    normaliser = problems * n * config.max_new_tokens
    advantages = (batch.rewards - batch.rewards.nanmean(1, keepdim=True)).nan_to_num(0)
    advantages = (advantages * batch.mixed[:, None]).view(-1, 1).to(device, torch.float32)  # a mean can round
    sampled, (old, anchor) = batch.logprobs.to(device), starting

    def score_rows(model: nn.Module, rows: list[int], entropy: bool) -> Any:
        prompts, completions = [batch.prompt_ids[row] for row in rows], [batch.completion_ids[row] for row in rows]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return score(model, prompts, completions, temperature=config.temperature, entropy=entropy)

    def one_pass(rows: list[int]) -> Tensor:
        longest = max(len(batch.completion_ids[row]) for row in rows)
        at = upload(torch.tensor(rows), device), slice(longest)
        if first and state.reference is not None:
            with torch.no_grad(), state.reference() as reference:
                anchor[at] = score_rows(reference, rows, entropy=False).logprobs
        scores = score_rows(state.model, rows, entropy=True)
        if first:
            old[at] = scores.logprobs.detach()

        losses, clipped = _clipped_loss(scores.logprobs, old[at], advantages[at[0]])
        kl = torch.zeros_like(losses) if state.reference is None else _k3(scores.logprobs, anchor[at])
        loss = ((losses + config.kl_coef * kl) * scores.mask).sum() / normaliser
        loss.backward()
        with torch.no_grad():  # all of these are zero past a row's end
            per_token = scores.mask, scores.entropy, kl, clipped, (old[at] - sampled[at]).abs()
            return torch.stack([loss, *(values.sum() for values in per_token)])

    # A group with equal rewards has no advantage, so only a KL term can give it a gradient. If all are
    # left out, one is scored anyway: the step then has its diagnostics, and a gradient of zero.
    kept = [group for group, mixed in enumerate(batch.mixed.tolist()) if mixed or state.reference is not None] or [0]
    groups = [range(group * n, (group + 1) * n) for group in kept[state.ranks.share(len(kept))]]
    sums = state.ranks.gather(lambda: [part.tolist() for part in state.passes.run(groups, batch, one_pass)])
    state.ranks.sum_gradients(state.parameters)

    loss, tokens, entropy, kl, clipped, gap = np.sum([part for parts in sums for part in parts], 0).tolist()
    means = {"entropy": entropy, "kl": kl, "clip_fraction": clipped, "logprob_gap": gap}
    return {"loss": loss} | {name: total / tokens for name, total in means.items() if name != "kl" or state.reference}


def _clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip has stopped its gradient."""
    ratio = (logprobs - old_logprobs).exp()
    free, clipped = ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages
    return -torch.minimum(free, clipped), clipped < free


def _k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) from the sampled token: unbiased, and never negative."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def _apply_gradient(state: _State, step: int) -> float:
    """Clips the gradient and steps, unless it is not finite. Returns its norm before clipping."""
    norm = nn.utils.clip_grad_norm_(state.parameters, _MAX_GRAD_NORM).item()
    if math.isfinite(norm):
        state.optimizer.step()
    else:
        warnings.warn(f"step {step}: the gradient is not finite, so the weights were left as they were", stacklevel=4)
    state.optimizer.zero_grad()
    return norm


def _evaluate(state: _State, step: int) -> dict[str, float]:
    """One sample for each held-out problem, with the same noise at every step."""
    config, ranks = state.config, state.ranks
    sampling = {"n": 1, "progress": False if ranks.index else None, **_sampling(0, config)}
    batch = _sample(state.model, state.task, state.held_out, sampling, config, ranks, Clock(ranks.device), step)
    result = mean_reward(batch)
    margin = f"± {Z * result['reward_stderr']:.3f} (95%, {result['problems']} problems)"
    ranks.say(f"Held-out reward at step {step}: {result['reward']:.3f} {margin}")
    return batch.with_reward_metrics(result)
