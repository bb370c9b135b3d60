"""Readies a model for the update, and estimates the memory that a pass over it takes."""

import copy
from typing import Any

import torch
from torch import nn

from grpokern._models.decoder import find_decoder, layers_of

_HEAD_BYTES = 512 << 20  # a chunk of logits


def checkpoint_layers(model: Any) -> None:
    """Of a model in evaluation mode, which it stays in."""
    decoder = find_decoder(model)
    enable = getattr(decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable)  # renamed
    enable({"use_reentrant": False, "preserve_rng_state": False})
    decoder.disable_input_require_grads()  # only the reentrant kind needs that
    for layer in layers_of(decoder):
        layer.training = True  # HF checkpoints no other layer. Its parts stay in evaluation mode


def compile_layers(model: Any) -> None:
    """The layers share one compiled graph, which serves every length."""
    options: dict[str, Any] = {
        "emulate_precision_casts": True,  # round where eager layers and a rollout do
        "triton.mix_order_reduction": False,  # it would compile again when a pass crosses a size threshold
    }
    for layer in layers_of(find_decoder(model)):
        layer.compile(dynamic=True, options=options)


def frozen_copy(model: Any) -> Any:
    frozen = copy.deepcopy(model).requires_grad_(False)
    if model.device.type == "cuda":
        for module in frozen.model.layers.modules():
            if isinstance(module, nn.Linear):
                module.to(torch.bfloat16)  # as autocast would in every pass
    return frozen


def pass_bytes(model: Any) -> tuple[int, int]:
    """The bytes that a pass on a GPU adds whatever its size, and for each of its tokens."""
    decoder = find_decoder(model)
    config, layers = decoder.config, layers_of(decoder)
    hidden, attention = config.hidden_size, layers[0].self_attn
    heads = (config.num_attention_heads + config.num_key_value_heads) * attention.head_dim
    # What a layer saves: its norms' fp32 inputs and 16-bit outputs; q, k, v and attention's output; the MLP's four.
    layer = 12 * hidden + (8 if hasattr(attention, "q_norm") else 4) * heads + 8 * config.intermediate_size
    kept = len(layers) * 4 * hidden + layer if layers[0].gradient_checkpointing else len(layers) * layer
    token_bytes = kept + layer  # and as much again for the layer that backward is in

    trained = sum(parameter.numel() for parameter in decoder.parameters() if parameter.requires_grad)
    # A gradient and autocast's copy of each. The head has no such copy, but a second gradient until that is summed.
    return 6 * trained + 2 * decoder.lm_head.weight.numel() + _HEAD_BYTES, token_bytes
