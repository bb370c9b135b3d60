"""Names a class by its public path, so that its pickles outlast any move of its file."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(module: str) -> Callable[[Class], Class]:
    def rename(kind: Class) -> Class:
        kind.__module__ = module
        return kind

    return rename
