"""Reads the numeric answer of a text. Every pattern here runs in linear time."""

import re
from collections import deque
from fractions import Fraction

_LONGEST_NUMBER = 1000  # characters; converting digits to an integer takes quadratic time

_NUMBER = re.compile(
    r"""
    (?P<raised>\^[{(]?-?)?
    (?:(?<![\w)\]}%])(?P<minus>-)[$€£]?)?                         # not the minus of 16-3
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)
    (?:(?P<exponent>[eE][-+]?\d{1,3}(?!\d))|/(?P<divisor>\d{1,3}(?:,\d{3})+(?!\d)|\d++(?:\.\d++)?))?
    (?=(?P<base>\^))?
    """,
    re.VERBOSE,
)
_FRACTION = re.compile(r"\\[dt]?frac\s*+(?:\{\s*+(-?\d++)\s*+\}|(\d))\s*+(?:\{\s*+(\d++)\s*+\}|(\d))")
_DECORATION = re.compile(
    r"\\[!,;:]|\\(?=[$%])|\^\\circ|\^\{\\circ\}|\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox|left|right)\b"
)
_OPERATOR = re.compile(r"\\[a-zA-Z]|[\^+√π²³<>]")
_BOX = re.compile(r"\\boxed\s*+\{")
_BRACE = re.compile(r"[{}]")


def _plain(text: str) -> str:
    text = _DECORATION.sub("", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    return _FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)


def _value(number: re.Match[str]) -> Fraction | None:
    if number["raised"] or number["base"] or len(number[0]) > _LONGEST_NUMBER:
        return None
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = Fraction(number["digits"].replace(",", "") + (number["exponent"] or "")) / divisor
    return -value if number["minus"] else value


def _sole_value(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with words, units or `x =` around it."""
    text = text.rpartition("=")[2].strip().removeprefix("+")
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or _OPERATOR.search(text[: numbers[0].start()] + text[numbers[0].end() :]):
        return None
    return _value(numbers[0])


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
    return _sole_value(text.rpartition("\n")[2])
