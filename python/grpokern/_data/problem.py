"""Checks rows as problems. Rows that repeat a prompt or an answer share the work."""

import gc
import hashlib
import json
import warnings
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import product
from typing import Any

from grpokern._base.chats import Chat, chat_doubt, chat_fault, is_chat, is_continued, parsed, starts_like_chat, tidied
from grpokern._base.public import public
from grpokern._base.texts import check_size, folded, lost_backslash, texts_in, with_backslashes
from grpokern._data.rows import PROMPT_NAMES, ArrowRow, Columns, Rows, field
from grpokern.rewards._answers import gold_answer, is_empty, why_unreadable


@public("grpokern.training")
@dataclass(frozen=True, eq=False, slots=True)
class Problem:
    prompt: str | Chat
    is_question: bool  # a text to put to the model as a user's message, rather than one to continue
    columns: dict[str, Any]  # for the reward
    where: str
    key: bytes  # the fingerprint of the prompt with any nulls that it was stored with, which decides what is held out

    def model_input(self, tokenizer: Any, system_prompt: str | None = None) -> str | Chat:
        chat = self.prompt
        if isinstance(chat, str):
            if not tokenizer.chat_template:
                return (f"{system_prompt}\n\n" if system_prompt else "") + chat + ("\n" if self.is_question else "")
            if not (self.is_question or system_prompt):
                return chat
            chat = [{"role": "user", "content": chat}]
        if system_prompt and chat[0]["role"] != "system":
            return [{"role": "system", "content": system_prompt}, *chat]
        return chat


def check_no_images(problems: list[Problem]) -> None:
    """In the columns that TRL shows to a model that takes images."""
    for problem, name in product(problems, ("image", "images")):
        images = problem.columns.get(name)
        if images is not None and not (isinstance(images, Sized) and len(images) == 0):
            raise ValueError(f"{problem.where} has images in the column '{name}', and only text is supported")


def fingerprint(prompt: str | Chat) -> bytes:
    return hashlib.sha256(json.dumps(prompt, sort_keys=True, default=str).encode()).digest()


def problems_of(rows: Rows, columns: Columns) -> list[Problem]:
    checker = _Checker(columns)
    # Rows hold no cycles, so the collector's passes over millions of them would only take time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        problems = [checker.problem(where, row) for where, row in rows]
    finally:
        if was_collecting:
            gc.enable()
    for first, *others in checker.doubts.values():
        warnings.warn(first + (f" ({len(others)} more like it)" if others else ""), stacklevel=2)
    return problems


class _Checker:
    def __init__(self, columns: Columns) -> None:
        self.doubts: dict[str, list[str]] = {}  # messages by their kind, of which each gets one warning
        self._columns = columns
        self._prompts: dict[tuple[str, bool, str], tuple[str | Chat, bool, bytes]] = {}
        self._answers: set[object] = set()

    def problem(self, where: str, row: Any) -> Problem:
        if not isinstance(row, dict | Mapping):
            raise ValueError(f"{where}: a row must be an object with named fields, not {type(row).__name__}")
        name, cell = self._find_prompt(where, row)
        cell = cell.tolist() if hasattr(cell, "tolist") else cell  # a DataFrame holds a chat as an array
        is_text = isinstance(cell, str)
        if (seen := (name, is_text, cell if is_text else repr(cell))) not in self._prompts:
            self._prompts[seen] = self._prompt(where, name, cell, isinstance(row, ArrowRow))
        prompt, is_question, key = self._prompts[seen]
        others = {**row, **self._answer(where, row)}
        others.pop("prompt", None)
        return Problem(prompt, is_question, others, where, key)

    def _find_prompt(self, where: str, row: Mapping[str, Any]) -> tuple[str, Any]:
        # An exact name goes before another spelling of an earlier one.
        for name in self._columns.prompt_names:
            if (cell := row.get(name)) is not None:
                return name, cell
        for name in self._columns.prompt_names:
            try:
                if (cell := field(row, name)) is not None:
                    return name, cell
            except KeyError:
                continue
        raise ValueError(f"{where}: {self._columns.missing_prompt(row)}")

    def _prompt(self, where: str, name: str, cell: Any, from_arrow: bool) -> tuple[str | Chat, bool, bytes]:
        subject = f"{where}: {name!r}"
        check_size(subject, cell)
        prompt = stored = parsed(cell)
        if not (prompt.strip() if isinstance(prompt, str) else is_chat(prompt)):
            raise ValueError(
                f"{subject} must be some text or a list of chat messages, each with 'role' and 'content', "
                f"not {prompt!r:.80}"
            )
        if not isinstance(prompt, str):
            # Arrow adds nothing to messages that were stored as text.
            prompt = tidied(prompt, from_arrow=from_arrow and isinstance(cell[0], Mapping))
            if folded(name) not in PROMPT_NAMES and is_continued(prompt):
                raise ValueError(f"{subject} ends with the assistant's reply, which would show the model its answer")
            if fault := chat_fault(prompt):
                raise ValueError(f"{subject} {fault}")
            if doubt := chat_doubt(prompt):
                self._doubt("message", f"{subject} {doubt}")
        elif starts_like_chat(prompt):
            self._doubt(
                "chat",
                f"{subject} starts like a chat but is not a JSON list of messages, each with 'role' and 'content', "
                f"so the model gets it as text: {prompt!r:.80}",
            )
        if lost := lost_backslash(prompt):
            self._doubt("prompt", f"{subject} {lost}")
        return prompt, folded(name) != "prompt" and isinstance(prompt, str), fingerprint(stored)

    def _answer(self, where: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """The gold answer under the name that rewards know it by. A user's own reward may need none, or any kind."""
        name, required = self._columns.answer_name, self._columns.need_answers or self._columns.answer is not None
        try:
            answer = field(row, name)
        except KeyError:
            if not required:
                return {}
            raise ValueError(
                f"{where}: no {name!r} among the fields {list(row)!r:.300}; answer_column names the one to use"
            ) from None
        if (spelt := answer if isinstance(answer, str) else (repr(answer),)) not in self._answers:
            self._answers.add(spelt)
            if self._columns.need_answers:
                _check_gold(where, name, answer)
            if required and is_empty(answer):
                raise ValueError(f"{where}: {name!r} is empty")
            if lost := lost_backslash(answer):
                self._doubt("answer", f"{where}: {name!r} {lost}")
        return {"answer": answer}

    def _doubt(self, kind: str, message: str) -> None:
        self.doubts.setdefault(kind, []).append(message)


def _check_gold(where: str, name: str, answer: Any) -> None:
    check_size(f"{where}: {name!r}", answer)
    # Damage to a solution's working, or to a box around the only number, leaves its value as it was meant.
    for text in texts_in(answer):
        lost = lost_backslash(text)
        if lost and (gold_answer(text) is None or gold_answer(text) != gold_answer(with_backslashes(text))):
            raise ValueError(f"{where}: {name!r} {lost}")
    if gold_answer(answer) is None:
        raise ValueError(f"{where}: {name!r} can't be graded: {why_unreadable(answer)}")
