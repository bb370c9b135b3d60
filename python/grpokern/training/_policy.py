"""The model that a run trains, and the frozen one that a KL term compares it with."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from grpokern._libraries.bitsandbytes import is_linear_4bit
from grpokern._models.decoder import find_decoder
from grpokern._models.description import is_multimodal
from grpokern._models.loading import load_model, stacked_weights
from grpokern._models.update import checkpoint_layers, compile_layers, frozen_copy
from grpokern.training._config import Config
from grpokern.training._fallback import update as stock
from grpokern.training._fallback.choice import has_fallen_back

Reference = Callable[[], AbstractContextManager[Any]]  # gives the starting model, for the length of a `with`


def load_policy(config: Config, device: torch.device) -> Any:
    """Weights that are trained are fp32: bf16 ones would round most updates of size 1e-6 away."""
    if config.lora_rank and importlib.util.find_spec("peft") is None:
        raise ValueError("lora_rank needs PEFT: pip install peft")
    frozen_on_gpu = config.lora_rank and device.type == "cuda"  # which computes in bf16 anyway
    model = load_model(
        config.model,
        dtype=torch.bfloat16 if frozen_on_gpu else torch.float32,
        device=device,
        whole=True,
        in_4bit=config.load_in_4bit,
    )
    if hasattr(model, "peft_config"):
        raise ValueError(f"model {config.model} is an adapter: merge it first, or use the model folder of its run")
    return model


def make_trainable(model: Any, config: Config) -> tuple[Any, Reference | None]:
    # Evaluation mode turns dropout off, so that the policy which is trained is the one which was sampled.
    if not (fallen := has_fallen_back(model.eval())):
        find_decoder(model)
    if getattr(model, "is_quantized", False) and not config.lora_rank:
        raise ValueError(f"model {config.model} is quantised, so it needs a lora_rank")
    # Text gives a vision tower no gradient, but ranks would fill in zeros, and weight decay would then shrink it.
    for parameter in set(model.parameters()) - set(_language_parts(model).parameters()):
        parameter.requires_grad_(False)
    reference: Reference | None = None
    if config.lora_rank:
        model = _with_lora(model, config)
        reference = partial(_without_lora, model) if config.kl_coef else None
    elif config.kl_coef:
        reference = partial(nullcontext, copy.deepcopy(model).requires_grad_(False) if fallen else frozen_copy(model))
    if config.gradient_checkpointing or config.offload_checkpoints:
        (stock.checkpoint_layers if fallen else checkpoint_layers)(model, offload=config.offload_checkpoints)
    if config.compile and not fallen:
        compile_layers(model)
    return model, reference


def _language_parts(model: Any) -> nn.Module:
    """Of a model that also takes images or sound, its decoder and its head."""
    if not is_multimodal(model):
        return cast(nn.Module, model)
    return nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])


def _lora_targets(model: Any) -> dict[str, nn.Module]:
    """The language model's linear layers, without its head. Experts that are stored in one tensor are not such."""
    inside = set(_language_parts(model).modules()) - {model.get_output_embeddings()}
    # A Mamba block's kernels read these weights directly, and would skip their adapters.
    mambas = [block for block in inside if hasattr(block, "A_log") and hasattr(block, "D")]
    inside -= {getattr(block, name, None) for block in mambas for name in ("out_proj", "dt_proj")}
    return {name: m for name, m in model.named_modules() if m in inside and _is_linear(m)}


def _is_linear(module: nn.Module) -> bool:
    """Some routers and grouped layers subclass Linear, and compute something else."""
    kind = type(module)
    return (
        kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear" or is_linear_4bit(module)
    )


def _with_lora(model: Any, config: Config) -> Any:
    import peft

    targets = _lora_targets(model)
    settings: dict[str, Any] = {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": list(targets)}
    settings["fan_in_fan_out"] = all(isinstance(target, Conv1D) for target in targets.values())  # as GPT-2 has them
    with torch.random.fork_rng(devices=[]):  # the same adapters on every rank
        torch.default_generator.manual_seed(config.seed % (1 << 64))
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    adapted = {part.get_base_layer() for part in model.modules() if isinstance(part, peft.tuners.lora.LoraLayer)}
    if adapted != set(targets.values()):  # older releases take a dense MLP's names for the stacked experts'
        raise ValueError(
            f"lora_rank: PEFT {peft.__version__} adapts the wrong weights of this model. Use 0.22 or later"
        )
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


def why_not_merged(model: Any) -> str | None:
    """The system would kill a process that tried, before the run's last evaluation."""
    weights = sum(weight.numel() for weight in model.parameters())
    needed = 4 * weights + 6 * stacked_weights(model)  # loading joins the experts and saving parts them, by copies
    if needed <= (free := psutil.virtual_memory().available + psutil.swap_memory().free):
        return None
    return f"merging the adapters takes about {needed / 1e9:.3g} GB of host memory, and {free / 1e9:.3g} GB are free"


def merged(config: Config, adapters: dict[str, torch.Tensor]) -> Any:
    """The starting model with these adapters added in, on the CPU: the live one may have been rounded to bf16."""
    model = _with_lora(load_model(config.model, dtype=torch.float32, device="cpu", whole=True), config)
    model.load_state_dict(model.state_dict() | adapters)
    return model.merge_and_unload()
