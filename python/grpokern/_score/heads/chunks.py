"""How much of the logits the head holds at once."""

import math

import torch

LOGITS = {"cuda": 1 << 27, "cpu": 1 << 25}  # in fp32. On a GPU that is 512 MiB: 883 rows of a 152k vocabulary
TILE_ROWS = 128
SLOPE_SCALE = 2.0**14  # of a chunk's gradient before the loss is known, to keep small probabilities in float16


def of_rows(rows: int, columns: int, device: torch.device, tile: int = TILE_ROWS) -> list[slice]:
    """Even chunks, of whole tiles of a matrix product where they can be."""
    most = max(1, LOGITS[device.type] // columns)
    most = most // tile * tile or most
    even = math.ceil(rows / math.ceil(rows / most)) if rows else 1
    size = min(most, math.ceil(even / tile) * tile)
    return [slice(start, start + size) for start in range(0, rows, size)]
