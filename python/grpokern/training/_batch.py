"""Rewarded completions, and what the logs say about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpokern._data.load import Problem
from grpokern._rollout.result import Rollout
from grpokern.rewards._grading import Grades


@dataclass(frozen=True)
class Batch:
    """One row per completion; a problem's rows are adjacent. The tensors are on the CPU."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: Tensor  # [rows, longest], as sampled
    rewards: Tensor  # [problems, group size], NaN where no reward applied
    truncated: list[bool]
    texts: list[str]
    reward_metrics: dict[str, float]  # from the reward's log_metric
    extras: list[dict[str, Any]]  # from its log_extra

    @property
    def mixed(self) -> Tensor:
        """For each group, whether its rewards differ."""
        return self.rewards.nan_to_num(-torch.inf).amax(1) > self.rewards.nan_to_num(torch.inf).amin(1)

    def with_reward_metrics(self, record: dict[str, Any]) -> dict[str, Any]:
        """A reward's metric can't take the place of one of ours."""
        return record | self.reward_metrics | record


def rewarded(rollout: Rollout, grades: Grades, n: int, reward_truncated: bool) -> Batch:
    rewards = torch.tensor(grades.values, dtype=torch.float64)
    if not reward_truncated:
        rewards[torch.tensor(rollout.truncated) & ~rewards.isnan()] = 0
    return Batch(
        prompt_ids=rollout.prompt_ids,
        completion_ids=rollout.completion_ids,
        logprobs=rollout.logprobs.cpu(),
        rewards=rewards.view(-1, n),
        truncated=rollout.truncated,
        texts=rollout.texts or [],
        reward_metrics=grades.metrics,
        extras=[{name: values[row] for name, values in grades.extras.items()} for row in range(len(rewards))],
    )


def joined(shares: Sequence[Batch | None]) -> Batch:
    """The ranks' batches, end to end."""
    parts = [part for part in shares if part is not None]
    if len(parts) == 1:
        return parts[0]
    longest = max(part.logprobs.shape[1] for part in parts)

    def rows(name: str) -> list[Any]:
        return list(chain.from_iterable(getattr(part, name) for part in parts))

    def mean(name: str) -> float:
        having = [part for part in parts if name in part.reward_metrics]
        return float(np.average([p.reward_metrics[name] for p in having], weights=[len(p.texts) for p in having]))

    return Batch(
        prompt_ids=rows("prompt_ids"),
        completion_ids=rows("completion_ids"),
        logprobs=torch.cat([pad(part.logprobs, (0, longest - part.logprobs.shape[1])) for part in parts]),
        rewards=torch.cat([part.rewards for part in parts]),
        truncated=rows("truncated"),
        texts=rows("texts"),
        reward_metrics={name: mean(name) for name in rows("reward_metrics")},
        extras=rows("extras"),
    )


def describe(batch: Batch) -> dict[str, float]:
    return {
        "reward": batch.rewards.nanmean().item(),
        "length": float(np.mean([len(ids) for ids in batch.completion_ids])),
        "truncated_share": float(np.mean(batch.truncated)),
    }


def telling_rows(batch: Batch) -> list[int]:
    """All rows, those most worth reading first: groups that teach something, and in each its best and worst."""
    n, mixed = batch.rewards.shape[1], batch.mixed.tolist()
    ranked = batch.rewards.nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True).tolist()
    groups = sorted(range(len(ranked)), key=lambda group: not mixed[group])
    return [group * n + ranked[group][place] for group in groups for place in (0, -1, *range(1, n - 1))[:n]]


def sample_record(batch: Batch, problems: list[Problem], row: int) -> dict[str, Any]:
    group, member = divmod(row, batch.rewards.shape[1])
    return {
        "problem": problems[group].where,
        "prompt": problems[group].prompt,
        "completion": batch.texts[row],
        "reward": batch.rewards[group, member].item(),
        "truncated": batch.truncated[row],
        **({"extra": batch.extras[row]} if batch.extras[row] else {}),
    }
