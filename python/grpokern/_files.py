"""Reads the rows of a data file. No value changes its type on the way, so `007` and `NA` stay as they are."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpokern._csv import read_csv
from grpokern._rows import SPLIT_WORDS, Columns, Rows, Splits, splits_of

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joining files with cat leaves their byte-order marks inside


def read_file(path: Path, columns: Columns) -> Splits:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise ValueError(f"{path} is a workbook: save its sheet as CSV in UTF-8")
    if suffix in _ARCHIVES:
        raise ValueError(f"{path} is compressed: unpack it first")
    if suffix == ".parquet":
        return splits_of(str(path), _read_parquet(path))
    if suffix in (".csv", ".tsv"):
        return {"train": read_csv(path, _read_text(path), columns)}
    return _read_json(path, _read_text(path), columns)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet  # slow to import

    try:
        with path.open("rb") as file:
            rows: list[dict[str, Any]] = pyarrow.parquet.ParquetFile(file).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
    return rows


def _read_json(path: Path, text: str, columns: Columns) -> Splits:
    """JSONL and JSON alike, since `.json` often names the former: many values are rows, and one may be a table."""
    values = list(_json_values(path, text))
    if len(values) == 1 and (table := _table(values[0][1], columns)) is not None:
        return splits_of(str(path), table)
    return {"train": values}


def _table(value: Any, columns: Columns) -> Any:
    """What holds the rows in a file's only value, or None if that value is itself a row."""

    def is_row(item: object) -> bool:
        return isinstance(item, Mapping) and any(name in item for name in columns.prompt_names)

    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else None
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    records = {key: item for key, item in lists.items() if isinstance(item[0], Mapping)}
    if any("role" in item[0] for item in records.values()):
        return None  # a row with a chat
    if any(split in records for split in SPLIT_WORDS):
        return {SPLIT_WORDS.get(key, key): rows for key, rows in records.items()}
    if all(map(is_row, value.values())):
        return list(value.values())  # rows by their ids
    if all(isinstance(item, list | Mapping) for item in value.values()) and not records:
        return value  # columns
    return next(iter(records.values())) if len(records) == 1 and not is_row(value) else None  # as in {"data": [...]}


def _json_values(path: Path, text: str) -> Rows:
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _skip(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise ValueError(
                f"{path}, line {line}: the JSON that starts here breaks at line {error.lineno}, column {error.colno} "
                f"({error.msg.removesuffix(' at')}), near {near!r}; "
                "the file must be UTF-8, with one JSON object on each line or a list of objects"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        yield f"{path}, line {line}", value


def _skip(text: str, start: int) -> int:
    gap = _BETWEEN_VALUES.match(text, start)
    assert gap is not None
    return gap.end()
