"""Dr. GRPO: sample a group of completions for each problem, and move towards the better ones.

    advantage = reward - the group's mean reward
    loss      = -sum over tokens of min(ratio * advantage, clip(ratio, 0.8, 1.2) * advantage)
                / (completions * max_new_tokens)

Nothing is divided by a group's deviation or by a completion's own length, which are the two biases
that Dr. GRPO removes from GRPO. Rollouts read the weights that the optimizer writes.
"""

import copy
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from grpokern import generate, score
from grpokern._checkpoint import Run
from grpokern._config import Config, with_data_defaults
from grpokern._data import Problem, load_problems
from grpokern._loading import load_model, load_tokenizer
from grpokern._task import Reward, Task

__all__ = ["Config", "train"]

_CLIP = 0.2
_BETAS = (0.9, 0.95)
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class _Batch:
    """One row per completion; a problem's rows are adjacent."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: Tensor  # [rows, longest], as sampled
    rewards: Tensor  # [problems, group size], on the CPU
    truncated: list[bool]


def train(config: Config, reward: Reward | None = None, dataset: Any = None) -> Path:
    """Trains `config.model` and returns the run's folder, which holds the logs and the trained `model`.

    `reward` follows TRL's convention: it gets the keywords `prompts`, `completions`, `completion_ids` and
    one list for each other column of the data, and returns a float for each completion. The default is
    `rewards.math_reward`. `dataset` takes the place of `config.data`: a sequence of rows such as a
    `datasets.Dataset`, or a mapping with a `train` and a `test` split.
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a grpokern.grpo.Config, not {type(config).__name__}")
    if reward is not None and not callable(reward):
        raise TypeError(f"reward must be a function, not {type(reward).__name__}")
    if config.device not in (None, "cpu") and (torch.device(config.device).index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {config.device}, but torch sees {torch.cuda.device_count()} GPUs")
    config = with_data_defaults(config, built_in=dataset is None and config.data == "arithmetic")
    assert config.steps is not None and config.learning_rate is not None
    run = Run(config)
    problems, held_out = load_problems(config.data, dataset, config.eval_problems, need_answers=reward is None)

    # fp32 master weights: bf16 ones would round most updates of size 1e-6 away. Evaluation mode turns
    # dropout off, so that the policy which is trained is the one which was sampled.
    tokenizer = load_tokenizer(config.model)
    model: Any = load_model(config.model, dtype=torch.float32, device=config.device).eval()
    task = Task(tokenizer, reward, problems + held_out, context=model.config.max_position_embeddings)
    reference = copy.deepcopy(model).requires_grad_(False) if config.kl_coef else None
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, _BETAS, weight_decay=0, fused=True)
    if config.compile:
        _compile_layers(model)

    def evaluate(step: int) -> None:
        if held_out:
            result = _evaluate(model, task, held_out, config)
            run.log("eval", {"step": step, **result})
            margin = f" ± {1.96 * result['reward_stderr']:.3f} (95%, {len(held_out)} problems)"
            print(f"Held-out reward at step {step}: {result['reward']:.3f}{margin}", flush=True)

    done = run.start(model, optimizer)
    print(f"Training on {model.device} with {len(problems)} problems, from step {done}, in {run.folder}", flush=True)
    if done == 0:
        evaluate(0)

    with tqdm(total=config.steps, initial=done, desc="train", unit="step") as bar:
        for step in range(done + 1, config.steps + 1):
            # A step's problems and noise depend on the seed and its number alone, so a resumed run repeats them.
            start = time.perf_counter()
            chosen = [problems[index] for index in _choose(len(problems), step, config)]
            batch = _sample(model, task, chosen, config.group_size, _step_seed(step, config), config)
            sampled = time.perf_counter()

            metrics = _accumulate_gradient(model, reference, batch, config)
            metrics["grad_norm"] = _apply_gradient(model, optimizer, step)
            seconds = {"rollout_seconds": sampled - start, "update_seconds": time.perf_counter() - sampled}

            record = {**_describe(batch), **metrics, **seconds}
            run.log("metrics", {"step": step, **{k: v if math.isfinite(v) else None for k, v in record.items()}})
            if step % config.save_every == 0 or step == config.steps:
                run.save_checkpoint(step, model, optimizer)
            bar.set_postfix(reward=f"{record['reward']:.3f}", length=f"{record['length']:.0f}", refresh=False)
            bar.update()

    saved = run.save_model(model, tokenizer)
    if config.steps:
        evaluate(config.steps)
    print(f"Saved the model in {saved}")
    return run.folder


