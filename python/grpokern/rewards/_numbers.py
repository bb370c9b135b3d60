"""Reads plain numbers exactly, and nothing that takes algebra. Every pattern here runs in linear time."""

import re
import unicodedata
from collections import deque
from fractions import Fraction

from grpokern.rewards._words import FUNCTIONS, TEXT, UNIT_LETTERS, is_word

_LONGEST_NUMBER = 1000  # characters; converting digits to an integer takes quadratic time
_LONGEST_EXPONENT = 3  # digits
_NEAR = 40  # characters on each side of a number in prose that can make it part of an expression
_FRACTION_SIGNS = "¼½¾⅓⅔⅛⅜⅝⅞"

_NUMBER = re.compile(
    r"""
    (?=[-^.\d])                                                   # lets a search pass over other text quickly
    (?P<raised>\^[{(]?-?)?
    (?:(?<![\w)\]}%])(?P<minus>-)[$€£]?)?                         # not the minus of 16-3
    (?P<digits>(?:(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)
    (?:[eE](?P<exponent>[-+]?\d++)|\.?/(?P<divisor>(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d++(?:\.\d++)?))?
    (?=(?P<base>[\^⁰¹²³⁴-⁹]))?
    """,
    re.VERBOSE,
)
SPELLINGS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | {"\N{FULLWIDTH FULL STOP}": "."}
    | {
        sign: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKD", sign).split("\u2044"))
        for sign in _FRACTION_SIGNS
    }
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
    rf"""
    \\[!,;:()\[\]]|\\(?=[$% ])|\^\\circ|\^\{{\\circ\}}|(?:{TEXT}|\\(?:left|right|displaystyle|q?quad))\b
    |\\(?:begin|end)\{{(?:align|aligned|equation)\*?\}}
    |(?<=\d)[\u00a0\u2009\u202f](?=\d{{3}}(?!\d))                 # a no-break or thin space between thousands
    """,
    re.VERBOSE,
)
_UNIT_LETTER = re.compile(rf"{TEXT}\s*+\{{[ ~]*+(?!(?:[eixyz]|or|and)\s*\}})[a-zA-Z]{{1,3}}+\s*+\}}")
_UNIT_POWER = re.compile(
    r"(?<=[\s{/])((?:[cmk]?m|(?<=/)s|ft|in|yd|mi|units?|inches|feet|meters)\}?)(?:\^[23]\b|\^\{[23]\}|[²³])"
)
_POWER_OF_TEN = re.compile(
    r"(?<=\d) ?(?:\\times|\\cdot|[x*\u00d7·]) ?10\^(?:\{ ?([-+]?\d{1,3}) ?\}|([-+]?\d{1,3}+))(?![\d^.]\d|[\d^])"
)
_SPACED_MINUS = re.compile(r"(^|[=({]|(?<!\d)\$|\bis )( *+-) ++(?=\\?[$€£]?[.\d]|\\[dt]?frac)")

_OPERATOR = re.compile(r"\\[a-zA-Z{]|[\^+√π∞²³<>≤≥≠±|⌊⌈]")
_NOT_ONE_VALUE = re.compile(r"[<>!]=|\d\}?(?:[,;]|[\s{]++(?:or|and)\b)[\s}]*+[a-zA-Z](?:_\w)?\s*+=")  # x = 1 or x = 2
_EQUALS = re.compile(r"(?s).*(?:=|≈|\\approx\b)")
_LEADS_IN = re.compile(
    rf"""
    (?:(?:(?<![\w'\u2019])[a-zA-Z]|\d[a-zA-Z]|\\pi|π)(?:\ ?[-+/]\ ?|\*|\ \*\ |[(])   # x - 1, f(1)
    |(?<![a-zA-Z])(?:{FUNCTIONS})\ ?[({{]?|√\(?|\\sqrt\[\w\]\{{|\\[dt]?frac\ ?\{{|\}}\{{
    |[a-zA-Z\d]_\{{?|[(\[]\ ?-?[\d.]++,\ ?(?=-?$)
    )-?$
    """,
    re.VERBOSE,
)
_LEADS_ON = re.compile(
    r"""
    [ ]?(?:\\(?:sqrt|pi)|[√π])|_[\d{]
    |(?P<gap>[ {}]*+(?P<operator>[-+/(]|\*(?!\*))?[ {]*+)(?P<letters>[^\W\d_]++)(?P<more>\ [^\W\d_]{2}|[-.'][a-z])?
    """,
    re.VERBOSE,
)
_ARITHMETIC = re.compile(r" ?(?:[-+*/\u00d7÷·x]|\\(?:times|cdot|div)) ?[($]*+\.?\d")
_LAST_DIGIT = re.compile(rf"(?s).*[\d{_FRACTION_SIGNS}]")
_LAST_BREAK = re.compile(r"(?s).*(?:[a-z]{2} (?=[a-z]{2})|[^}\s]\s?\n(?![-\s{]))")  # no number is spelt across one


