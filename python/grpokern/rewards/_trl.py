"""Gives the rewards that come with TRL their inputs in the only form that they read."""

from functools import partial
from typing import Any

from grpokern.rewards._answers import gold_answer, is_empty
from grpokern.rewards._functions import Function
from grpokern.rewards._latex import latex
from grpokern.rewards._marks import last_box


def is_from_trl(function: Function) -> bool:
    while isinstance(function, partial):
        function = function.func
    # Not a function's `__module__`, which `functools.wraps` copies to a user's wrapper.
    module: str = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return module.startswith("trl.")


def for_trl(keywords: dict[str, Any]) -> dict[str, Any]:
    """Each completion as a chat, and each solution with a box."""
    changes = {"completions": _chat, "solution": _solution}
    return keywords | {name: list(map(change, keywords[name])) for name, change in changes.items() if name in keywords}


def _chat(completion: Any) -> Any:
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion


def _solution(value: object) -> str:
    r"""TRL looks for an answer in the text: it finds none in a bare `p - q`, and 3 in a bare `3\sqrt{13}`."""
    text = "" if is_empty(value) else str(value)
    if (isinstance(value, str) and last_box(text) is not None) or (gold := gold_answer(value)) is None:
        return text
    if isinstance(gold, str):
        return rf"\boxed{{{gold}}}"
    return rf"\boxed{{{latex(text if text.rstrip('$').endswith('%') and len(text) < 20 else gold)}}}"
