"""The static KV cache, and fused decode attention over it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

import _grpokern
from _grpokern import PAGE_TOKENS, Sequence
from grpokern._base.checks import MAX_PACKED, integer
from grpokern._base.device import queue_on


@dataclass(frozen=True, repr=False)
class Step:
    """One new position in each of a batch of sequences. It comes from `KVCache.step`."""

    _plan: _grpokern.DecodeStep
    _arena: torch.Tensor


class KVCache:
    """Keys and values for up to `tokens` tokens, in one arena whose address never changes.

    Sequences take pages of 16 tokens as they grow, and a fork shares its ancestors' pages.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        tokens: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> None:
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")
        shape = (
            integer("layers", layers, 1, 1 << 16),
            -(-integer("tokens", tokens, 1, (1 << 31) - PAGE_TOKENS) // PAGE_TOKENS),
            integer("kv_heads", kv_heads, 1, 1 << 16),
            2,
            PAGE_TOKENS,
            integer("head_dim", head_dim, 1, 1 << 16),
        )
        self._arena = torch.empty(shape, dtype=dtype, device=device)
        self._pool = _grpokern.PagePool(shape[1])

    @property
    def free_tokens(self) -> int:
        """The room in pages that no sequence holds."""
        return self._pool.free_pages * PAGE_TOKENS

    def add(self, k: torch.Tensor | None = None, v: torch.Tensor | None = None) -> Sequence:
        """A new sequence, empty or holding `k` and `v`."""
        sequence = self._pool.open(None)
        if k is not None or v is not None:
            self.extend(sequence, k, v)  # type: ignore[arg-type]
        return sequence

    def fork(self, prompt: Sequence) -> Sequence:
        """A new sequence that continues `prompt`, sharing its pages. A fork can be forked again."""
        return self._pool.open(prompt)

    def extend(self, sequence: Sequence, k: torch.Tensor, v: torch.Tensor) -> None:
        """Appends `k` (after RoPE) and `v`, each `[layers, tokens, kv_heads, head_dim]`."""
        layers, _, heads, _, _, size = self._arena.shape
        for name, x in (("k", k), ("v", v)):
            if not isinstance(x, torch.Tensor) or x.dtype != self._arena.dtype:
                raise TypeError(f"{name} must be a tensor of dtype {self._arena.dtype}, got {getattr(x, 'dtype', x)}")
            if x.device != self._arena.device:
                raise ValueError(f"{name} is on device {x.device}, but the cache is on {self._arena.device}")
            if x.ndim != 4 or x.shape != (layers, k.shape[1], heads, size):
                raise ValueError(f"{name} has shape {list(x.shape)}, expected [{layers}, tokens, {heads}, {size}]")
        start = self.length(sequence)
        self._pool.extend(sequence, k.shape[1])
        pages, offsets = self._places(sequence, start)
        for half, x in enumerate((k, v)):
            self._arena[:, :, :, half][:, pages, :, offsets] = x.detach().transpose(0, 1)

    def read(self, sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of its keys and values, its ancestors' included, shaped as `extend` takes them."""
        pages, offsets = self._places(sequence, 0)
        k, v = self._arena[:, pages, :, :, offsets].permute(3, 1, 0, 2, 4)
        return k, v

    def length(self, sequence: Sequence) -> int:
        """Its tokens, its ancestors' included."""
        return self._pool.length(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees its pages, as dropping it would. A prompt's pages stay until its last fork goes."""
        self._pool.release(sequence)

    def step(self, sequences: Iterable[Sequence], *, q_heads: int) -> Step:
        """Lengthens each sequence by a token, for `ops.decode_attention` to fill in every layer.

        Give them in depth-first order: adjacent sequences read what they share together.
        """
        device = self._arena.device
        with queue_on(device) as queue:
            plan = _grpokern.DecodeStep(
                self._pool,
                tuple(sequences),
                self._arena,
                integer("q_heads", q_heads, 1, 1 << 16),
                lambda size: torch.empty(size, dtype=torch.uint8, device=device),
                queue,
            )
        return Step(plan, self._arena)

    def _places(self, sequence: Sequence, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        slots = torch.from_numpy(np.frombuffer(self._pool.slots(sequence, start), np.int32)).to(self._arena.device)
        return slots // PAGE_TOKENS, slots % PAGE_TOKENS


def decode_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: Step,
    layer: int,
    *,
    inv_freq: torch.Tensor | None = None,
    rope_scale: float = 1.0,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Norms and rotates `q` and `k`, writes `k` and `v` to the cache and attends, in one launch.

    `q` and the result are `[rows, q_heads, head_dim]`; `k` and `v` are `[rows, kv_heads, head_dim]`.
    Any DLPack tensor or NumPy array will do. There is no gradient. With `window`, a row sees only its last `window`
    keys, the new one included.
    """
    if not isinstance(step, Step):
        raise TypeError(f"step must come from KVCache.step, got {type(step).__name__}")
    arena = step._arena
    if out is None:
        out = arena.new_empty(getattr(q, "shape", ()))
    elif getattr(out, "requires_grad", False):
        raise TypeError("out requires a gradient, and decode_attention gives none")
    if scale is None:
        scale = arena.shape[-1] ** -0.5
    keys = 0 if window is None else min(integer("window", window, 1, sys.maxsize), MAX_PACKED)
    with queue_on(arena.device) as queue:
        step._plan.attend(out, q, k, v, arena, layer, q_norm, k_norm, inv_freq, eps, rope_scale, scale, queue, keys)
    return out
