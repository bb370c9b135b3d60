"""RoPE's tables, and the lengths of row for which one of them holds."""

from typing import Any, NamedTuple

from torch import Tensor

from _grpokern import UnsupportedError
from grpokern._libraries.transformers import long_rope_table
from grpokern._models.description import Attention, Description

_FIXED = ("default", "linear", "yarn", "llama3", "proportional")
_TWO_TABLES = "longrope"


class Table(NamedTuple):
    inv_freq: Tensor  # its length is half of what is rotated in a head
    scale: float


def table_of(model: Description, attention: Attention) -> Table | None:
    if not attention.rope:
        return None
    rope, prefix = model.frame.rope, f"{attention.rope_name}_" if attention.rope_name else ""
    inv_freq = getattr(rope, f"{prefix}inv_freq")
    if _type_of(rope, attention.rope_name) == _TWO_TABLES:  # `inv_freq` is whichever the last forward pass chose
        chosen = long_rope_table(rope, inv_freq.device) if model.long else rope.original_inv_freq
        inv_freq = chosen.to(inv_freq)
    return Table(inv_freq, getattr(rope, f"{prefix}attention_scaling"))


def for_lengths(model: Description, longest: int, shortest: int | None = None) -> Description:
    """The model as it is on rows of `shortest` to `longest` tokens, if it is the same on them all.

    A row that grows counts with each length on its way. By default there may be rows of any shorter length.
    """
    if getattr(model.config, "is_causal", True) is False:
        raise UnsupportedError("model: attention that is not causal (config.is_causal) is not supported")
    if (limit := model.frame.plain_positions) is not None and longest > limit:
        raise UnsupportedError(
            f"model: past {limit} tokens it scales its queries by position, which is not supported. "
            f"A sequence may have {longest}"
        )
    rope = model.frame.rope
    for name in {attention.rope_name for attention in model.attentions if attention.rope}:
        if (kind := _type_of(rope, name)) == _TWO_TABLES and name is None:
            model = model._replace(long=_is_long(rope, shortest or 1, longest))
        elif kind not in _FIXED:
            raise UnsupportedError(f"model: RoPE type '{kind}' depends on the length, and is not supported")
    return model


def most_positions(model: Description) -> int | None:
    """The longest row that `for_lengths` takes beside short ones, if there is a limit."""
    limits = [model.frame.plain_positions]
    if any(a.rope and _type_of(model.frame.rope, a.rope_name) == _TWO_TABLES for a in model.attentions):
        limits.append(_switch_of(model.frame.rope))
    return min(filter(None, limits), default=None)


def _switch_of(rope: Any) -> int:
    return int(rope.config.rope_parameters["original_max_position_embeddings"])


def _type_of(rope: Any, name: str | None) -> Any:
    return rope.rope_type[name] if name else rope.rope_type


def _is_long(rope: Any, shortest: int, longest: int) -> bool:
    switch = _switch_of(rope)
    if shortest <= switch < longest:
        raise UnsupportedError(
            f"model: LongRoPE changes its table past {switch} tokens. Sequences on both sides of that are not "
            f"supported, and one may have {longest}"
        )
    return longest > switch
