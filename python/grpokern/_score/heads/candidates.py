"""Checks `score`'s candidates, and keeps those of the positions that hold a token."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpokern._base.device import upload
from grpokern._score.packing import read_rows


def read_candidates(candidates: Any, mask: NDArray[np.bool_], vocab: int, device: torch.device) -> Tensor:
    """Ids `[tokens, k]` on `device`, for each token of each row in turn."""
    if isinstance(candidates, Tensor | np.ndarray):
        ids = _from_array(candidates, mask, vocab)
    elif isinstance(candidates, list | tuple):
        ids = _from_lists(candidates, mask, vocab)
    else:
        raise TypeError(f"candidates must be a tensor, an array or nested lists, not {type(candidates).__name__}")
    return upload(ids, device) if ids.is_cpu else ids.to(device)


def _from_array(candidates: Tensor | NDArray[Any], mask: NDArray[np.bool_], vocab: int) -> Tensor:
    if not str(candidates.dtype).removeprefix("torch.").startswith(("int", "uint")):
        raise TypeError(f"candidates must hold token ids, not {candidates.dtype}")
    if candidates.ndim != 3 or candidates.shape[:2] != mask.shape:
        raise ValueError(
            f"candidates must be [rows, longest completion, k], here [{mask.shape[0]}, {mask.shape[1]}, k], "
            f"got {list(candidates.shape)}"
        )
    rows, steps = mask.nonzero()
    if isinstance(candidates, Tensor):
        ids = candidates.long()[torch.from_numpy(rows), torch.from_numpy(steps)]
    else:
        ids = torch.from_numpy(candidates[rows, steps].astype(np.int64))
    outside = (ids < 0) | (ids >= vocab)
    if outside.any():
        token, column = outside.nonzero()[0].tolist()
        name, found = f"candidates[{rows[token]}][{steps[token]}]", int(ids[token, column])
        raise ValueError(f"{name} holds token id {found}, outside the vocabulary of {vocab}")
    return ids


def _from_lists(candidates: Any, mask: NDArray[np.bool_], vocab: int) -> Tensor:
    """A row may stop where its completion does."""
    if len(candidates) != len(mask):
        raise ValueError(f"candidates has {len(candidates)} rows and completion_ids has {len(mask)}")
    positions = []
    for index, length in enumerate(mask.sum(1)):
        name, row = f"candidates[{index}]", candidates[index]
        if not isinstance(row, list | tuple | Tensor | np.ndarray) or getattr(row, "ndim", None) == 0:
            raise TypeError(f"{name} must be a list of token-id lists, not {type(row).__name__}")
        if not length <= len(row) <= mask.shape[1]:
            raise ValueError(
                f"{name} has {len(row)} positions, its completion has {length} tokens, and the longest {mask.shape[1]}"
            )
        positions += read_rows(name, row[:length], vocab)
    counts = sorted({len(ids) for ids in positions})
    if len(counts) > 1:
        raise ValueError(f"candidates must have the same number of ids at each position, got {counts}")
    if not positions:  # only padding can tell k
        padding = next((row[0] for row in candidates if len(row)), ())
        return torch.zeros(0, len(padding) if isinstance(padding, Sized) else 0, dtype=torch.int64, device="cpu")
    return torch.from_numpy(np.stack(positions))
