"""Models and tokenizers from a hub id or a folder."""

import importlib.util
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.peft_utils import find_adapter_config_file

import _grpokern
from grpokern._base.device import try_gpu
from grpokern._libraries import bitsandbytes

_chosen_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


def find_device(name: str | None = None) -> torch.device:
    """By default the GPU if torch has one. If we can't use that, `load_model` says so: nothing falls back unasked."""
    device, gpus = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu")), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise ValueError(f"device is {name}, but torch sees {gpus} GPUs")
    return device


@contextmanager
def loading_on(device: torch.device) -> Iterator[None]:
    """Inside, `generate` loads a model that is given by name on this device."""
    outer = _chosen_device.set(device)
    try:
        yield
    finally:
        _chosen_device.reset(outer)


def auto_class(model_type: str, *, whole: bool = False) -> Any:
    """Some models that take images also have a class for text alone, which drops the vision weights. Not if `whole`."""
    has_text_class = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_image_class = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if has_image_class and (whole or not has_text_class) else AutoModelForCausalLM


def _settings(name: str | os.PathLike[str]) -> dict[str, Any]:
    """An adapter has its base model's."""
    settings, _ = PreTrainedConfig.get_config_dict(name)
    if not settings and (adapter := find_adapter_config_file(os.fspath(name))):
        settings, _ = PreTrainedConfig.get_config_dict(
            json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
        )
    return dict(settings)


def _model_type(name: str | os.PathLike[str]) -> str:
    return str(_settings(name).get("model_type"))


def takes_images(name: str | os.PathLike[str]) -> bool:
    """Of a checkpoint, whichever class loads it."""
    return _model_type(name) in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None,
    device: torch.device | str | None = None,
    whole: bool = False,
    in_4bit: bool = False,
) -> PreTrainedModel:
    """`dtype=None` keeps the checkpoint's. A model that is to be saved must be loaded `whole`.

    `in_4bit` quantises a checkpoint that is not quantised already.
    """
    device = torch.device(device or _chosen_device.get() or find_device())
    if device.type == "cuda":
        try:
            try_gpu(torch.cuda.current_device() if device.index is None else device.index)
        except _grpokern.UnsupportedError as error:
            raise _grpokern.UnsupportedError(
                f'{error}. To use the CPU, pass --device cpu or set CUDA_VISIBLE_DEVICES=""'
            ) from error
    options: dict[str, Any] = {"dtype": dtype or "auto"}
    stored = _settings(name).get("quantization_config")
    if in_4bit and not stored:
        if importlib.util.find_spec("bitsandbytes") is None:
            raise ValueError("load_in_4bit needs bitsandbytes: pip install bitsandbytes")
        settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
        named: dict[str, Any] = {f"bnb_4bit_{key}": value for key, value in settings.items()}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **named)
    if in_4bit or stored:
        options["device_map"] = {"": device}  # each matrix goes there by itself
    model: PreTrainedModel = auto_class(_model_type(name), whole=whole).from_pretrained(name, **options)
    torch.nn.Module.to(model, device)
    if layers := list(filter(bitsandbytes.is_linear_4bit, model.modules())):
        _ready_4bit(model, layers, dtype)
    if in_4bit and 2 * stacked_weights(model) > sum(weight.numel() for weight in model.parameters()):
        warnings.warn("load_in_4bit saves little here: bitsandbytes does not quantise stacked experts", stacklevel=2)
    return model


def _ready_4bit(model: PreTrainedModel, layers: list[torch.nn.Module], dtype: torch.dtype | None) -> None:
    """transformers gives only some weights of a checkpoint that is stored in 4 bits the dtype that was asked for."""
    for layer in layers:
        setattr(layer, bitsandbytes.MAY_REPACK, False)
    if dtype is None:
        return
    for layer in layers:
        bitsandbytes.compute_in(layer, dtype)
    for weight in set(model.parameters()) - {layer.weight for layer in layers}:
        if weight.ndim > 1 or weight.dtype != torch.float32:  # a family may keep gains and rates wide
            weight.data = weight.data.to(dtype)


def stacked_weights(model: torch.nn.Module) -> int:
    """How many are in tensors that hold a matrix for each expert, but for a few in convolutions."""
    return sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    return tokenizer


def has_tokenizer(name: str | os.PathLike[str]) -> bool:
    return bool(get_tokenizer_config(name))
