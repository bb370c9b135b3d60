"""Routes the attention of layers that run on their own modules to DualKV, for calls that carry a layout.

The choice travels with the call as a keyword, and neither the model nor its config is changed. Gradient
checkpointing replays a layer with its keywords, so backward takes the path that forward took, whatever
ran in between. Calls with no layout get the implementation that the model was configured with.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from _grpokern import UnsupportedError
from grpokern._libraries.torch import unwrap
from grpokern._libraries.transformers import REGISTRY, share_registrations, source_of
from grpokern._models.description import Description
from grpokern.ops._dualkv import Layout, dualkv_attention

Layouts = dict[int | None, Layout]  # of one packed batch, by window


def check_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda" and dtype == torch.float32:
        raise UnsupportedError(
            "model: its weights are float32, and attention on a GPU takes bfloat16 or float16. "
            'Call score() under torch.autocast("cuda", torch.bfloat16)'
        )


class _Router(AttentionInterface):
    """Takes the place of the registry in one model family's source file."""

    def __init__(self, stock: AttentionInterface) -> None:
        super().__init__()
        self.stock = stock
        share_registrations(self, stock)

    def get_interface(self, attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        configured = self.stock.get_interface(attn_implementation, default)

        def attention(module: nn.Module, *args: Any, grpokern_layouts: Any = None, **kwargs: Any) -> Any:
            if grpokern_layouts is None:
                return configured(module, *args, **kwargs)
            # From [1, heads, tokens, head_dim]. squeeze, unlike indexing, has a backward that copies nothing.
            q, k, v = (x.squeeze(0).transpose(0, 1) for x in args[:3])
            q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))  # as from a sparse weight
            check_dtype(v.device, v.dtype)
            layout = grpokern_layouts[kwargs.get("sliding_window")]
            return dualkv_attention(q, k, v, layout, scale=kwargs.get("scaling")).unsqueeze(0), None

        return attention


def attention_sources(model: Description) -> list[dict[str, Any]]:
    """The globals in which the layers look up their attention function."""
    sources = []
    for kind in {type(unwrap(attention.block.module)) for attention in model.attentions}:
        sources.append(source_of(kind))
        if not isinstance(sources[-1].get(REGISTRY), AttentionInterface):
            raise UnsupportedError(f"model: {kind.__name__} does not use transformers' AttentionInterface")
    return sources


def route_attention(model: Description) -> None:
    """From now on, its attention modules follow the keyword `grpokern_layouts`."""
    for source in attention_sources(model):
        if not isinstance(registry := source[REGISTRY], _Router):
            source[REGISTRY] = _Router(registry)
