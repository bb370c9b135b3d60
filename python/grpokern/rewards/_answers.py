"""Reads the final answer of a completion, and a gold answer: as a number where it is one, else as LaTeX."""

import ast
import math
import re
from contextlib import suppress
from fractions import Fraction

import numpy as np

from grpokern.rewards._latex import LONGEST_EXPRESSION, latex
from grpokern.rewards._marks import after_thinking, last_box, last_span, marked_line
from grpokern.rewards._numbers import first_number, last_number, plain, sole_number
from grpokern.rewards._words import is_prose

Answer = Fraction | str

MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?)"
IS_DATE = "is a date, perhaps a fraction that a spreadsheet changed: format the column as text"
HAS_COMMA = "has a comma that does not set off thousands: write decimals with a point, and a list with spaces"
DECIMAL_COMMA = re.compile(r"-?(?:0,\d++|[\d. ]++,(?:\d{1,2}|\d{4,}+))")
# Whole answers that read as a number or an expression, but stand for something else.
_LOOKALIKES = {
    IS_DATE: re.compile(rf"\d++-{MONTH}(?:-\d++)?|{MONTH}-\d++|\d++([-./])\d++\1\d++(?:[ T][\d:.+Z]++)?"),
    "is a spreadsheet's formula or error": re.compile(r"#[A-Z][A-Z/0]*+[!?]?|Err:\d++|=[$(]*+[A-Z].*"),
    HAS_COMMA: DECIMAL_COMMA,
}
_PAIR = re.compile(r"(-?[1-9]\d{0,8}|0(?=,\d$)),([1-9]\d{0,8}|0)")
_NO_EXPRESSION = re.compile(r"N/?A|n/a|[Nn]o|<NA>|NaT|[\W_]*+|\d++ (?!or)[a-z]{2} \d++")  # the last as in 5 ft 3
_STORED_LIST = re.compile(r"""\[\s*+["'].*["']\s*+\]""", re.DOTALL)
_LEFT_SIDE = re.compile(r"[^=]*?(?:\b[a-zA-Z]\b|\d[a-zA-Z]\b)")
_IS_OPERATION = re.compile(r"[-+*/^]|\d[a-zA-Z]|\\[dt]?frac")
_LEAD_IN = re.compile(r".*(?:\b(?:is|are|equals|get)\b:?|[a-z]{3}\**:)")
_HAS_VALUE = re.compile(r"[\d\\]")


def final_answer(text: str) -> Fraction | None:
    """The number in the last box, else after the last `####`, else the last one; None if it is in an expression."""
    text = after_thinking(text)
    if (box := last_box(text)) is not None:
        return sole_number(box)
    if (line := marked_line(text)) and _HAS_VALUE.search(plain(line)):
        return first_number(line)
    if (span := last_span(text)) and re.search(r"\d", span):
        return sole_number(span)
    return last_number(text)


def answer_to(gold: Answer, text: str, *, only_boxed: bool) -> Answer | None:
    """The completion's final answer, in the form in which to compare it with `gold`."""
    if only_boxed and last_box(after_thinking(text)) is None:
        return None
    if isinstance(gold, Fraction) and (number := final_answer(text)) is not None:
        return number
    text = after_thinking(text)
    if isinstance(gold, Fraction):
        part = _expression(_marked(text))  # prose is not worth the time of Math-Verify
        return part if part and _HAS_VALUE.search(part) else None
    if (part := _marked(text)) is None:
        part = last_span(text) or _last_words(text)
    if part is None:
        return last_number(text)
    number = None if "=" in part or "%" in part else sole_number(part, is_gold=True)
    # In a gold answer with m in it, 2 m is no length.
    is_term = any(letter in gold for letter in re.findall(r"(?<=[\d}] )[a-zA-Z]\b", part))
    return _expression(part) if number is None or is_term else number


def _marked(text: str) -> str | None:
    box = last_box(text)
    if box is None and (line := marked_line(text)):
        return last_span(line) or _last_words(line)
    return box


def _last_words(text: str) -> str | None:
    """The end of the last line, after words such as "the answer is", if it is all mathematics."""
    line = text.rstrip().rpartition("\n")[2]
    line = line[lead.end() :] if (lead := _LEAD_IN.match(line)) else line
    return line if (expression := _expression(line)) and not is_prose(expression) else None


