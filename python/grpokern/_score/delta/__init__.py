"""The parts of a gated delta layer that carry state along a row, on tokens packed as a forest of segments."""

from grpokern._score.delta.convolution import convolve
from grpokern._score.delta.levels import Levels
from grpokern._score.delta.rule import delta_rule, why_plain

__all__ = ["Levels", "convolve", "delta_rule", "why_plain"]
