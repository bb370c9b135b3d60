"""transformers' internals."""

import sys
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_INERT_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad", "output_capturing_hook")
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a layer's, given a partial of its call and the hidden states
ROTATE = "apply_rotary_pos_emb"  # the global in a family's source file that applies RoPE
REGISTRY = "ALL_ATTENTION_FUNCTIONS"  # the global in which a family's source file looks up its attention function


def is_inert_hook(hook: Any) -> bool:
    """Whether it is one of those that transformers or PEFT put on, and that leave values as they are."""
    return getattr(hook, "__name__", "") in _INERT_HOOKS


def is_neftune_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "neftune_post_forward_hook"


def is_tensor_parallel(modules: list[Any]) -> bool:
    return any((own["_tp_size"] or 1) > 1 for own in map(vars, modules) if "_tp_size" in own)


def source_of(kind: Any) -> dict[str, Any]:
    """The globals of the file that has the class's `forward`."""
    return vars(sys.modules[kind.forward.__module__])


def share_registrations(registry: Any, stock: Any) -> None:
    registry._local_mapping = stock._local_mapping


def offloads_checkpoints(layer: Any) -> bool:
    """Whether checkpointing was switched on with `offload=True`, which leaves no mark but a function of its own.

    TRL switches it on again after each rollout, and then hands that setting over among the function's keywords.
    """
    partial = vars(layer).get(CHECKPOINT_FUNCTION)
    name = getattr(getattr(partial, "func", None), "__qualname__", "")
    return name.endswith("enable.<locals>.checkpoint_func") or bool(getattr(partial, "keywords", {}).get("offload"))


def long_rope_table(rope: Any, device: torch.device) -> torch.Tensor:
    """LongRoPE's frequencies for long sequences, which the module makes only when it meets one."""
    switch = rope.config.rope_parameters["original_max_position_embeddings"]
    inv_freq: torch.Tensor = ROPE_INIT_FUNCTIONS["longrope"](rope.config, device, seq_len=switch + 1)[0]
    return inv_freq
