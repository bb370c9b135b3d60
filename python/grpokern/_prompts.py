"""Prompts in each accepted form, as token ids."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from grpokern._checks import MAX_PACKED, MAX_ROWS, at_most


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


def encode_prompts(prompts: Any, tokenizer: PreTrainedTokenizerBase | None) -> list[list[int]]:
    return [_encode(prompt, tokenizer, f"prompts[{index}]") for index, prompt in enumerate(as_batch(prompts))]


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


def _encode(prompt: Any, tokenizer: PreTrainedTokenizerBase | None, name: str) -> list[int]:
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise TypeError(f"{name} must be a string, a chat or a list of token ids, got {type(prompt).__name__}")
    at_most(name, prompt, MAX_PACKED, "characters" if isinstance(prompt, str) else "tokens")
    ids: Any = prompt
    if prompt and is_text(prompt):
        if tokenizer is None:
            raise ValueError(f"{name} is text, so pass a tokenizer")
        if isinstance(prompt, str):
            ids = _with_one_bos(tokenizer.encode(prompt), tokenizer)
        elif not all(isinstance(message, Mapping) and "role" in message for message in prompt):
            raise ValueError(f"{name} is not a chat: each message needs a 'role' and its 'content'")
        else:
            ids = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=False)
            ids = _with_one_bos(ids, tokenizer)
    if not ids:
        raise ValueError(f"{name} is empty")
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise TypeError(f"{name} must hold integer token ids: {error}") from None
