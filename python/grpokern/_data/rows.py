"""Rows of data with their places, from objects in memory, and the names of their columns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from grpokern._base.texts import folded

Rows = Iterable[tuple[str, Any]]  # each with the words that locate it in a message
Splits = dict[str, Rows]

HELD_OUT_SPLITS = ("test", "validation")  # in order of preference
# The splits that words in files and in their names stand for.
SPLIT_WORDS = {"train": "train", "test": "test"} | dict.fromkeys(
    ["validation", "valid", "val", "dev", "eval"], "validation"
)
PROMPT_NAMES = ("prompt", "question", "problem")
_BATCH_ROWS = 1024  # converted from Arrow at once


class ArrowRow(dict[str, Any]):
    """A row that Arrow stored, where a nested record has a null for each field that only others have."""


@dataclass(frozen=True)
class Columns:
    """What the user calls the prompt and the gold answer. None stands for the usual names."""

    prompt: str | None
    answer: str | None
    need_answers: bool

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return PROMPT_NAMES if self.prompt is None else (self.prompt,)

    @property
    def answer_name(self) -> str:
        return self.answer or "answer"

    def missing_prompt(self, found: Iterable[object]) -> str:
        wanted = " or ".join(map(repr, self.prompt_names))
        return f"no value for {wanted} among the fields {list(found)!r:.300}; prompt_column names the one to use"


def field(row: Mapping[Any, Any], name: str) -> Any:
    """The value under `name`, in any letter case; `a.b` looks inside `a`. Raises KeyError."""
    if name in row:
        return row[name]
    wanted = folded(name)
    for key, value in row.items():
        if folded(key) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    if dot and isinstance(nested := field(row, outer), Mapping):
        return field(nested, inner)
    raise KeyError(name)


def splits_of(name: str, dataset: Any) -> Splits:
    """From a table, or a mapping of tables. A single table is the `train` split."""
    if isinstance(dataset, Mapping) and not _is_columns(dataset):
        return {split: _rows_of(f"{name}[{split!r}]", table) for split, table in dataset.items()}
    return {"train": _rows_of(name, dataset)}


def _is_columns(table: Mapping[Any, Any]) -> bool:
    """Whether it maps columns to their values, as `Dataset.to_dict` and `DataFrame.to_json` do."""
    splits = any(split in table for split in SPLIT_WORDS)
    return not splits and all(isinstance(values, list | Mapping) for values in table.values())


def _rows_of(label: str, table: Any) -> Rows:
    if hasattr(table, "iterrows"):  # a DataFrame
        table = map(ArrowRow, table.to_dict("records"))  # as a rule, its chats were read from Parquet
    elif hasattr(table, "features") and hasattr(table, "with_format"):  # from `datasets`
        table = map(ArrowRow, _dataset_rows(table))
    elif hasattr(table, "to_batches"):  # from pyarrow
        table = arrow_rows(table.to_batches())
    elif isinstance(table, Mapping):
        if not _is_columns(table) or len({len(values) for values in table.values()}) > 1:
            raise ValueError(f"{label} must hold rows, or columns of one length, but has the keys {list(table)!r:.200}")
        columns = [values.values() if isinstance(values, Mapping) else values for values in table.values()]
        table = [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
    if isinstance(table, str) or not (isinstance(table, Iterable) or hasattr(table, "__getitem__")):
        raise TypeError(f"{label} must be a sequence of rows, not {type(table).__name__}")
    for index, row in enumerate(table):
        yield f"{label}[{index}]", row


def arrow_rows(batches: Iterable[Any]) -> Iterator[ArrowRow]:
    """A few at a time, so that the copies of a repeated prompt are freed as they come."""
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from map(ArrowRow, batch.slice(start, _BATCH_ROWS).to_pylist())


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    if not hasattr(dataset, "format") or dataset.format["type"] is not None:
        yield from dataset  # a stream, or a format or transform that may treat a batch differently
        return
    for batch in dataset.iter(_BATCH_ROWS):  # several times as fast as row by row
        yield from (zip(batch, values, strict=True) for values in zip(*batch.values(), strict=True))
