"""A recurrent layer's mixer, put together from the model's own modules and the rule over the tree."""

from torch import Tensor
from torch.nn.functional import softplus

from grpokern._libraries.torch import member
from grpokern._models.description import Delta
from grpokern._score.delta import Levels, convolve, delta_rule


def mix(delta: Delta, levels: Levels, x: Tensor) -> Tensor:
    """From [1, tokens, width] to the same."""
    module, size = delta.block.module, delta.head_dim
    qkv, z, b, a = (linear.module(x).squeeze(0) for linear in delta.block.inputs)
    qkv = convolve(qkv, member(delta.convolution, "weight").squeeze(1), None, levels)
    q, k, v = qkv.unflatten(1, (-1, size)).split([delta.key_heads, delta.key_heads, delta.value_heads], 1)
    log_decay = -member(module, delta.log_rate).float().exp() * softplus(a.float() + member(module, delta.step_bias))
    out = delta.norm.module(delta_rule(q, k, v, log_decay, b.sigmoid(), levels).reshape(-1, size), z.reshape(-1, size))
    mixed: Tensor = delta.block.output.module(out.reshape(1, len(z), -1))
    return mixed
