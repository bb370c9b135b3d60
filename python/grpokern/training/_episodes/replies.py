"""The tokens that follow a model's turn: the end of that turn, the new messages, and the opening of the next.

A template may rewrite earlier turns, as by dropping their thoughts, so the conversation is never rendered again. The
new messages are rendered after a stand-in for the turn, and the text that follows the stand-in is taken.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from grpokern._base.chats import Chat

# No text holds these by chance, and no filter of a template changes them.
_TURN, _REPLY, _CUT = (f"{name}{uuid.uuid4().hex}" for name in ("turn", "reply", "cut"))
_CALL_ID = "call{:05}"  # some templates demand nine characters
_LONGEST_TOKEN = 256  # characters


class Replies:
    def __init__(self, tokenizer: Any, keywords: Mapping[str, Any], eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._keywords = {**keywords, "add_generation_prompt": True, "continue_final_message": False}
        added, source = tokenizer.added_tokens_decoder, str(keywords.get("chat_template") or tokenizer.chat_template)
        self._ends = _any_of([added[token].content for token in eos_ids if token in added])
        # Such marks as `</tool_response>` are single tokens, but are not always flagged as special.
        marks = [t.content for t in added.values() if t.special or (t.content[0] in "<[" and t.content in source)]
        self._inside_a_mark = re.compile(f"(?={_any_of(marks)})(.)", re.DOTALL)
        self._anchor: str = tokenizer.eos_token or ""
        self._forms: dict[str, tuple[bool, int]] = {}

    def encode(self, chat: Chat, messages: Chat, last: int, room: int) -> list[int] | None:
        """What follows the token `last` of a turn in `chat`. None if that leaves no `room` for another turn."""
        if sum(len(message["content"]) for message in messages) > room * _LONGEST_TOKEN:
            return None  # tokenising takes hundreds of bytes of memory for each character
        (calling, skipped), *_ = (self._form(message["role"]) for message in messages)  # each role is checked
        system = [message for message in chat[:1] if message["role"] in ("system", "developer")]
        text = self._after_turn(system, [self._as_text(message) for message in messages], calling)[skipped:]
        ids = [token for piece in text.split(_CUT) for token in self._encode(piece)]
        ids = ids[1:] if ids[:1] == [last] else ids  # the model has ended its turn itself
        return ids if len(ids) < room else None

    def check_tools(self) -> None:
        prompt = self._render([{"role": "user", "content": "?"}])
        if self._render([{"role": "user", "content": "?"}], tools=None) == prompt:
            raise ValueError("tools: the model's chat template does not show tools to the model")
        self._form("tool")

    def _form(self, role: str) -> tuple[bool, int]:
        """For a reply in this role: whether the stand-in calls a tool, and the characters from it to the turn's end."""
        if role not in self._forms:
            self._forms[role] = self._find_form(role)
        return self._forms[role]

    def _find_form(self, role: str) -> tuple[bool, int]:
        reason = "it leaves such a message out"
        for calling in [True, False] if role == "tool" else [False]:
            try:
                between, shown, _ = self._after_turn([], [{"role": role, "content": _REPLY}], calling).partition(_REPLY)
            except ValueError as error:
                reason = str(error.__cause__ or error)
                continue
            end = re.search(self._ends, between)
            if shown and (end or not calling):
                return calling, end.start() if end else 0
        raise ValueError(f"the model's chat template can't follow a turn with a message in the role {role!r}: {reason}")

    def _render(self, chat: Chat, **keywords: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **self._keywords | keywords))
        except Exception as error:  # a template is a program, and may raise anything
            roles = [message["role"] for message in chat]
            raise ValueError(f"the model's chat template refuses the roles {roles}: {error}") from error

    def _after_turn(self, system: Chat, messages: Chat, calling: bool) -> str:
        if not calling:
            return self._after(system, {"content": _TURN}, messages)
        messages = [
            {"name": "tool", "tool_call_id": _CALL_ID.format(index)} | message if message["role"] == "tool" else message
            for index, message in enumerate(messages)
        ]
        results = [message for message in messages if message["role"] == "tool"]
        # Some templates name a result after the call that has its id, and others take only one call.
        with suppress(ValueError):
            return self._after(system, _calling(results), messages)
        return self._after(system, _calling(results[:1]), messages)

    def _after(self, system: Chat, turn: dict[str, Any], messages: Chat) -> str:
        chat = [*system, {"role": "user", "content": "?"}, {"role": "assistant", **turn}, *messages]
        _, found, text = self._render(chat).rpartition(_TURN)
        if not found:
            raise ValueError("it leaves the assistant's turn out")
        return text

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """A special token that a message spells is cut in two, so that it can't open a turn or end one."""

        def cut(text: str) -> str:
            return self._inside_a_mark.sub(rf"\1{_CUT}", text.encode(errors="replace").decode())

        return {key: cut(value) if isinstance(value, str) else value for key, value in message.items()}

    def _encode(self, text: str) -> list[int]:
        """After a special token, since some tokenizers put a space at the start of a text."""
        anchor, ids = (
            self._tokenizer.encode(self._anchor + piece, add_special_tokens=False, verbose=False)
            for piece in ("", text)
        )
        return list(ids[len(anchor) :])


def _calling(results: Chat) -> dict[str, Any]:
    calls = [
        {
            "id": result["tool_call_id"],
            "type": "function",
            "function": {"name": result["name"], "arguments": {"text": _TURN}},
        }
        for result in results
    ]
    return {"content": "", "tool_calls": calls}


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
