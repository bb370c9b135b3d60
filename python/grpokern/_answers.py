"""Reads the numeric answer of a text. Every pattern here runs in linear time."""

import math
import re
import unicodedata
from collections import deque
from fractions import Fraction

import numpy as np

_LONGEST_NUMBER = 1000  # characters; converting digits to an integer takes quadratic time
_LONGEST_EXPONENT = 3  # digits

_NUMBER = re.compile(
    r"""
    (?P<raised>\^[{(]?-?)?
    (?:(?<![\w)\]}%])(?P<minus>-)[$€£]?)?                         # not the minus of 16-3
    (?P<digits>(?:(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)
    (?:[eE](?P<exponent>[-+]?\d++)|/(?P<divisor>(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d++(?:\.\d++)?))?
    (?=(?P<base>[\^⁰¹²³⁴-⁹]))?
    """,
    re.VERBOSE,
)
_SPELLINGS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | {"\N{FULLWIDTH FULL STOP}": "."}
    | {sign: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKD", sign).split("\u2044")) for sign in "¼½¾⅓⅔⅛⅜⅝⅞"}
)
_FRACTION = re.compile(
    r"""
    (?:(?<![\d.,])(?P<whole>\d{1,9})[ ]?|(?<![\w)\]}%])(?P<minus>-))?
    \\[dt]?frac\s*+(?:\{\s*+(?P<top>-?\d{1,999}+)\s*+\}|(?P<top_digit>\d))
    \s*+(?:\{\s*+(?P<bottom>\d{1,999}+)\s*+\}|(?P<bottom_digit>\d))
    """,
    re.VERBOSE,
)
_DECORATION = re.compile(
    r"""
    \\[!,;:]|\\(?=[$%])|\^\\circ|\^\{\\circ\}|\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox|left|right)\b
    |(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))                   # a no-break or thin space between thousands
    """,
    re.VERBOSE,
)
_UNIT_POWER = re.compile(
    r"(?<=[\s{])((?:[cmk]?m|ft|in|yd|mi|units?|inches|feet|meters)\}?)(?:\^[23]\b|\^\{[23]\}|[²³])"
)
_OPERATOR = re.compile(r"\\[a-zA-Z]|[\^+√π²³<>≤≥≠±]")
_NOT_ONE_VALUE = re.compile(r"[<>!]=|\d\}?(?:[,;]|[\s{]++(?:or|and)\b)[\s}]*+[a-zA-Z](?:_\w)?\s*+=")  # x = 1 or x = 2
_BOX = re.compile(r"\\boxed\s*+\{")
_BRACE = re.compile(r"[{}]")

MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?)"
IS_DATE = "is a date, perhaps a fraction that a spreadsheet changed: format the column as text"
# Whole answers that hold digits, but not the number that a reader of digits would take from them.
_LOOKALIKES = {
    IS_DATE: re.compile(rf"\d++-{MONTH}(?:-\d++)?|{MONTH}-\d++|\d++([-./])\d++\1\d++(?:[ T][\d:.+Z]++)?"),
    "is a spreadsheet's formula or error": re.compile(r"#[A-Z][A-Z/0]*+[!?]?|Err:\d++|=[$(]*+[A-Z].*"),
    "has a comma that does not set off thousands: write decimals with a point": re.compile(
        r"-?(?:0,\d++|[\d. ]++,(?:\d{1,2}|\d{4,}+))"
    ),
}


def _plain(text: str) -> str:
    text = _DECORATION.sub("", text.translate(_SPELLINGS).replace("{,}", ","))
    return _FRACTION.sub(_with_slash, _UNIT_POWER.sub(r"\1", text))


def _with_slash(fraction: re.Match[str]) -> str:
    top, bottom = int(fraction["top"] or fraction["top_digit"]), int(fraction["bottom"] or fraction["bottom_digit"])
    if fraction["whole"] and not 0 <= top < bottom:
        return f"{fraction['whole']} {top}/{bottom}"  # not a mixed number
    top += int(fraction["whole"] or 0) * bottom
    after = " " if fraction.string[fraction.end() : fraction.end() + 1] != "^" else ""  # keeps the next digits apart
    return f"{-top if fraction['minus'] else top}/{bottom}{after}"


def _value(number: re.Match[str]) -> Fraction | None:
    exponent = number["exponent"] or "0"
    too_long = len(number[0]) > _LONGEST_NUMBER or len(exponent.lstrip("+-")) > _LONGEST_EXPONENT
    if number["raised"] or number["base"] or too_long:
        return None
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = Fraction(f"{number['digits'].replace(',', '')}e{exponent}") / divisor
    return -value if number["minus"] else value


def _sole_value(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with words, units or `x =` around it."""
    if _NOT_ONE_VALUE.search(text):
        return None
    text = text.rpartition("=")[2].strip().removeprefix("+")
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1:
        return None
    before, after = text[: numbers[0].start()], text[numbers[0].end() :]
    is_factorial = not before and after == "!"
    return None if is_factorial or _OPERATOR.search(before + after) else _value(numbers[0])


def _last_box(text: str) -> str | None:
    """What the last box holds: None with no box, and nothing if it is never closed."""
    for box in deque(_BOX.finditer(text), maxlen=1):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return text[box.end() : brace.start()]
        return ""
    return None


def _marked_line(text: str) -> str | None:
    _, mark, tail = text.rpartition("####")
    return tail.lstrip().partition("\n")[0] if mark else None


def final_answer(text: str) -> Fraction | None:
    """The last box, else the number after the last `####`, else the last number."""
    text = _plain(text)
    if (box := _last_box(text)) is not None:
        return _sole_value(box)
    if marked := _NUMBER.search(_marked_line(text) or ""):
        return _value(marked)
    last = deque(_NUMBER.finditer(text), maxlen=1)
    return _value(last[0]) if last else None


def gold_answer(answer: object) -> Fraction | None:
    """Stricter than `final_answer`: a wrong guess at the gold answer would train the model to be wrong."""
    text = _plain(str(answer)).strip()
    for part in _last_box(text), _marked_line(text):
        if part is not None:
            return _sole_value(part)
    return None if _lookalike(text) else _sole_value(text.rpartition("\n")[2])


def rounds_to(value: Fraction | None, answer: object) -> bool:
    """Whether `answer` is a binary float that stands for `value`, as 0.1 + 0.2 does for 0.3."""
    if value is None or not isinstance(answer, float) or (answer.is_integer() and abs(answer) < 2**53):
        return False
    if abs(answer) < 2**24 and float(single := np.float32(answer)) == answer and value == Fraction(str(single)):
        return True  # from a float32 column
    return abs(value - Fraction(answer)) <= 2 * Fraction(math.ulp(answer))


def is_empty(answer: object) -> bool:
    return answer is None or (isinstance(answer, float) and math.isnan(answer)) or not str(answer).strip()


def why_unreadable(answer: object) -> str:
    """Completes "it must be a number, but ..." for an answer that `gold_answer` refuses."""
    if is_empty(answer):
        return "it is empty"
    text = str(answer).strip()
    if cause := _lookalike(_plain(text)):
        return f"{text!r:.60} {cause}"
    return f"it ends with {text[-60:]!r}: mark one number with #### or \\boxed{{}}, or use a reward of your own"


def _lookalike(text: str) -> str | None:
    return next((cause for cause, pattern in _LOOKALIKES.items() if pattern.fullmatch(text)), None)
