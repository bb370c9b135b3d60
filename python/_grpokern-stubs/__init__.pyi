"""The C extension. It is internal: programs use `grpokern`."""

from typing import Any, Protocol, TypeAlias, final

class Tensor(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> Any: ...

Queue: TypeAlias = tuple[int, int]  # (CUDA stream, CPU threads)

@final
class Segments:
    """A checked DualKV layout."""

    def __new__(cls, lengths: list[int], parents: list[int], /) -> Segments: ...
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
