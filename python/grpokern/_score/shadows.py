"""Attributes that stand in for a module's own for the length of one call. No class is changed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_ABSENT = object()

Shadow = Callable[[Any, str, Any], None]  # takes a module, a name and a value


@contextmanager
def shadows() -> Iterator[Shadow]:
    """One thread at a time has any. Other threads may call the model meanwhile, so a stand-in must serve them too."""
    hidden: list[tuple[dict[str, Any], str, Any]] = []

    def shadow(module: Any, name: str, value: Any) -> None:
        own = vars(module)
        if name == "forward":
            vars(value)["grpokern_replaced"] = own.get(name)  # for a rollout, which looks for foreign code
        hidden.append((own, name, own.get(name, _ABSENT)))
        own[name] = value

    with _lock:
        try:
            yield shadow
        finally:
            for own, name, value in reversed(hidden):
                if value is _ABSENT:
                    own.pop(name, None)
                else:
                    own[name] = value
