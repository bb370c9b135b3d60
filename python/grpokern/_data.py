"""Checks rows as problems, and splits them into training and held-out ones."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from grpokern._answers import gold_answer, is_empty, why_unreadable
from grpokern._rows import HELD_OUT_SPLITS, PROMPT_NAMES, Columns, Rows, Splits, field, folded, splits_of
from grpokern._sources import open_source

_HELD_OUT_SHARE = 10  # data with no held-out split gives up at most one prompt in this many

Chat = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Problem:
    prompt: str | Chat
    is_question: bool  # a text to put to the model as a user's message, rather than one to continue
    columns: dict[str, Any]  # for the reward
    where: str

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


def load_problems(
    data: str,
    dataset: Any,
    held_out: int,
    *,
    need_answers: bool,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    eval_data: str | None = None,
) -> tuple[list[Problem], list[Problem]]:
    """The training problems and up to `held_out` others, from `dataset` if given, else from `data`."""
    columns = Columns(prompt_column, answer_column, need_answers)
    name, splits = _open(data, dataset, columns)
    if "train" not in splits:
        raise ValueError(f"{name} has no 'train' split, only {list(splits)}")
    train = _problems(splits["train"], columns)
    if not train:
        raise ValueError(f"{name} has no rows")
    if eval_data is not None:
        test = _for_evaluation(*_open(eval_data, None, columns), columns)[:held_out]
        trained = set(map(_fingerprint, train))
        if seen := [problem.where for problem in test if _fingerprint(problem) in trained]:
            warnings.warn(f"{len(seen)} prompts of eval_data are also trained on, such as {seen[0]}", stacklevel=2)
        return train, test
    if (rows := _held_out_split(splits)) is not None:
        return train, sorted(_problems(rows, columns), key=_fingerprint)[:held_out]

    # By the prompt's hash, so that a repeated prompt is on one side only and row order does not matter.
    keys = list(map(_fingerprint, train))
    by_prompt = dict(zip(keys, train, strict=True))
    chosen = sorted(by_prompt)[: min(held_out, len(by_prompt) // _HELD_OUT_SHARE)]
    excluded = set(chosen)
    return [p for key, p in zip(keys, train, strict=True) if key not in excluded], [by_prompt[key] for key in chosen]


def load_eval_problems(
    data: str,
    dataset: Any,
    limit: int | None,
    *,
    need_answers: bool,
    prompt_column: str | None = None,
    answer_column: str | None = None,
) -> list[Problem]:
    """Up to `limit` problems of the held-out split, or of the only one."""
    columns = Columns(prompt_column, answer_column, need_answers)
    return _for_evaluation(*_open(data, dataset, columns), columns)[:limit]


def _open(data: str, dataset: Any, columns: Columns) -> tuple[str, Splits]:
    return (data, open_source(data, columns)) if dataset is None else ("dataset", splits_of("dataset", dataset))


def _held_out_split(splits: Splits) -> Rows | None:
    return next((splits[name] for name in HELD_OUT_SPLITS if name in splits), None)


def _for_evaluation(name: str, splits: Splits, columns: Columns) -> list[Problem]:
    rows = next(iter(splits.values())) if len(splits) == 1 else _held_out_split(splits)
    if rows is None:
        raise ValueError(f"{name} has no 'test' or 'validation' split, only {list(splits)}")
    if not (problems := _problems(rows, columns)):
        raise ValueError(f"{name} has no rows")
    return sorted(problems, key=_fingerprint)


def _fingerprint(problem: Problem) -> bytes:
    return hashlib.sha256(json.dumps(problem.prompt, sort_keys=True, default=str).encode()).digest()


def _problems(rows: Rows, columns: Columns) -> list[Problem]:
    problems = []
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise ValueError(f"{where}: a row must be an object with named fields, not {type(row).__name__}")
        name, prompt = _prompt(where, row, columns)
        others = {key: value for key, value in row.items() if key != "prompt"} | _answer(where, row, columns)
        problems.append(Problem(prompt, folded(name) != "prompt" and isinstance(prompt, str), others, where))
    return problems


def _prompt(where: str, row: Mapping[str, Any], columns: Columns) -> tuple[str, str | Chat]:
    # An exact name goes before another spelling of an earlier one.
    for name in sorted(columns.prompt_names, key=lambda name: name not in row):
        with suppress(KeyError):
            if (prompt := field(row, name)) is not None:
                break
    else:
        raise ValueError(f"{where}: {columns.missing_prompt(row)}")
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # a DataFrame holds a chat as an array
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise ValueError(
            f"{where}: {name!r} must be some text or a list of chat messages, each with 'role' and 'content', "
            f"not {prompt!r:.80}"
        )
    if name not in PROMPT_NAMES and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        raise ValueError(f"{where}: {name!r} ends with the assistant's reply, which would show the model its answer")
    return name, prompt


def _is_chat(value: object) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages)


def _answer(where: str, row: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """The gold answer under the name that rewards know it by. A user's own reward may need none, or no number."""
    name, required = columns.answer_name, columns.need_answers or columns.answer is not None
    try:
        answer = field(row, name)
    except KeyError:
        if not required:
            return {}
        raise ValueError(
            f"{where}: no {name!r} among the fields {list(row)!r:.300}; answer_column names the one to use"
        ) from None
    if columns.need_answers and gold_answer(answer) is None:
        raise ValueError(f"{where}: {name!r} must be a number, but {why_unreadable(answer)}")
    if required and is_empty(answer):
        raise ValueError(f"{where}: {name!r} is empty")
    return {"answer": answer}