def plain(text: str) -> str:
    """The text with each number in the one spelling that the readers below know."""
    if "\\" in text or "^" in text or "{" in text or not text.isascii():
        text = _UNIT_POWER.sub(r"\1", text.translate(SPELLINGS).replace("{,}", ","))
        text = _DECORATION.sub("", _UNIT_LETTER.sub(" unit ", text))
        text = _POWER_OF_TEN.sub(lambda power: f"e{power[1] or power[2]}", text)
    if "- " in text:
        text = _SPACED_MINUS.sub(r"\1\2", text)
    return _FRACTION.sub(_with_slash, text) if "frac" in text else text


def _with_slash(fraction: re.Match[str]) -> str:
    top, bottom = int(fraction["top"] or fraction["top_digit"]), int(fraction["bottom"] or fraction["bottom_digit"])
    if fraction["whole"] and not 0 <= top < bottom:
        return f"{fraction['whole']} {top}/{bottom}"  # not a mixed number
    top += int(fraction["whole"] or 0) * bottom
    after = " " if fraction.string[fraction.end() : fraction.end() + 1] != "^" else ""  # keeps the next digits apart
    return f"{-top if fraction['minus'] else top}/{bottom}{after}"


def sole_number(text: str, *, is_gold: bool = False) -> Fraction | None:
    """The value of a text that is one number, perhaps with words, units or `x =` around it."""
    text = plain(text.strip())
    if _NOT_ONE_VALUE.search(text):
        return None
    if equals := _EQUALS.match(text):
        text = text[equals.end() :]
    text = text.strip().removeprefix("+")
    number = _NUMBER.search(text)
    if number is None or _NUMBER.search(text, number.end()):
        return None
    before, after = text[: number.start()], text[number.end() :]
    is_factorial = not before and after == "!"
    if is_factorial or _OPERATOR.search(before + after) or _in_expression(number, is_gold=is_gold, is_prose=False):
        return None
    return _value(number)


def first_number(line: str) -> Fraction | None:
    """The first number, or the result where it starts a sum that is worked out, as in `20 + 3 = 23`."""
    line = plain(line.strip())
    number = _NUMBER.search(line)
    if number and (equals := _EQUALS.match(line, number.end())) and _starts_working(number):
        number = _NUMBER.search(plain(line[equals.end() - 1 :]))
    if number is None or _ARITHMETIC.match(number.string, number.end()) or _in_expression(number):
        return None
    return _value(number)


def _starts_working(number: re.Match[str]) -> bool:
    left = re.split(r"[=≈]|[,;.] | \((?![\d$])", number.string[number.end() :], maxsplit=1)[0]
    return bool(number["base"] or number["divisor"] or _in_expression(number) or _NUMBER.search(left))


def last_number(text: str) -> Fraction | None:
    """Reads only the few words around it."""
    end = len(text)
    while digit := _LAST_DIGIT.match(text, 0, end):
        start = gap.end() if (gap := _LAST_BREAK.match(text, 0, digit.end())) else 0
        words = text[start : min(end, digit.end() + _NEAR)]
        for number in deque(_NUMBER.finditer(plain(" " + words if start else words)), maxlen=1):
            return None if _in_expression(number) else _value(number)
        end = start  # the digit was a unit's power
    return None


def _in_expression(number: re.Match[str], *, is_gold: bool = False, is_prose: bool = True) -> bool:
    """Whether what stands next to the number makes it part of a term or a tuple."""
    text, (start, end) = number.string, number.span()
    before = text[max(0, start - _NEAR) : start]
    if "," in number[0] and before.endswith(("(", "[")) and text.startswith((")", "]"), end):
        return True
    if before.rstrip(" ").endswith((*"-+*/({_√,", "n", "s", "g", "t")) and _LEADS_IN.search(before):
        return True
    if not (next_to := _LEADS_ON.match(text, end)):
        return False
    letters, gap = next_to["letters"], next_to["gap"]
    if letters is None:
        return True
    if is_word(letters) or (gap and next_to["more"]):  # 5 a day, 5 p.m., 5 T-shirts
        return False
    if letters in UNIT_LETTERS and not next_to["operator"]:
        return is_gold and not gap  # against a number, 5m is a length; as the gold, it is 5 times m
    return not (is_prose and gap and not next_to["operator"] and len(letters) > 1)


def _value(number: re.Match[str]) -> Fraction | None:
    exponent = number["exponent"] or "0"
    too_long = len(number[0]) > _LONGEST_NUMBER or len(exponent.lstrip("+-")) > _LONGEST_EXPONENT
    if number["raised"] or number["base"] or too_long:
        return None
    if number[0].isdecimal():
        return Fraction(int(number[0]))
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = Fraction(f"{number['digits'].replace(',', '')}e{exponent}") / divisor
    return -value if number["minus"] else value
