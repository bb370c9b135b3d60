"""Readies any causal LM for the update, and estimates the memory that a pass over it takes."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from _grpokern import UnsupportedError
from grpokern._models.decoder import inner_model
from grpokern.training._fallback.model import autocast, vocab_of

# Bytes for each token. They are rough: a pass that runs out of memory is made again, smaller.
_LAYER_BYTES = 80  # for each unit of the width
_LOGIT_BYTES = 10  # for each id: the logits, and their gradient in rows and then whole
_ROUNDING = 1e-5  # relative: what may be left of terms that cancel


def check_trainable(model: Any, reason: str) -> None:
    """Of a model that the engine refuses for `reason`."""
    name = type(model).__name__
    if getattr(model, "is_quantized", False):
        raise UnsupportedError(
            f"model: this {name} is quantised, and can't be trained: use its unquantised checkpoint, without "
            f"load_in_4bit. The engine refuses it: {reason}"
        )
    if not _is_causal(model):
        raise UnsupportedError(f"model: this {name} is not causal: its logits may depend on later tokens")


def _is_causal(model: Any) -> bool:
    """Whether later tokens give the first logits no gradient. transformers loads some encoders as causal LMs."""
    nudges: list[Tensor] = []

    def nudge(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    ids = torch.arange(4, 8, device=model.device)[None] % vocab_of(model)  # past the usual padding ids
    forward = partial(model, input_ids=ids, use_cache=False, return_dict=True)
    with model.get_input_embeddings().register_forward_hook(nudge), torch.enable_grad(), autocast(model):
        first = forward().logits[0, 0].max()
    with torch.no_grad():
        forward()  # some models keep their last state, and can't be copied while that has a graph
    if not nudges or nudges[0].shape[:-1].numel() != ids.numel():
        return False  # it makes an input of its own from the row
    (gradient,) = torch.autograd.grad(first, nudges[0])
    sizes = gradient.reshape(ids.numel(), -1).float().norm(dim=1)
    return not sizes[1:].max() > _ROUNDING * sizes[0]


def checkpoint_layers(model: Any, *, offload: bool) -> None:
    """transformers checkpoints only layers in training mode, in which some apply dropout."""
    if not (layers := _layers(model)):
        name = type(inner_model(model)).__name__
        raise UnsupportedError(f"gradient_checkpointing: transformers marks no layers of {name} for it")
    for layer in layers:
        vars(layer)["forward"] = partial(_checkpointed, layer.forward, offload and model.device.type == "cuda")


def _checkpointed(forward: Callable[..., Any], offload: bool, /, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offload else nullcontext():
        return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def _layers(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def pass_bytes(model: Any, *, checkpointed: bool) -> tuple[int, int]:
    """The bytes that a pass on a GPU adds whatever its size, and for each of its tokens."""
    width, layers = model.get_input_embeddings().weight.shape[1], max(1, len(_layers(model)))
    kept = 4 * layers + _LAYER_BYTES if checkpointed else _LAYER_BYTES * layers
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    # A gradient and a 16-bit copy of each.
    return 6 * trained, (kept + _LAYER_BYTES) * width + _LOGIT_BYTES * vocab_of(model)
