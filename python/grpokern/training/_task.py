"""What a training run asks of the model: each problem's tokens, and the reward for a completion."""

import math
import warnings
from array import array
from dataclasses import replace
from datetime import datetime
from typing import Any

from grpokern._base.chats import Chat
from grpokern._data.load import Problem
from grpokern._rollout.prompts import FarTooLong, encode_prompts
from grpokern.rewards._environment import Environment
from grpokern.rewards._functions import Reward, functions_of
from grpokern.rewards._grading import Grader, Grades, Lists

__all__ = ["Reward", "Task"]

_NAMED_ROWS = 3  # in a message about many


class Task:
    """Encodes every prompt at once, so that a bad one stops the run before its first step."""

    def __init__(
        self,
        tokenizer: Any,
        reward: Reward | None,
        problems: list[Problem],
        context: int,
        *,
        max_prompt_tokens: int | None = None,
        system_prompt: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        now: datetime | None = None,
        environment: Environment | None = None,
    ) -> None:
        """`now` is the time that a chat template sees, so that a run has the same prompts on the day it resumes."""
        self.tokenizer, self.context, self.environment = tokenizer, context, environment
        self.template_kwargs, self._system_prompt, self._now = template_kwargs, system_prompt, now
        if environment:
            self._prepare_episodes(environment, problems)
        self._columns = sorted({name for problem in problems for name in problem.columns if isinstance(name, str)})
        self._grader = Grader(functions_of(reward), self._columns + (environment.offers if environment else []))
        self._longest = math.inf if max_prompt_tokens is None else max_prompt_tokens
        self._room = context if max_prompt_tokens is None else max_prompt_tokens

        # Rows that repeat a prompt share one object.
        encoded: dict[tuple[int, bool], array[int]] = {}
        self._ids: dict[Problem, array[int]] = {}
        for problem in problems:
            if (key := (id(problem.prompt), problem.is_question)) not in encoded:
                encoded[key] = self._encode(problem)
            self._ids[problem] = encoded[key]
        if template_kwargs and all(isinstance(self._model_input(problem), str) for problem in problems):
            warnings.warn("chat_template_kwargs has no effect: no prompt goes through a chat template", stacklevel=2)
        if past := [problem for problem in problems if context <= self._length(problem) <= self._longest]:
            raise ValueError(
                f"{past[0].where}: the prompt has {self._count(past[0])} tokens; the model's context is {context}. "
                f"A max_prompt_tokens below that leaves out such prompts, of which there are {len(past)}"
            )

    def _prepare_episodes(self, environment: Environment, problems: list[Problem]) -> None:
        if not self.tokenizer.chat_template:
            raise ValueError("an environment or a tool needs a chat template, and the model's tokenizer has none")
        for problem in problems:
            environment.keywords(problem.prompt, problem.columns, problem.where)
        if environment.schemas:
            if "tools" in (self.template_kwargs or {}):
                raise ValueError("chat_template_kwargs has 'tools', which would hide the tools that the run calls")
            self.template_kwargs = (self.template_kwargs or {}) | {"tools": environment.schemas}

    def _model_input(self, problem: Problem) -> Any:
        """An episode is always a chat."""
        problem = replace(problem, is_question=True) if self.environment else problem
        return problem.model_input(self.tokenizer, self._system_prompt)

    def _encode(self, problem: Problem, chat: Chat | None = None) -> "array[int]":
        """Empty for a prompt that is too long to be worth tokenising."""
        if not isinstance(problem.prompt, str) and not self.tokenizer.chat_template:
            raise ValueError(f"{problem.where}: the prompt is a chat, but the model's tokenizer has no chat template")
        try:
            prompt, keywords, now = chat or self._model_input(problem), self.template_kwargs, self._now
            room = self.context if chat else self._room
            (ids,) = encode_prompts([prompt], self.tokenizer, context=room, now=now, template_kwargs=keywords)
            return array("i", ids)
        except FarTooLong:
            return array("i")
        except Exception as error:  # a chat template is a program, and may raise anything
            raise ValueError(f"{problem.where}: the prompt cannot be encoded: {error}") from error

    def _length(self, problem: Problem) -> float:
        return len(self._ids[problem]) or math.inf

    def _count(self, problem: Problem) -> str:
        return str(len(self._ids[problem]) or f"far more than {self._room}")

    def fitting(self, problems: list[Problem]) -> list[Problem]:
        """Those within `max_prompt_tokens`. A warning names the others."""
        if self._longest == math.inf or not (long := [p for p in problems if self._length(p) > self._longest]):
            return list(problems)
        long.sort(key=self._length, reverse=True)
        named = "; ".join(f"{problem.where} has {self._count(problem)}" for problem in long[:_NAMED_ROWS])
        fact = f"{len(long)} of {len(problems)} prompts are past max_prompt_tokens = {self._longest}"
        if len(long) == len(problems):
            raise ValueError(f"{fact}; the shortest has {self._count(long[-1])} tokens")
        warnings.warn(f"{fact}, and are left out: {named}", stacklevel=2)
        return [problem for problem in problems if self._length(problem) <= self._longest]

    def lengths(self) -> dict[Problem, int]:
        """Of the prompts within `max_prompt_tokens`."""
        return {problem: len(ids) for problem, ids in self._ids.items() if 0 < len(ids) <= self._longest}

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self._ids[problem].tolist()

    def opening(self, problem: Problem, added: str) -> tuple[Chat, list[int]]:
        """An episode's prompt and its tokens, with the text that the environment adds to the last message."""
        *chat, last = self._model_input(problem)
        if not added:
            return [*chat, last], self.prompt_ids(problem)
        content = last.get("content") or ""
        content = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
        chat.append(last | {"content": content})
        if not 0 < len(ids := self._encode(problem, chat)) < self.context:
            raise ValueError(
                f"{problem.where}: with the text from the environment's reset, the prompt has "
                f"{len(ids) or f'far more than {self.context}'} tokens; an episode may have {self.context}"
            )
        return chat, ids.tolist()

    def grade(
        self,
        problems: list[Problem],
        texts: list[str],
        completion_ids: list[list[int]],
        *,
        step: int = 0,
        steps: int = 0,
        given: Lists | None = None,
    ) -> Grades:
        """Takes one item per completion. As in TRL, a chat prompt gets a chat completion. `given` overrides."""
        lists: dict[str, list[Any]] = {name: [p.columns.get(name) for p in problems] for name in self._columns}
        lists["prompts"] = [problem.prompt for problem in problems]
        lists["completion_ids"] = [list(ids) for ids in completion_ids]
        lists["completions"] = [
            text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": text}]
            for problem, text in zip(problems, texts, strict=True)
        ]

        def describe(index: int) -> str:
            text = texts[index]
            shown = text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"
            return f"{problems[index].where}, completion {shown!r}"

        return self._grader.grade(lists | (given or {}), describe, step, steps)
