"""Text from a model or a data file, made safe to print."""

import re

# Controls can move the cursor or set the clipboard, and overrides of direction reorder what is shown.
_ACTIVE = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each character that a terminal would act on spelt as in Python. Tabs and line ends stay."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
