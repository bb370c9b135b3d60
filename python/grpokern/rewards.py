"""Reward functions, in TRL's convention: completions and dataset columns in, one float each out."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpokern._answers import final_answer, gold_answer, rounds_to

__all__ = ["math_reward"]


def math_reward(
    completions: Sequence[str | Sequence[Mapping[str, Any]]], answer: Sequence[object], **_: object
) -> list[float]:
    r"""1.0 for each completion whose final answer has the value of its `answer`, else 0.0.

    The final answer is the last `\boxed{}`, else the number after the last `####`, else the last number.
    Integers, decimals and fractions are compared exactly, so `$1,250.00` equals `1250`. Nothing is
    evaluated, and the time is linear in the text. A completion is a string or a chat. An `answer` is a
    number, or a worked solution that marks one with `####` or `\boxed{}`; any other raises `ValueError`.
    """
    for name, values in ("completions", completions), ("answer", answer):
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a list with one item per completion, not {type(values).__name__}")
    if len(completions) != len(answer):
        raise ValueError(f"completions has {len(completions)} items and answer has {len(answer)}")
    rewards = []
    for index, (completion, expected) in enumerate(zip(completions, answer, strict=True)):
        gold = gold_answer(expected)
        if gold is None:
            raise ValueError(f"answer[{index}] is not a number: {expected!r}")
        value = final_answer(_text(index, completion))
        rewards.append(float(value == gold or rounds_to(value, expected)))
    return rewards


def _text(index: int, completion: object) -> str:
    match completion:
        case str(text) | [*_, {"content": str(text)}]:
            return text
    raise TypeError(f"completions[{index}] must be a string, or a chat whose last message has text as its content")
