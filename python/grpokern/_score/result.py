"""What `score` returns."""

from dataclasses import dataclass

from torch import Tensor

from grpokern._base.public import public


@public("grpokern")
@dataclass(frozen=True)
class Scores:
    """Tensors `[rows, longest completion]`, zero past a row's end. The last three have a third dimension, k."""

    logprobs: Tensor
    entropy: Tensor | None
    mask: Tensor
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    candidate_logprobs: Tensor | None = None
