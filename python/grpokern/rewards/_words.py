"""Tells the words and units of an answer from its variables."""

import re
from string import ascii_lowercase

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|ln|exp|sqrt|pi"  # not sec, which is more often seconds
UNIT_LETTERS = frozenset("mgshlLNJKVWACF\N{GREEK CAPITAL LETTER OMEGA}\N{OHM SIGN}")
TEXT = r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm)|mbox)"

_SHORT = re.compile(
    r"""
    [kcmdnµμu][mgls]|ft|in|yd|mi|lb|oz|hr|yr|mo|wk|pt|qt|cc|sq|cu|ha|hp|au|pc|[kmg]?(?:b|w|wh|j|n|v|hz|pa|ev)
    |[mkr]p[hmg]|kmh|lbs|[hy]rs|[fy]ds|wks|[pq]ts|[ft][ps][sp]|pcs|ppm|[wb]pm|gbp|chf|rmb|rs|am|pm|st|nd|rd|th
    |a[nst]|b[ey]|[dgnst]o|[hmw]e|i[fst]|my|o[fnr]|u[ps]|tvs?|cds?|dvd
    """,
    re.VERBOSE | re.IGNORECASE,
)
_FUNCTION = re.compile(FUNCTIONS)
_VOWEL = re.compile("[aeiouy]", re.IGNORECASE)
_GREEK = re.compile("[\u0370-\u03ff]")
_LETTERS = re.compile(r"[^\W\d_]++")
_MATHS = re.compile(
    rf"(?:{TEXT}|\\(?:begin|end|operatorname)|[_^])\s*+\{{[^{{}}]*+\}}|\\[a-zA-Z]++|\b(?:or|and|inf|infinity|np|math)\b"
)


def is_word(letters: str) -> bool:
    """Whether a run of letters is a word or a unit, such as `pens` or `km`, and not `x`, `ab` or `sin`."""
    if len(letters) > 1 and _SHORT.fullmatch(letters):
        return True
    if not letters.isascii():
        return not _GREEK.search(letters) or len(letters) > 3
    if len(letters) < 3 or _FUNCTION.fullmatch(letters):
        return False
    return len(letters) > 3 or bool(_VOWEL.search(letters) and letters.lower() not in ascii_lowercase)


def is_prose(text: str) -> bool:
    """Whether it has a word that is no part of LaTeX. Two letters, as in `\\frac{at}{2}`, may be a product."""
    words = _LETTERS.finditer(_MATHS.sub(" ", text))
    return any((len(word[0]) > 2 or not word[0].isascii()) and is_word(word[0]) for word in words)
