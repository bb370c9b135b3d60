"""Played episodes as a rewarded batch."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from grpokern._data.problem import Problem
from grpokern.training._batch import Batch, graded
from grpokern.training._config import Config
from grpokern.training._episodes.play import Episode
from grpokern.training._task import Task


def rewarded_episodes(
    task: Task, problems: list[Problem], episodes: list[Episode], n: int, config: Config, done: int
) -> Batch:
    """Takes a problem for each episode. The batch is without them."""
    texts, ids = [episode.messages[-1]["content"] for episode in episodes], [episode.ids for episode in episodes]
    given: dict[str, list[Any]] = {
        "prompts": [episode.prompt for episode in episodes],
        "completions": [episode.messages for episode in episodes],
        "environments": [episode.instance.object for episode in episodes],
        "environment_rewards": [episode.reward for episode in episodes],
    }
    batch = graded(
        task.grade(problems, texts, ids, step=done, steps=config.steps or 0, given=given),
        n,
        config.reward_truncated,
        prompt_ids=[episode.prompt_ids for episode in episodes],
        completion_ids=ids,
        logprobs=torch.zeros(len(ids), max(map(len, ids)), device="cpu"),
        truncated=[episode.truncated for episode in episodes],
        texts=texts,
        turns=[episode.turns for episode in episodes],
        chats=[episode.prompt + episode.messages for episode in episodes],
        experts=[episode.experts for episode in episodes if episode.experts is not None] or None,
    )
    batch.logprobs[batch.mask] = torch.cat([turn for episode in episodes for turn in episode.logprobs]).cpu()

    counts = {
        "turns": [len(episode.turns) for episode in episodes],
        "environment_tokens": [len(episode.ids) - sum(map(len, episode.turns)) for episode in episodes],
    }
    if task.environment and task.environment.schemas:
        counts["tool_calls"] = [episode.instance.calls for episode in episodes]
        counts["tool_errors"] = [episode.instance.errors for episode in episodes]
    return replace(batch, reward_metrics=batch.reward_metrics | {name: fmean(row) for name, row in counts.items()})
