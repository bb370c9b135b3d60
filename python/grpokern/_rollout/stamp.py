"""What a cache's keys depend on. No version counter is trusted: a write through `.data` passes it by."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

import _grpokern
from grpokern._base.device import queue_on
from grpokern._models.description import Description
from grpokern._models.reader import list_weights


class Stamp(NamedTuple):
    content: tuple[object, ...]  # the model's structure, its settings and its weights' values
    places: int  # where the weights lie


def fingerprint(tensors: Sequence[torch.Tensor]) -> tuple[int, int]:
    """Of the bytes of tensors on one device, and of their addresses."""
    device = tensors[0].device
    with queue_on(device) as queue:
        return _grpokern.fingerprint(tuple(tensors), partial(torch.empty, dtype=torch.uint8, device=device), queue)


def stamp_of(model: Description, dtype: torch.dtype | None) -> Stamp:
    tensors, structure = list_weights(model, dtype)
    values, places = fingerprint(tensors)
    return Stamp((structure, values), places)
