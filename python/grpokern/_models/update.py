"""Readies a model for the update, and estimates the memory that a pass over it takes."""

import copy
from typing import Any

import torch
from torch import nn

from grpokern._libraries.transformers import offloads_checkpoints
from grpokern._models.decoder import describe
from grpokern._models.description import Delta, Experts, Layer

_HEAD_BYTES = 512 << 20  # a chunk of logits


def checkpoint_layers(model: Any, *, offload: bool) -> None:
    """Of a model in evaluation mode, which it stays in."""
    described = describe(model)
    decoder = described.decoder
    enable = getattr(decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable)  # renamed
    enable({"use_reentrant": False, "preserve_rng_state": False}, offload=offload)
    decoder.disable_input_require_grads()  # only the reentrant kind needs that
    for layer in described.layers:
        layer.module.training = True  # HF checkpoints no other layer. Its parts stay in evaluation mode


def compile_layers(model: Any) -> None:
    """For those that run on their own modules. They share one compiled graph, which serves every length."""
    options: dict[str, Any] = {
        "emulate_precision_casts": True,  # round where eager layers and a rollout do
        "triton.mix_order_reduction": False,  # it would compile again when a pass crosses a size threshold
    }
    for layer in describe(model).layers:
        layer.module.compile(dynamic=True, options=options)


def frozen_copy(model: Any) -> Any:
    frozen = copy.deepcopy(model).requires_grad_(False)
    if model.device.type == "cuda":
        for module in describe(frozen).frame.layers.modules():
            if isinstance(module, nn.Linear):
                module.to(torch.bfloat16)  # as autocast would in every pass
    return frozen


def pass_bytes(model: Any) -> tuple[int, int]:
    """The bytes that a pass on a GPU adds whatever its size, and for each of its tokens."""
    described = describe(model)
    saved = [_saved_bytes(layer, described.width) for layer in described.layers]
    first = described.layers[0].module
    # A block on the model's own modules is a checkpoint by itself.
    halved = sum(isinstance(layer.mixer, Delta) or isinstance(layer.mlp, Experts) for layer in described.layers)
    inputs = 2 if offloads_checkpoints(first) else len(saved) + halved
    kept = inputs * 4 * described.width + max(saved) if first.gradient_checkpointing else sum(saved)
    token_bytes = kept + max(saved)  # and as much again for the layer that backward is in

    trained = sum(parameter.numel() for parameter in described.decoder.parameters() if parameter.requires_grad)
    # A gradient and a 16-bit copy of each. The head has no such copy, but a second gradient until that is summed.
    return 6 * trained + 2 * described.vocab * described.width + _HEAD_BYTES, token_bytes


def _saved_bytes(layer: Layer, width: int) -> int:
    """For a token: two fp32 residuals; q, k, v, attention's output and any normed q and k; the MLP's three."""
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mlp, Experts):  # autograd's, for each choice and for the router's logits
        count, _, inner = mlp.shape
        size: int = next(mlp.stacked.parameters()).itemsize  # autocast leaves grouped products in that dtype
        gated = (
            mlp.top_k * 4 * size * (width + inner)
            + 12 * width
            + 16 * count
            + (8 * mlp.shared.block.inputs[0].outputs if mlp.shared else 0)
        )
    else:
        gated = 6 * mlp.block.inputs[0].outputs
    if isinstance(mixer, Delta):  # autograd's, at the most: with the plain rule
        heads = 16 * mixer.block.inputs[0].outputs + 80 * mixer.block.inputs[1].outputs
    elif layer.output_scale is not None:  # on its own modules, whose norms each keep two copies in fp32
        return 64 * width + 24 * sum(part.outputs for part in mixer.block.inputs) + 2 * gated
    else:
        heads = (6 if mixer.q_norm else 4) * (mixer.block.inputs[0].outputs + mixer.block.inputs[1].outputs)
    branches = 2 * width * sum(block.after is not None for block in (mixer.block, layer.mlp.block))
    return 8 * width + heads + branches + gated
