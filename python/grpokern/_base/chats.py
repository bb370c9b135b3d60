"""Chats as data stores them, and what makes one unfit to be a prompt."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Chat = list[dict[str, Any]]

_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']""")
_RECORDS = re.compile(r"""\s*\[\s*["']?\{""")
# Fields that give a message something to say without a content.
_PAYLOADS = ("tool_calls", "function_call", "tool_responses", "tools", "reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "video", "audio")  # as in the types "image", "image_url" and "input_audio"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def starts_like_chat(text: str) -> bool:
    return _OPENING.match(text) is not None


def is_chat(value: object) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(
        isinstance(m, Mapping) and "role" in m and any(key in m for key in ("content", *_PAYLOADS)) for m in messages
    )


def parsed(prompt: Any) -> Any:
    """The chat that a text spells, or a list of texts with a message in each. Anything else comes back as it is."""
    value = _literal(prompt) if isinstance(prompt, str) and _RECORDS.match(prompt) else prompt
    if isinstance(value, list) and all(isinstance(message, str) for message in value):
        value = [_literal(message) for message in value]
    return value if is_chat(value) else prompt


def _literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    # pandas writes a list as Python spells it, and an array with line breaks for commas.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    return None


def tidied(chat: Sequence[Mapping[str, Any]], *, from_arrow: bool = False) -> Chat:
    """Without null fields, which templates take for present. A null `content` stays.

    Arrow gives each record every field that any other has, down to a tool's arguments. Elsewhere a null there is meant.
    """
    return [
        {
            key: _without_nulls(value) if from_arrow else value
            for key, value in message.items()
            if value is not None or key == "content"
        }
        for message in chat
    ]


def _without_nulls(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def chat_fault(chat: Chat) -> str | None:
    """Completes "the chat ..." for a tidied one that no template would render rightly."""
    for index, message in enumerate(chat):
        content = message.get("content")
        if not isinstance(message.get("role"), str):
            return f"has no 'role' in message {index}"
        is_nan = isinstance(content, float) and content != content  # what pandas has for an empty cell
        if is_nan or (content is None and not any(message.get(key) for key in _PAYLOADS)):
            return f"has a null 'content' in message {index} ({message['role']}): give it a text, or remove the message"
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text" and part.get("text") is None:
                return f"has a null 'text' in message {index} ({message['role']})"
            if any(word in _MEDIA for word in str(kind).split("_")):
                return f"has a part of type '{kind}' in message {index} ({message['role']}), and only text is supported"
    if is_continued(chat) and (chat[-1].get("tool_calls") or chat[-1].get("content") is None):
        return "ends with the assistant's tool call or thoughts, and no text to continue: add the reply, or remove it"
    return None


def chat_doubt(chat: Chat) -> str | None:
    """Completes "the chat ..." for one that is probably a mistake, though some template may want it so."""
    if odd := [message["role"] for message in chat if message["role"] not in _ROLES]:
        return f"has the role {odd[0]!r:.40}, which a chat template may skip or print as it is: use one of {_ROLES[:5]}"
    if chat[-1]["role"] == "user" and not str(chat[-1].get("content")).strip():
        return "ends with an empty message from the user"
    return None


def is_continued(chat: Chat) -> bool:
    """Whether the model is to go on with the last message, rather than answer it."""
    return bool(chat[-1]["role"] == "assistant")
