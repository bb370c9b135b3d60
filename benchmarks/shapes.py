"""Public model shapes with random weights, so that timings need no download, and the workloads on them."""

from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import grpokern
from grpokern._models.decoder import describe
from grpokern._models.loading import find_device
from grpokern._models.reader import read_weights
from grpokern._perf.costs import Cost, step_costs
from grpokern._perf.workload import random_prompts

DEVICE = find_device()
GPU = DEVICE.type == "cuda"

# family, hidden size, MLP size, layers, heads, KV heads, head size, tied head
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, True),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 128, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 128, False),
    "llama3.2-1b": ("llama", 2048, 8192, 16, 32, 8, 64, True),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, True),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, True),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 128, False),
    "qwen3.5-0.8b": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, True),
    "qwen3.5-4b": ("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, True),
    "gemma3-1b": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, True),
    "gemma4-e2b": ("gemma4_text", 1536, 6144, 35, 8, 1, 256, True),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, False),
    "tiny": ("qwen2", 128, 128, 1, 2, 1, 64, True),
}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_OTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen2.5-7b": {"vocab_size": 152064},
    "llama3.2-1b": {"vocab_size": 128256},
    "qwen3.5-0.8b": {"vocab_size": 248320, "linear_num_value_heads": 16, "rope_parameters": _MROPE},
    "qwen3.5-4b": {"vocab_size": 248320, "linear_num_value_heads": 32, "rope_parameters": _MROPE},
    "gemma3-1b": {"vocab_size": 262144, "sliding_window": 512},
    "gemma4-e2b": {
        "vocab_size": 262144,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "qwen3-30b-a3b": {
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "tiny": {"vocab_size": 2048},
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
        "vocab_size": 151936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32768,
    }
    return AutoConfig.for_model(family, **settings | _OTHER_SETTINGS.get(name, {}) | changes)


def build(name: str, **changes: Any) -> Any:
    """In eval mode: in bf16 on the GPU, or in fp32 where there is none."""
    with DEVICE:
        dtype = torch.bfloat16 if GPU else torch.float32
        return AutoModelForCausalLM.from_config(config_of(name, **changes), dtype=dtype).eval()


def in_4bit(model: Any) -> Any:
    """As `load_in_4bit` would leave it: NF4 with nested scales, in every layer's matrices."""
    bnb = import_module("bitsandbytes.nn")
    for parent in list(model.model.layers.modules()):
        for name, dense in list(parent.named_children()):
            if type(dense) is torch.nn.Linear:
                linear = bnb.Linear4bit(dense.in_features, dense.out_features, False, model.dtype, device="meta")
                linear.weight = bnb.Params4bit(dense.weight.data, quant_type="nf4", module=linear).to(DEVICE)
                linear.bias, dense.weight.data = dense.bias, torch.empty(0)
                setattr(parent, name, linear)
    model.is_loaded_in_4bit = True
    return model


def with_lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    with DEVICE:  # or each adapter would be drawn on the host
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train(model.training)


def rollout_of(model: Any, work: Workload) -> partial[grpokern.Rollout]:
    """At temperature 1, with log-probs and no EOS."""
    prompts = random_prompts(model.config.vocab_size, work.prompts, work.prompt_length)
    options: dict[str, Any] = {"n": work.samples, "max_new_tokens": work.new_tokens, "eos_token_id": []}
    return partial(grpokern.generate, model, prompts, **options, progress=False)


def step_cost(model: Any, work: Workload, touched: float = 0) -> Cost:
    """Of the mean decode step."""
    lengths, own = [work.prompt_length] * work.prompts, (work.new_tokens + 1) / 2
    costs = step_costs(read_weights(describe(model), None), lengths, work.samples, own, touched=touched)
    return sum(costs.values(), Cost())
