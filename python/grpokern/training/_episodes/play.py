"""Plays episodes side by side on one engine. Each asks for its next turn as soon as it has its reply."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from grpokern._base.chats import Chat
from grpokern._data.problem import Problem
from grpokern._rollout.result import Rollout
from grpokern.rewards._calls import TooSlow
from grpokern.rewards._environment import Environment, Instance
from grpokern.rewards._event_loop import run_apart
from grpokern.training._config import Config
from grpokern.training._episodes.reading import Reader
from grpokern.training._episodes.replies import Replies
from grpokern.training._task import Task

Generate = Callable[..., Awaitable[Rollout]]  # `Engine.agenerate`


@dataclass
class Episode:
    instance: Instance
    prompt: Chat
    prompt_ids: list[int]
    messages: Chat = field(default_factory=list)  # after the prompt. The last is always the model's
    ids: list[int] = field(default_factory=list)
    turns: list[range] = field(default_factory=list)  # the model's places in `ids`
    logprobs: list[Tensor] = field(default_factory=list)  # of each turn
    experts: Tensor | None = None  # as a Rollout has them for a row
    truncated: bool = False
    reward: Any = None  # the environment's own

    def add_experts(self, whole: Tensor) -> None:
        """Where a turn has computed earlier tokens again, the choices that sampled them stay."""
        if self.experts is not None:
            whole[: len(self.experts)] = self.experts
        self.experts = whole


class Player:
    """Checks at once that the chat template can show the environment's tools and replies."""

    def __init__(self, config: Config, task: Task, environment: Environment, eos_ids: Collection[int]) -> None:
        self._config, self._task, self._environment = config, task, environment
        keywords = task.template_kwargs or {}
        self._replies = Replies(task.tokenizer, keywords, eos_ids)
        if environment.schemas:
            self._replies.check_tools()
        self._reader = Reader(task.tokenizer, environment.schemas, keywords.get("chat_template"))

    def play(
        self,
        rows: Sequence[tuple[int, Problem]],
        generate: Generate,
        seed: int,
        limit: int,
        ended: Callable[[], object],
    ) -> list[Episode]:
        """An episode of at most `limit` tokens for each row, whose noise follows from `seed` and the row's number."""

        async def one(number: int, problem: Problem, places: asyncio.Semaphore) -> Episode:
            async def turn(ids: list[int], index: int, most: int) -> Rollout:
                (own,) = np.random.SeedSequence(seed, spawn_key=[number, index]).generate_state(1, np.uint64).tolist()
                return await generate([ids], seed=[own], max_new_tokens=most)

            async with places:
                episode = await self._episode(problem, turn, limit)
            ended()
            return episode

        async def every() -> list[Episode]:
            places = asyncio.Semaphore(self._config.parallel_episodes)
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(number, problem, places)) for number, problem in rows]
            except ExceptionGroup as errors:
                first = errors.exceptions[0]
            else:
                return [task.result() for task in tasks]
            raise first  # outside the handler, so that it keeps its own cause

        return run_apart(every())

    async def _episode(self, problem: Problem, turn: Generate, limit: int) -> Episode:
        instance = Instance(self._environment, problem.where)
        try:
            added = await instance.start(problem.prompt, problem.columns)
            episode = Episode(instance, *self._task.opening(problem, added))
            room = min(limit, self._task.context - len(episode.prompt_ids))
            episode.truncated = not await self._converse(episode, turn, room)
            episode.reward = await instance.reward()
        except BaseException:
            with suppress(Exception):  # as after a `reset` that failed half way, whose error is the one to show
                await instance.close()
            raise
        await instance.close()
        return episode

    async def _converse(self, episode: Episode, turn: Generate, room: int) -> bool:
        """False if the episode is cut off. A reply is added only if a turn follows it."""
        config, before = self._config, episode.prompt_ids
        while True:
            most = min(room - len(episode.ids), config.max_turn_tokens or room)
            out = await turn(episode.prompt_ids + episode.ids, len(episode.turns), most)
            (ids,) = out.completion_ids
            message, unreadable = self._reader.read(ids, before)
            episode.turns.append(range(len(episode.ids), len(episode.ids) + len(ids)))
            episode.ids += ids
            episode.logprobs.append(out.logprobs[0])
            if out.experts is not None:
                episode.add_experts(out.experts[0])
            episode.messages.append(message)
            if out.truncated[0] and len(episode.ids) == room:
                return False

            chat = episode.prompt + episode.messages
            try:
                replies = await episode.instance.answer(chat, unreadable)
            except TooSlow:
                return False
            if replies is None or len(episode.turns) == config.max_turns:
                return True
            if (encoded := self._replies.encode(chat, replies, ids[-1], room - len(episode.ids))) is None:
                return False
            episode.ids += (before := encoded)
            episode.messages += replies
