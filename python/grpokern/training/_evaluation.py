"""Estimates from rewarded samples. Problems are the independent units, however many samples each has."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpokern.training._batch import Batch, describe

Z = NormalDist().inv_cdf(0.975)  # for 95% intervals


def mean_reward(batch: Batch) -> dict[str, Any]:
    """Problems to which no reward applied are left out."""
    means = batch.rewards.nanmean(1).numpy()
    means = means[~np.isnan(means)]
    mean, stderr = (float(means.mean()), _stderr(means)) if means.size else (math.nan, math.nan)
    counts = {"problems": means.size, "samples": batch.rewards.shape[1]}
    return {**describe(batch), "reward": mean, "reward_stderr": stderr, **counts}


def pass_at(k: int, rewards: NDArray[np.float64]) -> dict[str, float]:
    """The chance that one of `k` samples of a problem earns a reward of at least 1, with a 95% interval.

    `rewards` is [problems, samples]. A problem's estimate is the share of its subsets of `k` samples that hold a
    right one, which is unbiased (Chen et al., 2021). Samples that no reward applied to are left out.
    """
    graded, right = (~np.isnan(rewards)).sum(1).tolist(), (rewards >= 1).sum(1).tolist()
    chances = [1 - math.comb(n - c, k) / math.comb(n, k) for n, c in zip(graded, right, strict=True) if n >= k]
    if not chances:
        return dict.fromkeys(("value", "low", "high"), math.nan)
    value, variance = float(np.mean(chances)), _stderr(np.array(chances)) ** 2
    # Wilson's interval, for the number of coin tosses that would have this variance. That is at least one for each
    # problem, and at most one for each of its disjoint sets of k samples.
    tosses = value * (1 - value) / variance if variance > 1e-20 else 0
    tosses = min(max(tosses, len(chances)), sum(n // k for n in graded))
    centre = (value * tosses + Z**2 / 2) / (tosses + Z**2)
    margin = Z * math.sqrt(value * (1 - value) * tosses + Z**2 / 4) / (tosses + Z**2)
    return {"value": value, "low": max(0.0, min(centre - margin, value)), "high": min(1.0, max(centre + margin, value))}


def _stderr(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=min(1, values.size - 1))) / math.sqrt(values.size)
