"""Public model shapes with random weights, so that timings need no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# family, hidden size, MLP size, layers, heads, KV heads, head size, tied head
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, True),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 128, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, True),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 128, False),
}


def config_of(name: str) -> Any:
    family, hidden, mlp, layers, heads, kv_heads, head_dim, tied = SHAPES[name]
    return AutoConfig.for_model(
        family,
        vocab_size=151936,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        tie_word_embeddings=tied,
        max_position_embeddings=32768,
    )


def build(name: str) -> Any:
    """In bf16 on the GPU, in eval mode."""
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config_of(name), dtype=torch.bfloat16).eval()
