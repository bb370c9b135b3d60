"""Finds the decoder in a wrapped model and describes it, or refuses one whose maths we don't implement."""

from typing import Any

import torch
from torch import nn

import _grpokern
from _grpokern import UnsupportedError
from grpokern._libraries.peft import base_model
from grpokern._libraries.torch import unwrap, unwrap_whole
from grpokern._models.description import Description, text_config
from grpokern._models.families import FAMILIES
from grpokern._models.positions import table_of


def inner_model(model: Any) -> Any:
    """The HF model inside a PEFT, DDP or compiled model.

    Not inside a checkpointing wrapper, which would replay the head without score().
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Hugging Face or PEFT model, got {type(model).__name__}")
    return unwrap_whole(base_model(unwrap_whole(model)))


def find_decoder(model: Any) -> Any:
    """`inner_model`, if it is a language model of a family that we know."""
    outer, model = model, inner_model(model)
    peft = getattr(unwrap_whole(outer), "active_peft_config", None)
    if peft is not None and peft.is_prompt_learning:
        raise UnsupportedError(f"model: PEFT's {peft.peft_type.value} is not supported")
    family = FAMILIES.get(getattr(text_config(model), "model_type", ""))
    if family is None or not any(cls.__name__ in family.decoders for cls in type(model).__mro__):
        supported = ", ".join(known.prefix for known in FAMILIES.values())
        raise UnsupportedError(
            f"model: {type(model).__name__} is not supported. The causal LMs of these are: {supported}"
        )
    return model


def describe(model: Any) -> Description:
    """As it is now. Nothing is kept, so that nothing goes stale."""
    decoder = find_decoder(model)
    config = text_config(decoder)
    family = FAMILIES[config.model_type]
    try:
        frame = family.frame(decoder)
        used = list(frame.layers)[: config.num_hidden_layers]
        return Description(decoder, family, frame, tuple(family.layer(unwrap(module)) for module in used))
    except AttributeError as error:
        raise UnsupportedError(f"model: its modules are not laid out as {family.prefix}'s are: {error}") from error


def check_device(device: torch.device, name: str) -> None:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"model: {name} is on the {device.type} device, and only cpu and cuda are supported")


def check_shapes(model: Description, device: torch.device) -> None:
    """For a forecast: those that a GPU's kernels would refuse when they are launched, head sizes apart."""
    if device.type != "cuda":
        return
    if sizes := {delta.head_dim for delta in model.deltas} - {_grpokern.GPU_DELTA_DIM}:
        raise UnsupportedError(f"model: gated delta heads of size {sizes.pop()} are not supported on a GPU")
    if widths := [inner for _, _, inner in (experts.shape for experts in model.mixtures) if inner % 8]:
        raise UnsupportedError(f"model: on a GPU an expert's width must be a multiple of 8, and it is {widths[0]}")
    for table in filter(None, (table_of(model, attention) for attention in model.attentions)):
        if (rotated := 2 * len(table.inv_freq)) % 16:
            raise UnsupportedError(f"model: RoPE over {rotated} elements of a head is not supported on a GPU")
