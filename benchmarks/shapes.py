"""Public model shapes with random weights, so that timings need no download, and the workloads on them."""

from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import grpokern
from grpokern._models.decoder import describe
from grpokern._models.loading import find_device
from grpokern._models.weights import read_weights
from grpokern._perf.costs import Cost, step_costs
from grpokern._perf.workload import random_prompts

DEVICE = find_device()
GPU = DEVICE.type == "cuda"

# family, hidden size, MLP size, layers, heads, KV heads, head size, tied head
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, True),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 128, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, True),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, True),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 128, False),
    "tiny": ("qwen2", 128, 128, 1, 2, 1, 64, True),
}


class Workload(NamedTuple):
    shape: str
    prompts: int
    samples: int
    prompt_length: int
    new_tokens: int

    @property
    def rows(self) -> int:
        return self.prompts * self.samples


WORKLOADS = {
    "small": Workload("qwen2.5-0.5b", 2, 8, 128, 256),
    "gsm8k": Workload("qwen2.5-0.5b", 8, 8, 128, 256),
    "wide": Workload("qwen2.5-0.5b", 32, 8, 128, 256),
    "long": Workload("qwen3-1.7b", 4, 16, 4096, 512),
    "large": Workload("qwen3-8b", 8, 8, 1024, 512),
    "tiny": Workload("tiny", 2, 4, 8, 8),  # tries a script out, with or without a GPU
}


def config_of(name: str, **changes: Any) -> Any:
    family, hidden, mlp, layers, heads, kv_heads, head_dim, tied = SHAPES[name]
    settings = {
        "vocab_size": 2048 if name == "tiny" else 151936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32768,
    }
    return AutoConfig.for_model(family, **settings | changes)


def build(name: str, **changes: Any) -> Any:
    """In eval mode: in bf16 on the GPU, or in fp32 where there is none."""
    with DEVICE:
        dtype = torch.bfloat16 if GPU else torch.float32
        return AutoModelForCausalLM.from_config(config_of(name, **changes), dtype=dtype).eval()


def lora_config() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, target_modules="all-linear")


def rollout_of(model: Any, work: Workload) -> partial[grpokern.Rollout]:
    """At temperature 1, with log-probs and no EOS."""
    prompts = random_prompts(model.config.vocab_size, work.prompts, work.prompt_length)
    options: dict[str, Any] = {"n": work.samples, "max_new_tokens": work.new_tokens, "eos_token_id": []}
    return partial(grpokern.generate, model, prompts, **options, progress=False)


def step_cost(model: Any, work: Workload) -> Cost:
    """Of the mean decode step."""
    lengths, own = [work.prompt_length] * work.prompts, (work.new_tokens + 1) / 2
    return sum(step_costs(read_weights(describe(model), None), lengths, work.samples, own).values(), Cost())
