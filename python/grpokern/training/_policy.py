"""The model that a run trains, and the frozen one that a KL term compares it with."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from grpokern._models.decoder import find_decoder
from grpokern._models.loading import load_model
from grpokern._models.update import checkpoint_layers, frozen_copy
from grpokern.training._config import Config

Reference = Callable[[], AbstractContextManager[Any]]  # gives the starting model, for the length of a `with`


def load_policy(config: Config, device: torch.device) -> Any:
    """Weights that are trained are fp32: bf16 ones would round most updates of size 1e-6 away."""
    if config.lora_rank and importlib.util.find_spec("peft") is None:
        raise ValueError("lora_rank needs PEFT: pip install peft")
    frozen_on_gpu = config.lora_rank and device.type == "cuda"  # which computes in bf16 anyway
    model = load_model(config.model, dtype=torch.bfloat16 if frozen_on_gpu else torch.float32, device=device)
    if hasattr(model, "peft_config"):
        raise ValueError(f"model {config.model} is an adapter: merge it first, or use the model folder of its run")
    return model


def make_trainable(model: Any, config: Config) -> tuple[Any, Reference | None]:
    # Evaluation mode turns dropout off, so that the policy which is trained is the one which was sampled.
    find_decoder(model.eval())
    reference: Reference | None = None
    if config.lora_rank:
        model = _with_lora(model, config)
        reference = partial(_without_lora, model) if config.kl_coef else None
    elif config.kl_coef:
        reference = partial(nullcontext, frozen_copy(model))
    if config.gradient_checkpointing or config.offload_checkpoints:
        checkpoint_layers(model, offload=config.offload_checkpoints)
    return model, reference


def _with_lora(model: Any, config: Config) -> Any:
    import peft

    settings: dict[str, Any] = {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": "all-linear"}
    with torch.random.fork_rng(devices=[]):  # the same adapters on every rank
        torch.default_generator.manual_seed(config.seed % (1 << 64))
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    if Path(config.model).is_dir():  # so that the saved adapter opens from any working directory
        model.active_peft_config.base_model_name_or_path = str(Path(config.model).resolve())
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):  # to fp32, which autocast would undo
            module.cast_input_dtype_enabled = False
    return model.eval()


@contextmanager
def _without_lora(model: Any) -> Iterator[Any]:
    with model.disable_adapter():
        yield model


def merged(config: Config, adapters: dict[str, torch.Tensor]) -> Any:
    """The starting model with these adapters added in, on the CPU: the live one may have been rounded to bf16."""
    model = _with_lora(load_model(config.model, dtype=torch.float32, device="cpu"), config)
    model.load_state_dict(model.state_dict() | adapters)
    return model.merge_and_unload()
