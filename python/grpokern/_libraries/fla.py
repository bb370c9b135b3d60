"""flash-linear-attention's kernels for the gated delta rule. It is optional, and is imported only for a CUDA device."""

import re
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

OLDEST = "0.6.2"  # as in the `fla` extra. It takes any keyword, so a release that lacked one of ours would not say so
_CHUNK = 64
_MAX_KEY_SIZE = 256


class Sequences(NamedTuple):
    """fla would work `chunks` out of `bounds`, but it waits for the GPU to do so and remembers only four results."""

    bounds: Tensor  # [sequences + 1]
    chunks: Tensor  # [chunks, 2]: the sequence, and which of its chunks this is


def sequences(lengths: NDArray[np.int64]) -> Sequences:
    """On the host. No length may be 0."""
    counts = -(-lengths // _CHUNK)
    owners = np.repeat(np.arange(lengths.size), counts)
    chunks = np.stack([owners, np.arange(owners.size) - (counts.cumsum() - counts)[owners]], 1)
    return Sequences(torch.from_numpy(np.append(0, lengths.cumsum())), torch.from_numpy(chunks))


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


@cache
def why_unusable(device: torch.device) -> str | None:
    try:
        version = import_module("fla").__version__
        if _release(version) < _release(OLDEST):
            return f"flash-linear-attention {version} is older than {OLDEST}"
        import_module("fla.ops.gated_delta_rule")
        triton = import_module("triton").__version__
    except Exception as error:  # it probes Triton and the driver as it loads
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return "flash-linear-attention is not installed: add grpokern's fla extra"
        first_line = str(error).partition("\n")[0]
        return f"flash-linear-attention failed to load: {type(error).__name__}: {first_line}"
    # fla knows of this too, but raises only once backward has begun.
    if (3, 4, 0) <= _release(triton) < (3, 7, 1) and torch.cuda.get_device_capability(device)[0] == 9:
        return f"Triton {triton} gives flash-linear-attention wrong gradients on Hopper: it needs 3.7.1 or later"
    return None


def takes(k: Tensor, v: Tensor) -> bool:
    return k.shape[-1] <= _MAX_KEY_SIZE and v.dtype != torch.float64


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, packed: Sequences, keep_state: bool
) -> tuple[Tensor, Tensor | None]:
    """On sequences that lie end to end. States are [sequences, Hv, Dk, Dv] in fp32."""
    out, state = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        *(x.unsqueeze(0) for x in (q.to(v.dtype), k.to(v.dtype), v, g, beta)),
        initial_state=state,
        output_final_state=keep_state,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=packed.bounds,
        chunk_indices=packed.chunks,
        chunk_size=_CHUNK,
    )
    return out.squeeze(0), state
