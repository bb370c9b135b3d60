"""The attention kernels, on their own."""

from grpokern.ops._cache import decode_attention
from grpokern.ops._dualkv import Layout, dualkv_attention

__all__ = ["Layout", "decode_attention", "dualkv_attention"]
