"""Reward functions, in TRL's convention: completions and dataset columns in, one float each out."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from grpokern.rewards._answers import Answer, answer_to, gold_answer, rounds_to, why_unreadable
from grpokern.rewards._latex import latex
from grpokern.rewards._verify import equal

__all__ = ["boxed_reward", "math_reward"]

_Completions = Sequence[str | Sequence[Mapping[str, Any]]]


def math_reward(completions: _Completions, answer: Sequence[object], **_: object) -> list[float]:
    r"""1.0 for each completion whose final answer equals its `answer`, else 0.0.

    The final answer is the last `\boxed{}`, else what follows the last `####`, else the last number or formula, in
    the text after any `</think>`. Plain numbers are compared exactly, so `$1,250.00` equals `1250`. Expressions,
    sets, intervals and equations are compared by Math-Verify; one that takes over 5 s gets 0.0 and a warning.

    A completion is a string or a chat. An `answer` is a number, LaTeX, a list of those, or a worked solution that
    marks one with `####` or `\boxed{}`; any other raises `ValueError`.
    """
    return _rewards(completions, answer, only_boxed=False)


def boxed_reward(completions: _Completions, answer: Sequence[object], **_: object) -> list[float]:
    r"""As `math_reward`, but a completion with no `\boxed{}` gets 0.0, as in the Dr. GRPO paper."""
    return _rewards(completions, answer, only_boxed=True)


def _rewards(completions: _Completions, answer: Sequence[object], *, only_boxed: bool) -> list[float]:
    for name, values in ("completions", completions), ("answer", answer):
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a list with one item per completion, not {type(values).__name__}")
    if len(completions) != len(answer):
        raise ValueError(f"completions has {len(completions)} items and answer has {len(answer)}")
    golds: dict[str, Answer | None] = {}  # a group shares its gold answer, and often its final ones
    verify = cache(equal)
    rewards = []
    for index, (completion, expected) in enumerate(zip(completions, answer, strict=True)):
        key = expected if isinstance(expected, str) else f"\0{expected!r}"
        if key not in golds:
            golds[key] = gold_answer(expected)
        if (gold := golds[key]) is None:
            raise ValueError(f"answer[{index}] is not a number or an expression: {why_unreadable(expected)}")
        given = answer_to(gold, _text(index, completion), only_boxed=only_boxed)
        if given is None or given == gold:
            rewards.append(float(given is not None))
        elif isinstance(given, Fraction) and isinstance(gold, Fraction):
            rewards.append(float(rounds_to(given, expected)))
        else:
            rewards.append(float(verify(_spelt(gold), _spelt(given))))
    return rewards


def _spelt(answer: Answer) -> str:
    return answer if isinstance(answer, str) else latex(answer)


def _text(index: int, completion: object) -> str:
    match completion:
        case str(text) | [*_, {"content": str(text)}]:
            return text
    raise TypeError(f"completions[{index}] must be a string, or a chat whose last message has text as its content")
