"""What `score` returns."""

from dataclasses import dataclass

from torch import Tensor

from grpokern._base.public import public


@public("grpokern")
@dataclass(frozen=True)
class Scores:
    """Tensors `[rows, longest completion]`, zero past a row's end."""

    logprobs: Tensor
    entropy: Tensor | None
    mask: Tensor
