"""What `score` returns."""

from dataclasses import dataclass

from torch import Tensor

from grpokern._base.public import public


@public("grpokern")
@dataclass(frozen=True)
class Scores:
    """Tensors `[rows, longest completion]`, zero past a row's end. The top and the candidates add a dimension, k."""

    logprobs: Tensor
    entropy: Tensor | None
    mask: Tensor
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    candidate_logprobs: Tensor | None = None
    tokens: int = 0  # in the packed batch, where a prefix that rows share counts once
    aux_loss: Tensor | None = None  # the router's, one number
