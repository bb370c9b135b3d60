"""Spells an answer as the LaTeX that Math-Verify reads. Only notation changes here."""

import re
from fractions import Fraction

from grpokern.rewards._numbers import SPELLINGS
from grpokern.rewards._words import FUNCTIONS, TEXT, is_word

LONGEST_EXPRESSION = 2000  # characters

_SIGNS = {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "²": "^2", "³": "^3"}
_SIGNS |= {"\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": "/", "\N{UNION}": r"\cup ", "°": r"^\circ "}
_TRANSLATION = SPELLINGS | str.maketrans(_SIGNS)
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?\$|(?<!\\)\\[()\[\]]|(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
        (r"^[\s*]+|(?<!\\right)[\s*.]+$", ""),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"√", "sqrt"),
        (r"\b(?:np|numpy|math)\.", ""),
        (rf"(?<![\\a-zA-Z])(?!sqrt)({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
        (r"\*\*", "^"),
        (r">=", r"\\ge "),
        (r"<=", r"\\le "),
        (r"(?<![\d)])!=", r"\\ne "),
        (rf"{TEXT}\s*\{{\s*([ei])\s*\}}", r" \1"),
        (r"(?<=\d)(?:\{,\}|,\\!\s*)(?=\d{3})", ""),
        (r"\s+", " "),
        (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    ]
]
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_SPACED = re.compile(r"-?[\d.]+(?: [\d.]+)+")
_BRACKETED = re.compile(r"(?:[(\[]|\\\{)[^()\[\]]*(?:[)\]]|\\\})")
_UNIT = re.compile(
    rf"(?<=[\w)}}\]])(?: ?{TEXT} ?\{{[^{{}}\d]+\}}| (?P<word>[a-zA-Z]{{2,}}))(?:\^\{{?-?\d\}}?)?(?: ?/)?$"
)
_ENDS_IN_COMMAND = re.compile(r"\\(?!pi$|circ$)[a-zA-Z]+$|\b(?:or|and)$")


def latex(answer: Fraction | str) -> str:
    if isinstance(answer, Fraction):
        # Never a decimal: Math-Verify rounds those to six places, at which all small numbers are equal.
        return str(answer) if answer.denominator == 1 else rf"\frac{{{answer.numerator}}}{{{answer.denominator}}}"
    text = answer.translate(_TRANSLATION)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    if _GROUPED.fullmatch(text):
        return text.replace(" ", "")
    if _SPACED.fullmatch(text):  # Math-Verify would add them up
        return text.replace(" ", ", ")
    text = _BRACKETED.sub(lambda part: re.sub(", ?", ", ", part[0]), text)  # (1,100) is a pair
    return _without_units(text.strip())


def _without_units(text: str) -> str:
    """Math-Verify's own rule for units also drops variables, so that `3t` equals 3."""
    while (unit := _UNIT.search(text)) and is_word(unit["word"] or "unit"):
        rest = text[: unit.start()]
        if _ENDS_IN_COMMAND.search(rest) or not re.search(r"[\d\\]", rest):
            break
        text = rest
    return text
