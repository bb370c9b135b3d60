"""The C extension. It is internal: programs use `grpokern`."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

class Tensor(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> Any: ...

Queue: TypeAlias = tuple[int, int]  # (CUDA stream, CPU threads)

@final
class Segments:
    """A checked DualKV layout."""

    def __new__(cls, lengths: list[int], parents: list[int], window: int = 0, /) -> Segments: ...
    @property
    def tokens(self) -> int: ...

@final
class DualKVPlan:
    """One pass over one layout, for the device, dtype and head counts of `q` and `k`. It also fixes the path."""

    def __new__(
        cls, segments: Segments, q: Tensor, k: Tensor, backward: bool, deterministic: bool, queue: Queue, /
    ) -> DualKVPlan: ...
    @property
    def bytes(self) -> int: ...
    @property
    def scratch_bytes(self) -> int: ...
    def upload(self, storage: Tensor, queue: Queue, /) -> None:
        """Copies the plan into `storage` (uint8, `bytes` long) and keeps it. Needed once, before a launch."""

    def forward(
        self, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scratch: Tensor, scale: float, queue: Queue, /
    ) -> None: ...
    def backward(
        self,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        d_out: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scratch: Tensor,
        scale: float,
        queue: Queue,
        /,
    ) -> None: ...

def run_layer(
    out: Tensor,
    residual: Tensor,
    d_out: Tensor | None,
    saved: Tensor | Literal[True] | None,
    layer: tuple[object, ...],
    tensors: tuple[Tensor, ...],
    gradients: tuple[Tensor | None, ...] | None,
    batch: tuple[Tensor, Tensor, Tensor | None, DualKVPlan | None, DualKVPlan | None],
    allocate: Callable[[int], Tensor],
    observer: Callable[[str | None, str | None, int, int, float, float], object] | None,
    queue: Queue,
    /,
) -> Tensor | None:
    """Forward returns what backward needs if `saved` is True. Backward without that runs forward again first.

    `batch` is (any vector of the pass's dtype, positions, dropout's seed, forward plan, backward plan).
    """

def head_scratch(hidden: Tensor, weight: Tensor, queue: Queue, /) -> int: ...
def head_forward(
    logprob: Tensor,
    entropy: Tensor | None,
    lse: Tensor,
    slopes: Tensor | None,
    factors: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    inv_temperature: float,
    scale: float,
    scratch: Tensor,
    queue: Queue,
    /,
) -> None: ...
def head_backward(
    d_logits: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor | None,
    entropy: Tensor | None,
    lse: Tensor,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    first_word: int,
    vocab: int,
    inv_temperature: float,
    queue: Queue,
    /,
) -> None: ...
def logprob_forward(
    logprob: Tensor,
    entropy: Tensor | None,
    lse: Tensor,
    logits: Tensor,
    targets: Tensor,
    inv_temperature: float,
    queue: Queue,
    /,
) -> None: ...
def logprob_backward(
    d_logits: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor | None,
    entropy: Tensor | None,
    lse: Tensor,
    logits: Tensor,
    targets: Tensor,
    inv_temperature: float,
    queue: Queue,
    /,
) -> None: ...
def linear(
    out: Tensor,
    x: Tensor,
    weights: tuple[Tensor | tuple[Any, ...] | None, ...],
    biases: tuple[Tensor | None, ...],
    kind: int,
    scratch: Tensor,
    queue: Queue,
    tiling: tuple[int, ...] | None = None,
    fusion: tuple[Tensor | float | None, ...] | None = None,
    /,
) -> None:
    """`fusion` is (x_squares, their parts, eps, gained, gain, squares, tile_sums, inv_temperature)."""

def tilings(
    x: Tensor, weights: tuple[Tensor | tuple[Any, ...] | None, ...], kind: int, queue: Queue, /
) -> list[tuple[int, ...]]:
    """Each is (route, rows, columns, splits, stages)."""

def row_bucket(rows: int, /) -> int: ...

MAX_WIDTH: int
MOST_ADAPTERS: int
WIDTH_STEP: int
PAGE_TOKENS: int
TILING_EDITION: int

class UnsupportedError(ValueError): ...

@final
class Sequence: ...

@final
class PagePool:
    def __new__(cls, pages: int, /) -> PagePool: ...
    @property
    def free_pages(self) -> int: ...
    def open(self, prompt: Sequence | None, /) -> Sequence: ...
    def extend(self, sequence: Sequence, tokens: int, /) -> None: ...
    def length(self, sequence: Sequence, /) -> int: ...
    def slots(self, sequence: Sequence, start: int, /) -> bytearray: ...
    def release(self, sequence: Sequence, /) -> None: ...

@final
class DecodeStep:
    def __new__(
        cls,
        pool: PagePool,
        sequences: tuple[Sequence, ...],
        arena: Tensor,
        q_heads: int,
        allocate: Callable[[int], Tensor],
        queue: Queue,
        /,
    ) -> DecodeStep: ...
    def attend(
        self,
        out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        arena: Tensor,
        layer: int,
        q_gain: Tensor | None,
        k_gain: Tensor | None,
        inv_freq: Tensor | None,
        eps: float,
        rope_scale: float,
        scale: float,
        queue: Queue,
        window: int = 0,
        /,
    ) -> None: ...

GPU_DELTA_DIM: int  # the one size of gated delta head that a GPU decodes
HELD_UPDATES: int
HEAD_ROWS: int  # rows of logits that a step holds at once
SUM_TILE: int  # logits that share a partial sum

RETURN_SOON: int
STOP_NOW: int

@final
class Engine:
    def __new__(
        cls,
        keeps: bool,
        most_rows: int,
        cache_bytes: int,
        cache_fixed: bool,
        allocate: Callable[[int], Tensor | None],
        /,
    ) -> Self: ...
    @property
    def busy_pages(self) -> int: ...
    def load(self, weights: tuple[Any, ...], tuned: Tensor, queue: Queue, /) -> None: ...
    def submit(self, request: tuple[Any, ...], queue: Queue, /) -> int: ...
    def run(
        self,
        signal: Tensor,
        look: Callable[[], object] | None,
        observer: Callable[[str | None, str | None, int, int, int], object] | None,
        queue: Queue,
        /,
    ) -> list[tuple[int, tuple[Any, ...] | Exception]]: ...
    def cancel(self, ticket: int, /) -> None: ...
    def progress(self, ticket: int, /) -> int: ...
    def close(self) -> None: ...

def fingerprint(tensors: tuple[Tensor, ...], allocate: Callable[[int], Tensor], queue: Queue, /) -> tuple[int, int]: ...
def packed_ids(ids: object, /) -> NDArray[np.int32] | None: ...
def backends() -> tuple[str, ...]: ...
def describe(backend: str, device: int, queue: Queue, /) -> str: ...
