"""Models and tokenizers from a hub id or a folder."""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import _grpokern


def default_device() -> torch.device:
    """The GPU if torch has one. A build without CUDA then refuses it aloud, and never falls back unasked."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None, device: torch.device | str | None = None
) -> PreTrainedModel:
    """`dtype=None` keeps the checkpoint's."""
    device = torch.device(device or default_device())
    if device.type == "cuda" and "cuda" not in _grpokern.backends():
        raise _grpokern.UnsupportedError(
            "there is a GPU, but grpokern was built without CUDA: reinstall it with GRPOKERN_CUDA=1, "
            'or set CUDA_VISIBLE_DEVICES="" to use the CPU'
        )
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto")
    torch.nn.Module.to(model, device)
    return model


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    return tokenizer
