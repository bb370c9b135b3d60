"""bitsandbytes' 4-bit layers, read without importing it."""

from typing import Any

from grpokern._libraries.torch import defined_in

_SOURCE = "bitsandbytes.nn.modules"
MAY_REPACK = "support_avx512bf16_for_cpu"  # a layer's switch: see `is_repacked`


def is_linear_4bit(module: Any) -> bool:
    kind = type(module)
    return kind.__module__ == _SOURCE and kind.__name__ in ("Linear4bit", "LinearNF4", "LinearFP4")


def is_stock_4bit(module: Any) -> bool:
    return defined_in(type(module).forward) == _SOURCE


def state_of(module: Any) -> Any:
    """None until the layer has been moved to a device, which is when it is quantised."""
    return getattr(module.weight, "quant_state", None) or module.quant_state


def compute_dtype(module: Any) -> Any:
    """`bnb_4bit_compute_dtype`, unless that is fp32, as it is by default: then what the weight was quantised from."""
    asked = module.compute_dtype
    return asked if asked is not None and asked.itemsize == 2 else state_of(module).dtype


def compute_in(module: Any, dtype: Any) -> None:
    """As if it had been quantised from `dtype`, and for it."""
    module.compute_dtype = state_of(module).dtype = dtype


def is_repacked(state: Any) -> bool:
    """On a processor with AVX-512 BF16, its own forward in eval mode reorders the codes, and is then inexact."""
    return bool(getattr(state, "packing_format_for_cpu", False))
