"""Prompts in each accepted form, as token ids."""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import accumulate, dropwhile
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from _grpokern import packed_ids
from grpokern._base.chats import Chat, chat_fault, is_continued, tidied
from grpokern._base.checks import MAX_PACKED, MAX_ROWS, at_most
from grpokern._base.texts import check_size

# Keywords of apply_chat_template that would cut, pad or repackage the ids.
_OURS = ("conversation", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict")
_PIECE = 1 << 16  # characters that are tokenised at once to count the tokens of a long text


class FarTooLong(ValueError):
    """A prompt whose first part showed that it does not fit, so that the rest was not tokenised."""


class _Template(NamedTuple):
    now: datetime | None
    keywords: dict[str, Any]


def check_template_kwargs(keywords: Mapping[str, Any] | None) -> dict[str, Any]:
    if keywords is None:
        return {}
    if not isinstance(keywords, Mapping) or not all(isinstance(name, str) for name in keywords):
        raise TypeError(f"chat_template_kwargs must map names to values, got {keywords!r:.80}")
    if taken := [name for name in keywords if name in _OURS]:
        raise ValueError(f"chat_template_kwargs has {taken[0]!r}, which is not the template's to take")
    return dict(keywords)


def as_batch(prompts: Any) -> list[Any]:
    """A list with one entry per prompt, from one prompt or several."""
    if not isinstance(prompts, str):
        at_most("prompts", prompts, MAX_ROWS, "rows")
    prompts = _plain(prompts)
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise TypeError(f"prompts must be a string, a chat or a list of prompts, got {type(prompts).__name__}")
    if not prompts:
        raise ValueError("prompts is empty")
    batch = [_plain(prompt) for prompt in prompts]
    return [batch] if isinstance(batch[0], Mapping | int) else batch


def is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping))


def encode_prompts(
    prompts: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    context: int = 1 << 20,
    now: datetime | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """`now` pins a chat template's clock. A long text with more than twice `context` tokens raises FarTooLong."""
    batch, template = as_batch(prompts), _Template(now, check_template_kwargs(template_kwargs))
    return [_encode(prompt, tokenizer, f"prompts[{index}]", context, template) for index, prompt in enumerate(batch)]


def _plain(x: Any) -> Any:
    to_list: Callable[[], Any] | None = getattr(x, "tolist", None)
    return to_list() if to_list else x


def _with_one_bos(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """A text may spell out the BOS that its tokenizer adds too, and a chat template may count on it to be added."""
    bos = tokenizer.bos_token_id
    # With the empty text alone, an added EOS that is also the BOS would pass.
    if bos is None or any(tokenizer.encode(text)[:1] != [bos] for text in ("", "a")):
        return ids
    return [bos, *dropwhile(lambda token: token == bos, ids)]


def _encode(
    prompt: Any, tokenizer: PreTrainedTokenizerBase | None, name: str, context: int, template: _Template
) -> list[int]:
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise TypeError(f"{name} must be a string, a chat or a list of token ids, got {type(prompt).__name__}")
    at_most(name, prompt, MAX_PACKED, "characters" if isinstance(prompt, str) else "tokens")
    ids: Any = prompt
    if prompt and is_text(prompt):
        if tokenizer is None:
            raise ValueError(f"{name} is text, so pass a tokenizer")
        is_long = check_size(name, prompt) > _PIECE
        if isinstance(prompt, str):
            if is_long:
                _check_length(prompt, tokenizer, name, context)
            ids = tokenizer.encode(prompt)
        elif not all(isinstance(message, Mapping) and "role" in message for message in prompt):
            raise ValueError(f"{name} is not a chat: each message needs a 'role' and its 'content'")
        else:
            if fault := chat_fault(chat := tidied(prompt)):
                raise ValueError(f"{name} {fault}")
            chat = _never_printing_none(chat, tokenizer, template)
            if is_long:
                _check_length(_apply_template(chat, tokenizer, template, tokenize=False), tokenizer, name, context)
            ids = _apply_template(chat, tokenizer, template, tokenize=True)
        ids = _with_one_bos(ids, tokenizer)
    if not ids:
        raise ValueError(f"{name} is empty")
    if packed_ids(ids) is not None:
        return list(ids)
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise TypeError(f"{name} must hold integer token ids: {error}") from None


def _check_length(text: str, tokenizer: PreTrainedTokenizerBase, name: str, context: int) -> None:
    """A tokenizer takes hundreds of bytes of memory for each byte of text, and aborts the process when it has none."""
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    # Each cut may add a few tokens, hence the margin.
    if any(count > 2 * context for count in accumulate(len(tokenizer.encode(p, verbose=False)) for p in pieces)):
        raise FarTooLong(f"{name} has {len(text)} characters, far past a context of {context} tokens")


def _apply_template(chat: Chat, tokenizer: PreTrainedTokenizerBase, template: _Template, *, tokenize: bool) -> Any:
    now, keywords = template
    continued = is_continued(chat)
    options: dict[str, Any] = {"add_generation_prompt": not continued, "continue_final_message": continued, **keywords}
    if now is not None:
        source = tokenizer.get_chat_template(keywords.get("chat_template"), keywords.get("tools"))
        options["chat_template"] = _with_clock(source, now)
    return tokenizer.apply_chat_template(chat, **options, tokenize=tokenize, return_dict=False)


@lru_cache(maxsize=8)
def _with_clock(template: str, now: datetime) -> str:
    """A macro hides transformers' `strftime_now`, since newer versions pass no function on to a template.

    `date_string` is left alone: a template sets it either from `strftime_now` or to a fixed day.
    """
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"(?<!\{)%[-_0^:]?[a-zA-Z]", template)))
    filters = "".join(f" | replace('{code}', {json.dumps(now.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _never_printing_none(chat: Chat, tokenizer: PreTrainedTokenizerBase, template: _Template) -> Chat:
    """Beside tool calls, some templates need a null `content`, and others print it or fail on it."""
    if all(message.get("content") is not None for message in chat):
        return chat
    blank = [message if message.get("content") is not None else message | {"content": ""} for message in chat]

    def nones(form: Chat) -> float:
        try:
            return float(_apply_template(form, tokenizer, template, tokenize=False).count("None"))
        except Exception:  # a template is a program, and may raise anything
            return math.inf

    return min(chat, blank, key=nones)
