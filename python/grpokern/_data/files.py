"""Reads the rows of a data file. No value changes its type on the way, so `007` and `NA` stay as they are."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from grpokern._data.csv import read_csv
from grpokern._data.packed import File, suffix_of, unpacked_name
from grpokern._data.rows import SPLIT_WORDS, ArrowRow, Columns, Rows, Splits, arrow_rows, splits_of

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joining files with cat leaves their byte-order marks inside


def read_file(path: File, data: bytes, columns: Columns) -> Splits:
    """`data` is the file's content, unpacked."""
    suffix = suffix_of(unpacked_name(path.name))
    if suffix in (".parquet", ".arrow"):
        return splits_of(str(path), _read_arrow(path, data, suffix))
    if suffix in (".csv", ".tsv"):
        return {"train": read_csv(str(path), _text(path, data), columns, tabs_first=suffix == ".tsv")}
    return _read_json(path, _text(path, data), columns)


def _text(path: File, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None


def _read_arrow(path: File, data: bytes, suffix: str) -> Iterator[ArrowRow]:
    import pyarrow.parquet  # slow to import

    try:
        if suffix == ".parquet":
            yield from arrow_rows(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches())
        else:  # `datasets` writes the stream format, and pandas and Polars the file format
            reader = pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
            yield from arrow_rows(reader(data).read_all().to_batches())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole {suffix[1:].title()} file: {error}") from None


def _read_json(path: File, text: str, columns: Columns) -> Splits:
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
        tables = {key: item for key, item in value.items() if key in SPLIT_WORDS and isinstance(item, Mapping)}
        return {SPLIT_WORDS.get(key, key): rows for key, rows in (records | tables).items()}
    if all(map(is_row, value.values())):
        return list(value.values())  # rows by their ids
    if all(isinstance(item, list | Mapping) for item in value.values()) and not records:
        return value  # columns
    return next(iter(records.values())) if len(records) == 1 and not is_row(value) else None  # as in {"data": [...]}


def _json_values(path: File, text: str) -> Rows:
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _skip(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 20) : error.pos + 20]
            advice = "the file must be UTF-8, with one JSON object on each line or a list of objects"
            if "escape" in error.msg:
                advice = r"JSON needs each backslash doubled, as in \\sqrt"
            raise ValueError(
                f"{path}, line {line}: the JSON that starts here breaks at line {error.lineno}, column {error.colno} "
                f"({error.msg.removesuffix(' at')}), near {near!r}; {advice}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        yield f"{path}, line {line}", value


def _skip(text: str, start: int) -> int:
    gap = _BETWEEN_VALUES.match(text, start)
    assert gap is not None
    return gap.end()
