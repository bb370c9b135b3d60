"""Reads problems, and splits them into training and held-out ones."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpokern import _arithmetic
from grpokern._answers import gold_answer

_PROMPT_COLUMNS = ("prompt", "question", "problem")
_HELD_OUT_SPLITS = ("test", "validation")
_HELD_OUT_SHARE = 10  # data with no held-out split gives up at most one prompt in this many
_HUB_ALIASES = {"gsm8k": "openai/gsm8k:main", "openai/gsm8k": "openai/gsm8k:main"}

Rows = Iterable[tuple[str, Any]]  # each with the words that locate it in a message


@dataclass(frozen=True)
class Problem:
    prompt: str | list[dict[str, Any]]
    is_question: bool  # a text to put to the model as a user's message, rather than one to continue
    columns: dict[str, Any]  # for the reward
    where: str

    def model_input(self, tokenizer: Any) -> Any:
        if not self.is_question:
            return self.prompt
        return [{"role": "user", "content": self.prompt}] if tokenizer.chat_template else f"{self.prompt}\n"


def load_problems(data: str, dataset: Any, held_out: int, *, need_answers: bool) -> tuple[list[Problem], list[Problem]]:
    """The training problems and up to `held_out` others, from `dataset` if given, else from `data`."""
    if dataset is not None:
        name, (train_rows, test_rows) = "dataset", _splits("dataset", dataset)
    elif data == "arithmetic":
        name, (train_rows, test_rows) = data, _splits(data, _arithmetic.problems())
    else:
        name, (train_rows, test_rows) = data, _open(data)
    train = [_problem(where, row, need_answers) for where, row in train_rows]
    if not train:
        raise ValueError(f"{name} has no rows")
    if test_rows is not None:
        test = [_problem(where, row, need_answers) for where, row in test_rows]
        return train, sorted(test, key=_fingerprint)[:held_out]

    # By the prompt's hash, so that a repeated prompt is on one side only and row order does not matter.
    by_prompt = {_fingerprint(problem): problem for problem in train}
    chosen = sorted(by_prompt)[: min(held_out, len(by_prompt) // _HELD_OUT_SHARE)]
    excluded = set(chosen)
    return [problem for problem in train if _fingerprint(problem) not in excluded], [by_prompt[key] for key in chosen]


def _fingerprint(problem: Problem) -> bytes:
    return hashlib.sha256(json.dumps(problem.prompt, sort_keys=True, default=str).encode()).digest()


def _open(data: str) -> tuple[Rows, Rows | None]:
    path = Path(data).expanduser()
    if data not in _HUB_ALIASES:
        if path.is_dir():
            raise ValueError(f"data {data} is a folder: name a JSONL file in it")
        if path.exists():
            return _read_jsonl(path), None
        if path.suffix in (".jsonl", ".json") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", data):
            raise FileNotFoundError(f"data {data} is not a file, gsm8k, arithmetic, or a hub dataset as OWNER/NAME")

    import datasets  # slow to import, and needed for the hub alone

    name, _, subset = _HUB_ALIASES.get(data, data).partition(":")
    try:
        return _splits(data, datasets.load_dataset(name, subset or None))
    except OSError as error:
        raise OSError(f"data {data} is not a local file and could not be loaded from the hub: {error}") from error


def _read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        # Not splitlines(), which also splits at U+2028 inside a string.
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            yield f"{path}, line {number}", json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}, column {error.colno}: {error.msg}; JSONL has one JSON object on each line"
            ) from None


def _splits(name: str, dataset: Any) -> tuple[Rows, Rows | None]:
    def located(label: str, rows: Any) -> Rows:
        if isinstance(rows, str) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
            raise TypeError(f"{label} must be a sequence of rows, not {type(rows).__name__}")
        return ((f"{label}[{index}]", row) for index, row in enumerate(rows))

    if not isinstance(dataset, Mapping):
        return located(name, dataset), None
    if "train" not in dataset:
        raise ValueError(f"{name} has no 'train' split, only {list(dataset)}")
    held_out = [located(f"{name}[{split!r}]", dataset[split]) for split in _HELD_OUT_SPLITS if split in dataset]
    return located(f"{name}['train']", dataset["train"]), held_out[0] if held_out else None


def _is_chat(value: object) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages)


def _problem(where: str, row: object, need_answers: bool) -> Problem:
    if not isinstance(row, Mapping):
        raise ValueError(f"{where}: a row must be an object with named fields, not {type(row).__name__}")
    column = next((name for name in _PROMPT_COLUMNS if row.get(name) is not None), None)
    if column is None:
        raise ValueError(f"{where}: no value for 'prompt', 'question' or 'problem' among the fields {list(row)}")
    prompt = row[column]
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise ValueError(f"{where}: {column!r} must be some text or a list of chat messages, not {prompt!r:.80}")
    if need_answers and "answer" not in row:
        raise ValueError(f"{where}: no 'answer' among the fields {list(row)}")
    if need_answers and gold_answer(row["answer"]) is None:
        raise ValueError(
            f"{where}: 'answer' must be a number, or mark one with #### or \\boxed{{}}, "
            f"but ends with {str(row['answer'])[-60:]!r}"
        )
    columns = {name: value for name, value in row.items() if name != "prompt"}
    return Problem(prompt, column != "prompt" and isinstance(prompt, str), columns, where)
