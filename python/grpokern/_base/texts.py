"""Checks of the text in a prompt or an answer: its size, and LaTeX that lost a backslash to an escape."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

MAX_TEXT_BYTES = 8 << 20  # of one prompt or gold answer: about two million tokens of English

_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
# What is left of a command after its first letter. Tabs and line breaks are common, so only what is no word counts.
_LOST = re.compile(
    r"""
    (?:\a(?:lpha|ngle|pprox|rc(?:sin|cos|tan)|st)
    |\x08(?:oxed|egin|eta|inom|ar|mod|f|ig+[a-z]*|old[a-z]*|ot|ullet|ecause|ackslash)
    |\f(?:rac|box|orall|lat|rown)
    |\v(?:ec|ar(?:phi|epsilon|theta|nothing)|dots|ert|ee)
    |\r(?:ight(?:arrow)?|floor|ceil|angle|vert|ho|m(?=[ {]))
    |\t(?:imes|heta|riangle|herefore|(?:ext(?:bf|it|rm)?|frac|binom|ilde)(?=\{)|an(?=[(^\\]|[ ]\d+\^))
    |\n(?:abla|otin|leq|geq|ot(?=\\)|(?:(?<=[\w)}]\n)|(?<=[\w)}][ ]\n))eq(?=[ ]?[-\d\\]|[ ][a-zA-Z]\b)(?![ ]?\d+[:)]\s))
    |(?P<unsure>\t(?:an|au|op?)|\n(?:eq?|u|ot|i|mid))(?![.):])
    )(?![a-zA-Z])
    """,
    re.VERBOSE,
)
_FORMULA_REACH = 200  # characters on either side in which a formula's delimiters are looked for
_FORMULA_END = re.compile(r"[^$\n]*?(?:\$(?![\d$])|\\\))")  # not the $ of a price


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def check_size(name: str, value: Any) -> int:
    """The bytes of text in `value`, as UTF-8."""
    size = sum(len(text if text.isascii() else text.encode(errors="replace")) for text in texts_in(value))
    if size > MAX_TEXT_BYTES:
        raise ValueError(f"{name} has {size:,} bytes of text, past the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return size


def lost_backslash(value: Any) -> str | None:
    """Says which LaTeX command in `value` was read as an escape, as `\\frac` is by JSON, if any was."""
    for text in texts_in(value):
        for lost in filter(_is_command, _LOST.finditer(text)):
            command = _command(lost)
            return (
                f"has the control character {lost[0][0]!r} where LaTeX's {command} was probably meant: "
                f"JSON and Python strings need each backslash doubled, as in \\{command}"
            )
    return None


def with_backslashes(text: str) -> str:
    return _LOST.sub(lambda lost: _command(lost) if _is_command(lost) else lost[0], text)


def _command(lost: re.Match[str]) -> str:
    return _ESCAPES[lost[0][0]] + lost[0][1:]


def _is_command(lost: re.Match[str]) -> bool:
    """What could also be a word at the start of a line counts only inside a formula of one line."""
    if not lost["unsure"]:
        return True
    before = lost.string[max(0, lost.start() - _FORMULA_REACH) : lost.start()].rpartition("\n")[2]
    is_open = before.replace("\\$", "").count("$") % 2 == 1 or before.rfind("\\(") > before.rfind("\\)")
    return is_open and _FORMULA_END.match(lost.string, lost.end(), lost.end() + _FORMULA_REACH) is not None


@lru_cache(maxsize=1024, typed=True)
def folded(name: object) -> str:
    """A column's name, however it is spelt."""
    return str(name).strip().casefold()
