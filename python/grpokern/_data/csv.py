"""Reads a table as spreadsheets save it. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from grpokern._base.chats import parsed, starts_like_chat
from grpokern._base.texts import check_size, folded, lost_backslash
from grpokern._data.rows import Columns, Rows
from grpokern.rewards._answers import DECIMAL_COMMA, HAS_COMMA, IS_DATE, MONTH

_LINES_ABOVE_HEADER = 20
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_ROUNDED = re.compile(r"-?\d(?:\.(?P<decimals>\d+))?E\+(?P<exponent>1[1-9]|[2-9]\d)")  # Excel, from 12 digits on
_NEGATIVE = re.compile(r"[$€£]?\s*\([$€£]?[\d,.]+\)|[$€£]?[\d,.]+-")
_DATE = re.compile(rf"\d+[./ ]+{MONTH}[./ \d]*|{MONTH}[./ ]+\d[,./ \d]*")
_EITHER_MARK = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![.,]?\d)")

Record = tuple[int, list[str]]  # its first line, and its cells


def read_csv(path: str, text: str, columns: Columns, *, tabs_first: bool) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, (header_line, header) = _find_header(path, text, columns, "\t,;" if tabs_first else ",;\t")
    names = [name.strip() for name in header]
    if twice := next((name for index, name in enumerate(names) if name and name in names[:index]), None):
        raise ValueError(f"{path}, line {header_line}: two columns are named {twice!r}")
    width = max(index for index, name in enumerate(names) if name) + 1
    prompts, answer = set(map(folded, columns.prompt_names)), folded(columns.answer_name)

    for line, cells in _records(path, text, separator):
        if line <= header_line or [cell.strip("\ufeff ") for cell in cells] == names:  # joined files repeat it
            continue
        where = f"{path}, line {line}"
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{where}: the header names {width} columns, but this row has {len(cells)}: {cells!r:.200}; "
                f"a value with {separator!r} or a line break in it needs double quotes"
            )
        row: dict[str, Any] = {}
        for name, cell in zip(names, cells, strict=False):
            # Space can matter in code, and at the end of a text that the model is to continue.
            # A tab or form feed in front may be all that is left of a LaTeX command's backslash.
            whole = "\n" in cell or folded(name) == "prompt" or (cell[:1].isspace() and lost_backslash(cell))
            row[name] = cell = cell if whole else cell.strip()
            if folded(name) in prompts:
                row[name] = _prompt(where, cell)
            elif folded(name) == answer and columns.need_answers:
                _check_answer(where, cell, separator)
        row.pop("", None)  # the index that pandas writes, or a gap
        yield where, row


def _records(path: str, text: str, separator: str) -> Iterator[Record]:
    """Those that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}; a value that opens with a double quote must end with one, "
            "and have those inside it doubled"
        ) from None


def _find_header(path: str, text: str, columns: Columns, separators: str) -> tuple[str, Record]:
    """The separator under which a row names the prompt's column, below nothing but narrower rows such as titles."""
    wanted = set(map(folded, columns.prompt_names))
    found: list[tuple[str, Record]] = []
    for separator in separators:
        widest = 0
        with suppress(ValueError):  # under the wrong separator, quotes are out of place
            for line, cells in islice(_records(path, text, separator), _LINES_ABOVE_HEADER):
                filled = sum(bool(cell.strip()) for cell in cells)
                if filled > widest and wanted & set(map(folded, cells)):
                    found.append((separator, (line, cells)))
                    break
                widest = max(widest, filled)
    if found:
        return min(found, key=lambda candidate: candidate[1][0])
    if not text.strip():
        raise ValueError(f"{path} has no rows")
    first = re.split("[,;\t]", text.lstrip().partition("\n")[0])
    raise ValueError(f"{path}: the first row must name the columns, in UTF-8: {columns.missing_prompt(first)}")


def _prompt(where: str, cell: str) -> Any:
    if _TOTAL.fullmatch(cell):
        raise ValueError(f"{where}: {cell!r} looks like a row of totals, not a prompt: delete it")
    if not starts_like_chat(cell):
        return cell
    check_size(f"{where}: the prompt", cell)
    if isinstance(chat := parsed(cell), str):
        raise ValueError(
            f"{where}: the prompt starts like a chat but is not a JSON list of messages, "
            f"each with 'role' and 'content': {cell!r:.200}"
        )
    return chat


def _check_answer(where: str, cell: str, separator: str) -> None:
    """Refuses what reads as one number, but may stand for another in a spreadsheet."""
    if _NEGATIVE.fullmatch(cell):
        raise ValueError(f"{where}: the answer {cell} may be negative: write a minus sign in front, or the bare number")
    if DECIMAL_COMMA.fullmatch(cell):
        raise ValueError(f"{where}: the answer {cell!r} {HAS_COMMA}")
    if _DATE.fullmatch(cell):
        raise ValueError(f"{where}: the answer {cell!r} {IS_DATE}")
    if (rounded := _ROUNDED.fullmatch(cell)) and len(rounded["decimals"] or "") < int(rounded["exponent"]):
        raise ValueError(
            f"{where}: the answer {cell} looks like a long number that a spreadsheet rounded: format the column as "
            f"text and enter it again, or write {cell.replace('E+', 'e')} if it is exact"
        )
    if separator == ";" and _EITHER_MARK.search(cell.rpartition("\n")[2]):
        raise ValueError(
            f"{where}: in a file with semicolons, the mark in {cell[-60:]!r} could set off thousands or decimals: "
            "write thousands with no mark, and decimals with a point and other than three places"
        )
