"""`generate` and `Engine`, and the calls of the C engine."""

from grpokern._rollout.result import Rollout, Stats

__all__ = ["Rollout", "Stats"]  # stored pickles look for them here
