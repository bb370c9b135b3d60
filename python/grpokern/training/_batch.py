"""Rewarded completions, and what the logs say about them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpokern._base.chats import Chat
from grpokern._base.public import public
from grpokern._data.load import Problem
from grpokern._rollout.result import Rollout
from grpokern.rewards._grading import Grades

_ROW_LISTS = ("prompt_ids", "completion_ids", "truncated", "texts", "extras")
_EPISODE_LISTS = ("turns", "chats")


@public("grpokern.training")
@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """From `Setup.sample` or `Setup.play`: a group of adjacent, rewarded rows for each problem, on the CPU."""

    problems: list[Problem]  # one for each group
    rewards: Tensor  # [groups, group size], float64, NaN where no reward applied
    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: Tensor  # [rows, longest], as sampled
    truncated: list[bool]
    texts: list[str]
    extras: list[dict[str, Any]]  # from the reward's log_extra
    reward_metrics: dict[str, float]  # from its log_metric
    # Of episodes only.
    turns: list[list[range]] | None = None  # the places in a row's `completion_ids` that the model wrote
    chats: list[Chat] | None = None  # with the prompt
    # Of a mixture of experts only: each row's choices, as `score` takes them.
    experts: list[Tensor] | None = None

    @property
    def mask(self) -> Tensor:
        """[rows, longest]: True for the tokens that the model sampled. Only those may be trained."""
        mask = np.zeros(self.logprobs.shape, bool)
        for row, turns in enumerate(self.turns or ([range(len(ids))] for ids in self.completion_ids)):
            for turn in turns:
                mask[row, turn.start : turn.stop] = True
        return torch.from_numpy(mask)

    @property
    def group_means(self) -> Tensor:
        """[groups, 1]: the mean of the rewards that applied. Equal rewards give exactly their value."""
        means = self.rewards.nanmean(1)
        highest = self.rewards.nan_to_num(-torch.inf).amax(1)
        return means.where(mixed(self) | means.isnan(), highest)[:, None]

    def select(self, groups: Iterable[int]) -> "Batch":
        """These groups, in this order. `reward_metrics` stay those of the whole."""
        groups, n = list(groups), self.rewards.shape[1]
        rows = [group * n + member for group in groups for member in range(n)]
        return Batch(
            problems=[self.problems[group] for group in groups],
            rewards=self.rewards[groups],
            logprobs=self.logprobs[rows],
            reward_metrics=self.reward_metrics,
            **{name: [getattr(self, name)[row] for row in rows] for name in _lists_of([self])},
        )

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Batches of one group size, end to end. A reward's metrics are averaged by their numbers of rows."""
        if len(batches) == 1:
            return batches[0]
        longest = max(part.logprobs.shape[1] for part in batches)

        def chained(name: str) -> list[Any]:
            return list(chain.from_iterable(getattr(part, name) for part in batches))

        def mean(name: str) -> float:
            having = [part for part in batches if name in part.reward_metrics]
            return float(np.average([p.reward_metrics[name] for p in having], weights=[len(p.texts) for p in having]))

        return Batch(
            problems=chained("problems"),
            rewards=torch.cat([part.rewards for part in batches]),
            logprobs=torch.cat([pad(part.logprobs, (0, longest - part.logprobs.shape[1])) for part in batches]),
            reward_metrics={name: mean(name) for name in chained("reward_metrics")},
            **{name: chained(name) for name in _lists_of(batches)},
        )


def _lists_of(batches: Sequence[Batch]) -> tuple[str, ...]:
    episodes = _EPISODE_LISTS if any(batch.turns is not None for batch in batches) else ()
    return _ROW_LISTS + episodes + (("experts",) if all(batch.experts is not None for batch in batches) else ())


def rewarded(rollout: Rollout, grades: Grades, n: int, reward_truncated: bool) -> Batch:
    lists = {name: getattr(rollout, name) for name in ("prompt_ids", "completion_ids", "truncated")}
    lists["experts"] = getattr(rollout, "experts", None)  # a sampler of the user's own may know of none
    return graded(grades, n, reward_truncated, logprobs=rollout.logprobs.cpu(), texts=rollout.texts or [], **lists)


def graded(grades: Grades, n: int, reward_truncated: bool, **rows: Any) -> Batch:
    """Without its problems. `rows` are the fields that say what was sampled."""
    rewards = torch.tensor(grades.values, dtype=torch.float64)
    if not reward_truncated:
        rewards[torch.tensor(rows["truncated"]) & ~rewards.isnan()] = 0
    return Batch(
        problems=[],
        rewards=rewards.view(-1, n),
        reward_metrics=grades.metrics,
        extras=[{name: values[row] for name, values in grades.extras.items()} for row in range(len(rewards))],
        **rows,
    )


def mixed(batch: Batch) -> Tensor:
    """For each group, whether its rewards differ."""
    return batch.rewards.nan_to_num(-torch.inf).amax(1) > batch.rewards.nan_to_num(torch.inf).amin(1)


def check_rewarded(batch: Batch) -> None:
    """Of a run's first batch, where no reward at all means that it does not fit the data."""
    if batch.rewards.isnan().all():
        raise ValueError(
            f"reward gave None for all of the first {len(batch.texts)} completions, from {batch.problems[0].where}"
        )


def with_reward_metrics(batch: Batch, record: dict[str, Any]) -> dict[str, Any]:
    """A reward's metric can't take the place of one of ours."""
    return record | batch.reward_metrics | record


def describe(batch: Batch) -> dict[str, float]:
    return {
        "reward": batch.rewards.nanmean().item(),
        "length": float(np.mean([len(ids) for ids in batch.completion_ids])),
        "truncated_share": float(np.mean(batch.truncated)),
    }


def telling_rows(batch: Batch) -> list[int]:
    """All rows, those most worth reading first: groups that teach something, and in each its best and worst."""
    n, differing = batch.rewards.shape[1], mixed(batch).tolist()
    ranked = batch.rewards.nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True).tolist()
    groups = sorted(range(len(ranked)), key=lambda group: not differing[group])
    return [group * n + ranked[group][place] for group in groups for place in (0, -1, *range(1, n - 1))[:n]]


def sample_record(batch: Batch, row: int) -> dict[str, Any]:
    group, member = divmod(row, batch.rewards.shape[1])
    return {
        "problem": batch.problems[group].where,
        "prompt": batch.problems[group].prompt,
        "completion": batch.texts[row],
        "reward": batch.rewards[group, member].item(),
        "truncated": batch.truncated[row],
        **({"messages": batch.chats[row]} if batch.chats else {}),
        **({"extra": batch.extras[row]} if batch.extras[row] else {}),
    }
