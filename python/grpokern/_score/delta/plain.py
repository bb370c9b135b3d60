"""The gated delta rule on one level, in torch's own operations.

Token t turns the state S [Dk, Dv] into a S + k u', where a = exp(g) and u = beta (v - a S' k), and then reads S' q.
In a chunk, each u is linear in those before it, so one triangular inverse gives them all from the chunk's first
state. All that needs no state is computed for the whole level at once, and a loop carries the states across chunks.
"""

import torch
from torch import Tensor

from grpokern._score.delta.levels import Level

NORM_EPS = 1e-6
# A decay below exp of this, 9e-14, counts as 0. Its products would be denormal numbers, on which a CPU is slow.
FORGOTTEN = -30.0


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(min=FORGOTTEN).exp() * (logs > FORGOTTEN)


def run_level(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, level: Level, keep_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs and, with `keep_state`, each segment's last state [segments, Hv, Dk, Dv]."""
    width, counts, padding = level.chunks
    dtype, key_heads, key_size = v.dtype, *k.shape[1:]
    wide = torch.promote_types(dtype, torch.float32)

    def cut(x: Tensor) -> Tensor:
        """To [chunks, Hk, heads for each key head, width, size]. Padding has g = beta = 0, so it changes no state."""
        x = padding.there(x).unflatten(0, (-1, width)).unflatten(2, (key_heads, -1))
        return x.movedim(1, 3).contiguous().to(wide)

    q, k, v, g, beta = _unit(cut(q)) * key_size**-0.5, _unit(cut(k)), cut(v), cut(g[..., None]), cut(beta[..., None])
    # Running sums are products with a triangle of ones, since torch 2.11 promises no deterministic cumsum on CUDA.
    summing = v.new_ones(width, width).tril()
    g = g.clamp(min=2 * FORGOTTEN)  # or -inf would meet the triangle's zeros
    # [i, j] is the decay after token j up to token i. A difference of running sums would lose a weak decay that
    # follows strong ones.
    between = _decay(summing @ (g * summing.tril(-1))) * summing
    since_start = _decay(summing @ g)
    # The decays along any chain of tokens from j to i have the same product, so they factor out of the inverse.
    identity = torch.eye(width, dtype=wide, device=v.device)
    inverse = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True)
    writes = inverse * between * beta.mT
    reads = (q @ k.mT) * between
    until_end = between[..., -1, :, None]

    if state is not None:
        state = state.unflatten(1, (key_heads, -1))
    outputs, last_states = [], []
    # One split for each tensor: the backward of a slice for each step would fill a whole tensor every time.
    steps = zip(*(x.split(counts) for x in (q, k, v, since_start, until_end, writes, reads)), strict=True)
    for (q, k, v, since_start, until_end, writes, reads), running in zip(steps, [*counts[1:], 0], strict=True):
        if state is None:
            u = writes @ v
            outputs.append(reads @ u)
        else:
            u = writes @ (v - since_start * (k @ state))
            outputs.append(torch.addcmul(reads @ u, since_start, q @ state))
        if not running and not keep_state:
            break
        written = k.mT @ (until_end * u)
        state = written if state is None else torch.addcmul(written, since_start[..., -1:, :], state)
        if running < len(state):
            state, ended = state.split([running, len(state) - running])
            last_states.append(ended)
    out = padding.back(torch.cat(outputs).to(dtype).movedim(3, 1).flatten(2, 3).flatten(0, 1))
    return out, torch.cat(last_states[::-1]).flatten(1, 2) if keep_state else None
