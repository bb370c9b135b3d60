"""The gated delta rule on a forest, level by level: each segment starts from its parent's last state."""

import torch
from torch import Tensor

from grpokern._libraries import fla
from grpokern._score.delta import plain
from grpokern._score.delta.levels import Levels


def why_plain(device: torch.device | str) -> str | None:
    """Why flash-linear-attention's kernels won't be used on `device`, or None if they will."""
    device = torch.device(device)
    return fla.why_unusable(device) if device.type == "cuda" else "flash-linear-attention needs a CUDA device"


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, levels: Levels) -> Tensor:
    """Takes `q` and `k` [T, Hk, Dk], `v` [T, Hv, Dv], and the log decay `g` and `beta` [T, Hv]. Returns as `v`.

    `q` and `k` are scaled to length 1, and `q` then by Dk ** -0.5. A key head serves Hv / Hk value heads that lie side
    by side. States are fp32.
    """
    levels.check(q=q, k=k, v=v, g=g, beta=beta)
    if not levels.tokens:
        return v.clone()
    fused = why_plain(v.device) is None and fla.takes(k, v)
    sizes = [level.tokens for level in levels.each]
    qs, ks, vs, gs, betas = (levels.by_level.there(x).split(sizes) for x in (q, k, v, g, beta))
    outputs = []
    state: Tensor | None = None
    with torch.autocast(v.device.type, enabled=False):
        for level, q, k, v, g, beta in zip(levels.each, qs, ks, vs, gs, betas, strict=True):
            if level.inherit is not None and state is not None:
                state = level.inherit(state)
            keep_state = level is not levels.each[-1]
            if fused:
                out, state = fla.delta_rule(q, k, v, g, beta, state, level.sequences, keep_state)
            else:
                out, state = plain.run_level(q, k, v, g, beta, state, level, keep_state)
            outputs.append(out)
    return levels.by_level.back(torch.cat(outputs))
