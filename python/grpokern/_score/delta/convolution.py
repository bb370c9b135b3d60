"""The depthwise causal convolution along each token's own path."""

import torch.nn.functional as F
from torch import Tensor

from grpokern._score.delta.levels import Levels


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, levels: Levels) -> Tensor:
    """SiLU of the convolution of `x` [T, C] with `weight` [C, W], whose last tap is the token's own.

    As in transformers, it is computed in the dtype of autocast, or else of `weight`, and returned in that of `x`.
    """
    levels.check(x=x)
    if not levels.tokens:
        return x.clone()
    channels, width = weight.shape
    context = levels.with_context(width - 1)
    spread = context.there(x).to(weight.dtype)
    mixed = F.conv1d(spread.T[None], weight[:, None], bias, groups=channels).squeeze(0)
    return F.silu(context.back(mixed.T.contiguous())).to(x.dtype)
