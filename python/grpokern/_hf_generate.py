"""Where stored pickles look for `PatchedGenerate`."""

from grpokern._patch.generate import PatchedGenerate

__all__ = ["PatchedGenerate"]
