"""A model's turn as a message, with the tools that it calls. transformers does the parsing."""

import copy
import importlib.util
from typing import Any

from grpokern.rewards._tools import Message

_MORE = "\0"


class Reader:
    def __init__(self, tokenizer: Any, schemas: list[dict[str, Any]], chat_template: str | None) -> None:
        self._tokenizer, self._schemas = tokenizer, schemas
        self._template: Any = _response_template(tokenizer, chat_template) if schemas else None

    def read(self, ids: list[int], before: list[int]) -> tuple[Message, str | None]:
        """The message, and what is wrong with its tool calls if they can't be read. `before` opens the turn."""
        plain = {"role": "assistant", "content": self._tokenizer.decode(ids, skip_special_tokens=True)}
        if self._template is None:
            return plain, None
        try:
            message = self._tokenizer.parse_response(ids, self._template, prefix=before, tools=self._schemas)
            calls = [_checked(call) for call in message.get("tool_calls") or ()]
            if calls and self._ends_within_a_call(ids, before):
                raise ValueError("the turn ends before it does")
        except Exception as error:  # a model may write anything
            return plain, str(error).partition("\n")[0]
        return (message | {"content": message.get("content") or "", "tool_calls": calls} if calls else plain), None

    def _ends_within_a_call(self, ids: list[int], before: list[int]) -> bool:
        """transformers would close it, and the tool would get defaults for the arguments that are missing."""
        if not self._template["fields"]["tool_calls"].keys() & {"close", "close_pattern"}:
            return False
        parser = self._tokenizer.get_response_parser(self._template, prefix=before, tools=self._schemas)
        events = parser.feed(self._tokenizer.decode(ids) + _MORE) + parser.finalize()[1]
        # What the model would write next goes into an open call's body, or into its name.
        return any(
            (event["text"] if "text" in event else _checked(event["value"])["function"]["name"]).endswith(_MORE)
            for event in events
            if event["field"] == "tool_calls" and event["type"] != "region_open"
        )


def _checked(call: Any) -> dict[str, Any]:
    """So that a reward can count on a call's shape."""
    match call:
        case {"function": {"name": str(name), **others}} if isinstance(others.get("arguments") or {}, dict):
            return {**call, "function": {"name": name, "arguments": others.get("arguments") or {}}}
    raise ValueError("it needs a name, and arguments that map names to values")


def _response_template(tokenizer: Any, chat_template: str | None) -> Any:
    """Few tokenizers bring their own yet, and TRL keeps those of the well-known chat templates."""
    if getattr(tokenizer, "response_template", None):
        return tokenizer.response_template
    lack = "tools: the model's tokenizer has no response_template, which says how to read a tool call"
    if importlib.util.find_spec("trl") is None:
        raise ValueError(f"{lack}. TRL has those of many models: pip install trl")
    from trl.chat_template_utils import add_response_schema

    tokenizer = copy.copy(tokenizer)  # the run's own is saved with the model
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    try:
        return add_response_schema(tokenizer).response_template
    except ValueError:
        raise ValueError(
            f"{lack}, and TRL knows none for its chat template. Add one to tokenizer_config.json"
        ) from None