def _choose(count: int, step: int, config: Config) -> list[int]:
    """The problems of a step. Each epoch visits all of them, in a new order."""
    places = range((step - 1) * config.prompts_per_step, step * config.prompts_per_step)
    epochs = {place // count for place in places}
    orders = {epoch: np.random.default_rng([config.seed, epoch]).permutation(count) for epoch in epochs}
    return [int(orders[place // count][place % count]) for place in places]


def _step_seed(step: int, config: Config) -> int:
    return int(np.random.SeedSequence(config.seed, spawn_key=[step]).generate_state(1, np.uint64)[0]) >> 1


def _sample(model: nn.Module, task: Task, problems: list[Problem], n: int, seed: int, config: Config) -> _Batch:
    assert config.max_new_tokens is not None
    rollout = generate(
        model,
        [task.prompt_ids(problem) for problem in problems],
        tokenizer=task.tokenizer,
        n=n,
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature,
        seed=seed,
        progress=None if n == 1 else False,  # steps have a bar of their own
    )
    assert rollout.texts is not None
    rewards = task.rewards([problem for problem in problems for _ in range(n)], rollout.texts, rollout.completion_ids)
    rewards = [0.0 if cut else reward for reward, cut in zip(rewards, rollout.truncated, strict=True)]
    grouped = torch.tensor(rewards, dtype=torch.float64).view(-1, n)
    return _Batch(rollout.prompt_ids, rollout.completion_ids, rollout.logprobs, grouped, rollout.truncated)


def _evaluate(model: nn.Module, task: Task, problems: list[Problem], config: Config) -> dict[str, float]:
    """One sample for each problem, so the rewards are independent and their standard error is plain."""
    batch = _sample(model, task, problems, 1, _step_seed(0, config), config)
    stderr = batch.rewards.std(correction=min(1, len(problems) - 1)).item() / math.sqrt(len(problems))
    return {**_describe(batch), "reward_stderr": stderr, "problems": len(problems)}


def _describe(batch: _Batch) -> dict[str, float]:
    return {
        "reward": batch.rewards.mean().item(),
        "length": float(np.mean([len(ids) for ids in batch.completion_ids])),
        "truncated_share": float(np.mean(batch.truncated)),
    }


def _accumulate_gradient(model: Any, reference: nn.Module | None, batch: _Batch, config: Config) -> dict[str, float]:
    """Adds the gradient of the step's loss to the model's, one micro-batch at a time."""
    assert config.max_new_tokens is not None
    device = model.device
    problems, n = batch.rewards.shape
    advantages = (batch.rewards - batch.rewards.mean(1, keepdim=True)).flatten()
    normaliser = problems * n * config.max_new_tokens

    # A group with equal rewards has no advantage, so only a KL term can give it a gradient. If all are
    # left out, one is scored anyway: the step then has its diagnostics, and a gradient of zero.
    mixed = (batch.rewards != batch.rewards[:, :1]).any(1)
    advantages = (advantages * mixed.repeat_interleave(n)).to(device, torch.float32)  # a mean can round
    kept = [group for group in range(problems) if mixed[group] or reference is not None] or [0]
    groups = [range(group * n, (group + 1) * n) for group in kept]

    sums = torch.zeros(5, device=device)
    for rows in _micro_batches(groups, batch, config.micro_batch_tokens):
        prompts, completions = [batch.prompt_ids[row] for row in rows], [batch.completion_ids[row] for row in rows]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            if reference is not None:
                anchor = score(reference, prompts, completions, temperature=config.temperature).logprobs
            scores = score(model, prompts, completions, temperature=config.temperature, entropy=True)
        assert scores.entropy is not None
        logprobs, index = scores.logprobs, torch.tensor(rows).to(device, non_blocking=True)

        # Each rollout serves one update, so the old policy is this one and the ratio's value is 1.
        losses = _clipped_loss(logprobs, logprobs.detach(), advantages[index, None])
        kl = torch.zeros_like(logprobs) if reference is None else _k3(logprobs, anchor)
        loss = ((losses + config.kl_coef * kl) * scores.mask).sum() / normaliser
        loss.backward()

        with torch.no_grad():  # all of these are zero past a row's end
            gap = (logprobs - batch.logprobs.to(device)[index, : logprobs.shape[1]]).abs()
            sums += torch.stack([loss, scores.mask.sum(), scores.entropy.sum(), kl.sum(), gap.sum()])

    total_loss, tokens, entropy, divergence, total_gap = sums.tolist()
    return {
        "zero_advantage_share": 1 - mixed.double().mean().item(),
        "loss": total_loss,
        "entropy": entropy / tokens,
        **({} if reference is None else {"kl": divergence / tokens}),
        "logprob_gap": total_gap / tokens,
    }


def _clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)


def _k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) from the sampled token: unbiased, and never negative."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def _micro_batches(groups: Sequence[range], batch: _Batch, budget: int) -> Iterator[list[int]]:
    """Lists of rows with at most `budget` tokens, counting a prompt once. A longer row goes alone.

    A group is split only if it exceeds the budget by itself, since each part computes the prompt again.
    """
    rows: list[int] = []
    used = 0
    for group in groups:
        prompt = len(batch.prompt_ids[group[0]])
        lengths = [len(batch.completion_ids[row]) for row in group]
        if rows and used + prompt + sum(lengths) > budget:
            yield rows
            rows, used = [], 0
        used += prompt
        for row, length in zip(group, lengths, strict=True):
            if rows and used + length > budget:
                yield rows
                rows, used = [], prompt
            rows.append(row)
            used += length
    yield rows


def _apply_gradient(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    """Clips the gradient and steps, unless it is not finite. Returns its norm before clipping."""
    norm = nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM).item()
    if math.isfinite(norm):
        optimizer.step()
    else:
        warnings.warn(f"step {step}: the gradient is not finite, so the weights were left as they were", stacklevel=3)
    optimizer.zero_grad()
    return norm


def _compile_layers(model: Any) -> None:
    """The layers share one compiled graph, which serves every length."""
    for layer in model.model.layers:
        layer.compile(dynamic=True)
