"""Where stored pickles look for `Layout`."""

from grpokern.ops import Layout

__all__ = ["Layout"]
