"""What can be read from any causal LM of transformers, whatever its family."""

import inspect
from typing import Any

import torch

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_NO_CONTEXT = 1 << 24  # of a model that states none, as a recurrent one
_SEE_PADDING = ("git", "recurrent_gemma")  # though they take a mask and positions


def context_of(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) or 0 for name in _CONTEXT_NAMES)
    return next((tokens for tokens in stated if tokens > 0), _NO_CONTEXT)


def vocab_of(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def rope_switch(model: Any) -> int:
    """The most tokens that LongRoPE gives its first table, or else the context.

    transformers picks one table for a whole batch, by its longest row. Here a token always has the distribution that a
    forward pass over its own prefix gives, so no call mixes the two sides.
    """
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    tables = [table for table in (rope, *rope.values()) if isinstance(table, dict)]
    switches = [table["original_max_position_embeddings"] for table in tables if table.get("rope_type") == "longrope"]
    return int(min([context_of(model), *switches]))


def takes(model: Any, argument: str) -> bool:
    """By name: many a forward takes any keyword, and ignores it."""
    return argument in inspect.signature(model.forward).parameters


def ignores_padding(model: Any) -> bool:
    """On the left. A model that is not told the positions may count it."""
    told = takes(model, "attention_mask") and takes(model, "position_ids")
    return told and model.config.model_type not in _SEE_PADDING


def check_fits(model: Any, name: str, prompt: int, new: int, advice: str = "") -> None:
    """Past its context, a model with a table of positions fails with an index error, or on a GPU with an assertion."""
    if prompt + new > (context := context_of(model)):
        raise ValueError(
            f"{name}: {prompt} prompt tokens and {new} new ones are past the model's context of {context}{advice}"
        )


def autocast(model: Any) -> torch.autocast:
    """As in the loop's update."""
    return torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda")
