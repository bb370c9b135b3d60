"""What `grpokern profile` runs, and the report that comes of it."""

import random
from typing import Any, TypedDict

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpokern._config import Config
from grpokern._loading import default_device, load_model
from grpokern._profile_advice import on_decode
from grpokern._profile_decode import Decode, DecodeProfiler
from grpokern._profile_device import describe


class Report(TypedDict):
    model: str
    device: str
    decode: Decode
    advice: list[str]


def profile(config: Config, prompt_length: int, *, random_weights: bool, sampling: dict[str, Any]) -> Report:
    assert config.max_new_tokens is not None
    device = torch.device(config.device or default_device())
    model = _model(config.model, device, torch.bfloat16 if device.type == "cuda" else torch.float32, random_weights)
    rng, tokens = random.Random(config.seed), range(model.config.vocab_size)
    prompts = [rng.choices(tokens, k=prompt_length) for _ in range(config.prompts_per_step)]
    decode = DecodeProfiler(
        model, prompts, config.group_size, config.max_new_tokens, temperature=config.temperature, **sampling
    ).finish()
    return Report(model=config.model, device=describe(model.device), decode=decode, advice=list(on_decode(decode)))


def _model(name: str, device: torch.device, dtype: torch.dtype, random_weights: bool) -> Any:
    if not random_weights:
        return load_model(name, dtype=dtype, device=device)
    settings = AutoConfig.from_pretrained(name)
    with device:
        return AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
