"""`score`: packing, the layers and the head."""

from grpokern._score.result import Scores

__all__ = ["Scores"]  # stored pickles look for it here
