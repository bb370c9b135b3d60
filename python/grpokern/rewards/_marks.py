"""Finds the part of a text that is marked as its answer. Every search here runs in linear time."""

import re
from collections import deque

from grpokern.rewards._words import is_prose

_THINKING = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
# Groups repeat as (?>(?:...)*), since before Python 3.11.5 (?:...)*+ keeps part of a repeat that failed.
_BOX = re.compile(
    r"""
    \\(?:boxed|fbox|framebox|bbox|ovalbox|doublebox|shadowbox)(?![a-zA-Z])(?:\[[^\]]{0,40}+\]){0,2}\s*+
    (?:\{|(?P<bare>-?(?:\d|\\[a-zA-Z](?![a-z]*box))(?>(?:[^\s$\\]|\\(?![a-z]{0,6}box|[)\]]))*)|[a-zA-Z](?=\$)))
    """,
    re.VERBOSE,
)
_BRACE = re.compile(r"\\[{}\\]|[{}]")
_HEADING = re.compile(
    r"""
    [ *_]*+(?:\d{1,2}(?>(?:\.\d{1,2})*)[.):][ *]++[A-Z][a-z]     # 2. Add them up
    |(?![^\n]{0,30}\b(?i:answer)(?:\ is\b|[ *]*+[:=]|[ *$]*+-?\d)|[a-zA-Z]\ ?=)[^\W\d])
    """,
    re.VERBOSE,
)
_SPAN = re.compile(
    r"""
    \$\$(?P<display>[^$]++)\$\$
    |\\[(\[](?P<bracketed>(?>(?:[^\\]|\\[^()\[\]])+))\\[)\]]
    |(?<![\\\d])\$(?P<inline>(?>(?:[^$\\\n]|\\.)+))\$(?!\d)         # not the prices in "$5 or $6"
    |\\.
    """,
    re.VERBOSE,
)
_SPAN_REACH = 2000  # characters
_DIGIT = re.compile(r"\d")


def after_thinking(text: str) -> str:
    """Nothing, if the thinking never ends."""
    for opening, closing in _THINKING:
        if opening[0] in text:
            text = text.rpartition(closing)[2]
            if opening in text:
                return ""
    return text


def last_box(text: str) -> str | None:
    """What the last box holds: None with no box, and nothing if it is never closed."""
    for box in deque(_BOX.finditer(text), maxlen=1) if "\\" in text else ():
        if box["bare"]:
            return box["bare"]
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if not depth:
                return text[box.end() : brace.start()]
        return ""
    return None


def marked_line(text: str) -> str | None:
    """The line after the last `####` that is no Markdown heading."""
    end = len(text.rstrip()) if "####" in text else 0
    last = end
    while (mark := text.rfind("####", 0, end)) >= 0:
        line, _, below = text[mark + 4 : end].lstrip().partition("\n")
        above = text[max(0, mark - 8) : mark].rstrip("#").rstrip(" ")
        is_heading = above[-1:] in ("", "\n") and (below or end < last) and _HEADING.match(line)
        if not is_heading or not (is_prose(line) or line.lstrip(" *_")[:1].isupper()):
            return line
        end = len(above) + max(0, mark - 8)
    return None


def last_span(text: str) -> str | None:
    """The last stretch of LaTeX between math delimiters, unless a number follows it."""
    end = max(text.rfind("$"), text.rfind("\\)"), text.rfind("\\]"))
    if end < 0 or _DIGIT.search(text, end):
        return None
    # A formula in single dollars ends with its line, and any with its paragraph.
    is_inline = text[end] == "$" and text[end - 1 : end] != "$"
    text = text[max(0, end - _SPAN_REACH, text.rfind("\n" if is_inline else "\n\n", 0, end)) :]
    for span in deque((span for span in _SPAN.finditer(text) if span.lastgroup), maxlen=1):
        held = span["display"] or span["bracketed"] or span["inline"]
        if not (_DIGIT.search(text, span.end()) or (span["inline"] and is_prose(held))):
            return held
    return None