def _expression(part: str | None) -> str | None:
    return None if part is None or len(part) > LONGEST_EXPRESSION else latex(part) or None


def gold_answer(answer: object) -> Answer | None:
    """Stricter than `final_answer`: a wrong guess at the gold answer would train the model to be wrong."""
    if (items := _items(answer)) is not None:
        golds = [_gold(item, is_listed=True) for item in items]
        readable = [gold for gold in golds if gold is not None]
        if not golds or len(readable) < len(golds):
            return None
        return readable[0] if len(golds) == 1 else ", ".join(map(latex, readable))
    return _gold(answer, is_listed=False)


def _items(answer: object) -> list[object] | None:
    if isinstance(answer, str) and _STORED_LIST.fullmatch(answer):  # as a CSV file holds a list
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            answer = ast.literal_eval(answer)
    return (
        list(answer) if isinstance(answer, list | tuple) or (isinstance(answer, np.ndarray) and answer.ndim) else None
    )


def _gold(answer: object, *, is_listed: bool) -> Answer | None:
    if is_empty(answer) or isinstance(answer, bool):
        return None
    text = after_thinking(str(answer)).strip()
    if (part := last_box(text)) is not None:
        return _expression(part) if (number := _gold_number(part)) is None else number
    if (part := marked_line(text)) is None:
        if _lookalike(text, is_listed=is_listed):
            return None
        if (number := _gold_number(text.rpartition("\n")[2])) is not None:
            return number
        part = text
    elif (number := _gold_number(part)) is not None:
        return number
    expression = _expression(part) if isinstance(answer, str) else None
    if expression is None or _NO_EXPRESSION.fullmatch(expression):
        return None
    is_delimited = part.startswith("$") and part.rstrip(".").endswith("$")
    return expression if is_listed or is_delimited or not is_prose(expression) else None


def _gold_number(part: str) -> Fraction | None:
    """`x = 5` and `2 + 3 = 5` are numbers, but `x + y = 5` is an equation."""
    left = part.partition("=")[0] if "=" in part else ""
    if _LEFT_SIDE.match(left) and _IS_OPERATION.search(left) and not is_prose(left):
        return None
    return sole_number(part, is_gold=True)


def _lookalike(text: str, *, is_listed: bool = False) -> str | None:
    text = plain(text) if len(text) < 100 else text
    cause = next((cause for cause, pattern in _LOOKALIKES.items() if pattern.fullmatch(text)), None)
    if cause == HAS_COMMA and (pair := _PAIR.fullmatch(text)):
        # MATH writes the roots -2 and 1 as -2,1. Such lists rise, or are of single digits.
        first, second = int(pair[1]), int(pair[2])
        return None if is_listed or first < max(second, 10) else cause
    return cause


def rounds_to(value: Fraction, answer: object) -> bool:
    """Whether `answer` is a binary float that stands for `value`, as 0.1 + 0.2 does for 0.3."""
    if not isinstance(answer, str) and (items := _items(answer)) and len(items) == 1:
        answer = items[0]
    if not isinstance(answer, float) or (answer.is_integer() and abs(answer) < 2**53):
        return False
    if abs(answer) < 2**24 and float(single := np.float32(answer)) == answer and value == Fraction(str(single)):
        return True  # from a float32 column
    return abs(value - Fraction(answer)) <= 2 * Fraction(math.ulp(answer))


def is_empty(answer: object) -> bool:
    return answer is None or (isinstance(answer, float) and math.isnan(answer)) or not str(answer).strip()


def why_unreadable(answer: object) -> str:
    """Completes "'answer' can't be graded: ..." for an answer that `gold_answer` refuses."""
    items = _items(answer)
    if items:
        answer = next((item for item in items if _gold(item, is_listed=True) is None), answer)
    if items == [] or is_empty(answer):
        return "it is empty"
    text = str(answer).strip()
    if cause := _lookalike(text):
        return f"{text!r:.60} {cause}"
    return (
        f"it ends with {text[-60:]!r}: write a number or LaTeX of at most {LONGEST_EXPRESSION} characters, "
        "mark the answer with #### or \\boxed{}, or use a reward of your own"
    )
