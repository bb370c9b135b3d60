"""Models and tokenizers from a hub id or a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config

import _grpokern
from grpokern._base.device import try_gpu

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


def load_model(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None, device: torch.device | str | None = None
) -> PreTrainedModel:
    """`dtype=None` keeps the checkpoint's."""
    device = torch.device(device or _chosen_device.get() or find_device())
    if device.type == "cuda":
        try:
            try_gpu(torch.cuda.current_device() if device.index is None else device.index)
        except _grpokern.UnsupportedError as error:
            raise _grpokern.UnsupportedError(
                f'{error}. To use the CPU, pass --device cpu or set CUDA_VISIBLE_DEVICES=""'
            ) from error
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto")
    torch.nn.Module.to(model, device)
    return model


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    return tokenizer


def has_tokenizer(name: str | os.PathLike[str]) -> bool:
    return bool(get_tokenizer_config(name))
