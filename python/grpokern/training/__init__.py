"""What a training loop is made of."""

from grpokern.training._config import Config

__all__ = ["Config"]
