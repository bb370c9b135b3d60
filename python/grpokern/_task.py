"""What a training run asks of the model: each problem's tokens, and the reward for a completion."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from grpokern._data import Problem
from grpokern._prompts import encode_prompts
from grpokern.rewards import math_reward

Reward = Callable[..., Sequence[float]]


class Task:
    """Encodes every prompt at once, so that a bad one stops the run before its first step."""

    def __init__(self, tokenizer: Any, reward: Reward | None, problems: list[Problem], context: int) -> None:
        self.tokenizer = tokenizer
        self._reward: Reward = math_reward if reward is None else reward
        self._columns = sorted({name for problem in problems for name in problem.columns})
        self._ids: dict[str, list[int]] = {}
        for problem in problems:
            try:
                (ids,) = encode_prompts([problem.model_input(tokenizer)], tokenizer)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{problem.where}: the prompt cannot be encoded: {error}") from error
            if len(ids) >= context:
                raise ValueError(f"{problem.where}: the prompt has {len(ids)} tokens; the model's context is {context}")
            self._ids[problem.where] = ids

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self._ids[problem.where]

    def rewards(self, problems: list[Problem], texts: list[str], completion_ids: list[list[int]]) -> list[float]:
        """Calls the reward as TRL does, with one item per completion: a chat prompt gets a chat completion."""
        arguments: dict[str, Any] = {name: [p.columns.get(name) for p in problems] for name in self._columns}
        arguments["prompts"] = [problem.prompt for problem in problems]
        arguments["completion_ids"] = [list(ids) for ids in completion_ids]
        arguments["completions"] = [
            text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": text}]
            for problem, text in zip(problems, texts, strict=True)
        ]
        values = self._reward(**arguments)
        if not hasattr(values, "__len__") or len(values) != len(texts):
            raise ValueError(f"reward must return one number for each of {len(texts)} completions, not {values!r:.80}")
        for value, problem, text in zip(values, problems, texts, strict=True):
            if not (hasattr(value, "__float__") and math.isfinite(value)):
                raise ValueError(f"reward gave {value!r} for {problem.where}, completion {text!r:.200}")
        return [float(value) for value in values]
