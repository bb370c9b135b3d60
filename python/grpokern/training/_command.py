"""Runs a function as a command: its flags, its exit status, and errors that are safe to print."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence

from grpokern.training._flags import C, add_flags, config_from

# Controls can move the cursor or set the clipboard, and overrides of direction reorder what is shown.
_ACTIVE = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NO_MEMORY = re.compile("CUDA out of memory|can't allocate memory")
_SAVE_MEMORY = "Fewer or shorter completions at a time need less, and so does a smaller model or data set."


def run_script(train: Callable[[C], object], config_class: type[C], argv: Sequence[str] | None = None) -> None:
    """Calls `train` with a `config_class` made from the command line: a flag for each field, and `--config FILE`.

    As in `grpokern train`, an error that is the user's to mend is printed with no traceback, and exits with status 1.
    """
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser, config_class)
    args = parser.parse_args(argv)
    if status := exit_status(parser.prog, lambda: train(config_from(args, config_class))):
        raise SystemExit(status)


def exit_status(name: str, command: Callable[[], object]) -> int:
    try:
        command()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(printable("\n".join([f"{name}: {message}", *getattr(error, "__notes__", ())])), file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str | None:
    """None for an error that is not the user's to mend, and so needs its traceback."""
    # torch's allocators raise RuntimeError.
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
        return f"out of memory{f': {error}' if str(error) else ''}\n{_SAVE_MEMORY}"
    if isinstance(error, ValueError | OSError | FloatingPointError):
        return str(error) or type(error).__name__
    return None


def printable(text: str) -> str:
    """With each character that a terminal would act on spelt as in Python. Tabs and line ends stay."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
