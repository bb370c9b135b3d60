"""Where stored pickles look for `Config`."""

from grpokern.training._config import Config

__all__ = ["Config"]
