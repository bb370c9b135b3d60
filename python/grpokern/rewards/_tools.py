"""Python functions as tools: their schemas for a chat template, and the text that answers a call."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from grpokern.rewards._calls import Caller, TooSlow
from grpokern.rewards._functions import Function

Message = dict[str, Any]


def schemas_of(functions: Sequence[Function]) -> list[dict[str, Any]]:
    from transformers.utils.chat_template_utils import get_json_schema  # slow to import

    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # its own exceptions, and any from a type hint
            raise ValueError(
                f"tool {getattr(function, '__qualname__', function)!s:.80} must be a function with type hints, and a "
                f"docstring that describes each argument under 'Args:': {error}"
            ) from None
    names = [name_in(schema) for schema in schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tools are named {twice[0]}")
    return schemas


def name_in(call: Mapping[str, Any]) -> str:
    """Of a schema too."""
    return str(call["function"]["name"])


async def use(call: Mapping[str, Any], tools: Mapping[str, Function], caller: Caller) -> tuple[Message, bool]:
    """The tool's message, and whether it tells of an error."""
    name, failed = name_in(call), True
    try:
        if name not in tools:
            raise LookupError(f"there is no tool {name!r:.80}, only {', '.join(tools)}")
        arguments = deepcopy(call["function"]["arguments"])
        content, failed = str(await caller(name, partial(tools[name], **arguments))), False
    except TooSlow as error:
        warnings.warn(f"tool {error}, which is tool_timeout. The model is told so", stacklevel=1)
        content = f"TimeoutError: {error}"
    except Exception as error:
        content = f"{type(error).__name__}: {error}"
    ids = {"tool_call_id": call["id"]} if "id" in call else {}
    return {"role": "tool", "name": name, **ids, "content": content}, failed


def unread(why: str) -> Message:
    return {"role": "tool", "name": "unknown", "content": f"ValueError: the tool call can't be read: {why}"}
