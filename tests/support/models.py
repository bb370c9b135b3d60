"""Tiny random models whose attention is far from uniform, so that RoPE and mask faults show."""

import copy
from itertools import cycle, islice
from string import ascii_lowercase
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpokern._models.decoder import describe

VOCAB = 211

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.11, "logits_scaling": 1.5}
DENSE = {"num_local_experts": 0, "mamba_n_heads": 4, "shared_intermediate_size": 120, "position_embedding_type": "rope"}
DELTA = {"num_hidden_layers": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# A head's output may be near 0, and its norm then magnifies rounding: at 1e-6, HF's own gradient is 1e-4 from fp64's.
DELTA["rms_norm_eps"] = 1e-4
QWEN3_5 = DELTA | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 2, "moe_intermediate_size": 40}

# Two layers of each kind have keys, and the last two borrow.
GEMMA4 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_double_wide_mlp": True, "sliding_window": 19}
GEMMA4 |= {"hidden_size_per_layer_input": 24, "final_logit_softcapping": 4.0}

# A row a family: its head size on a CPU and on a GPU, and settings that bring out what is special about it.
ROWS = {
    "qwen2": (
        8,
        64,
        {"hidden_size": 168, "num_attention_heads": 7, "num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
    "qwen3": (32, 128, {"attention_bias": True}),
    "llama": (16, 64, {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 6, "rope_parameters": YARN}),
    "mistral": (16, 128, {"num_key_value_heads": 4, "sliding_window": 21}),
    "smollm3": (64, 64, {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "granite": (16, 64, SCALES | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05}),
    "granitemoehybrid": (16, 128, SCALES | DENSE | {"tie_word_embeddings": True}),
    "ministral": (16, 64, {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    "ministral3": (16, 64, {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}),
    "gemma3_text": (
        16,
        256,
        {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 90},
    ),
    "phi3": (24, 96, {"sliding_window": 40, "partial_rotary_factor": 0.5}),
    "qwen3_5_text": (32, 256, QWEN3_5),
    "gemma4_text": (16, 256, GEMMA4),
    "qwen3_moe": (16, 128, EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "granitemoe": (16, 64, SCALES | {"num_local_experts": 7, "num_experts_per_tok": 3}),
    "qwen3_5_moe_text": (32, 256, QWEN3_5 | EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 56}),
}
FAMILIES = list(ROWS)


def tiny_model(family, target=None, **config):
    """In eval mode; fp32 on the CPU unless `target` says otherwise. It has no EOS."""
    on_gpu = target is not None and target.device.type == "cuda"
    cpu_head, gpu_head, traits = ROWS[family]
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": gpu_head if on_gpu else cpu_head,
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if "linear_num_key_heads" in traits:
        settings |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128 if on_gpu else 12)
    settings |= traits | config
    if "layer_types" in traits and "layer_types" not in config:
        settings["layer_types"] = list(islice(cycle(traits["layer_types"]), settings["num_hidden_layers"]))
    if "num_kv_shared_layers" in settings:
        settings = {
            "global_head_dim": 2 * settings["head_dim"],
            "vocab_size_per_layer_input": settings["vocab_size"],
        } | settings
    # In 16 bits a close choice goes either way, which swamps all else. test_experts.py compares on fixed choices.
    if target is not None and target.dtype != torch.float32 and "num_experts_per_tok" in traits.keys() - config:
        settings["num_experts_per_tok"] = settings.get("num_experts") or settings["num_local_experts"]
    if "mamba_n_heads" in settings:  # a hybrid's layers are Mamba's unless they are named
        settings.setdefault("layer_types", ["attention"] * settings["num_hidden_layers"])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(FAMILIES.index(family))
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.ndim == 1:
                    is_offset = name.endswith("bias") or not parameter.any()  # a gain of 1 + this starts at 0
                    parameter.normal_(0.0 if is_offset else 1.0, 0.25)
                if name.endswith("A_log"):  # from a state that lasts a whole row to one that is soon forgotten
                    parameter.copy_(torch.linspace(-6, 1, len(parameter)))
            for layer in model.model.layers if "num_kv_shared_layers" in settings else ():
                layer.layer_scalar.uniform_(0.5, 1.2)
                layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5  # it has no scale of its own
    if target is not None:
        for parameter in model.parameters():  # buffers stay fp32, as from_pretrained leaves them
            parameter.data = parameter.data.to(target.dtype)
        model.to(target.device)
    return model.eval()


def model_with_limit(positions, beta=0.1):
    """It is refused on longer rows."""
    rope = YARN | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": positions}
    return tiny_model("ministral3", rope_parameters=rope, max_position_embeddings=4 * positions + 4096)


def page_bytes(model):
    keys = sum(attention.block.inputs[1].outputs for attention in describe(model).attentions if not attention.borrows)
    return 2 * 16 * keys * model.dtype.itemsize


def state_pages(model):
    """That a row's recurrent state takes."""
    config = model.config
    layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
    size = config.linear_value_head_dim if layers else 0
    return layers and -(-layers * config.linear_num_value_heads * (size + 24) * size * 4 // page_bytes(model))


def letter_tokenizer():
    pieces = [*ascii_lowercase, *(a + b for a in ascii_lowercase for b in ascii_lowercase)][:VOCAB]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def random_prompts(*lengths, vocab=VOCAB):
    return [torch.randint(vocab, (length,)).tolist() for length in lengths]


@torch.no_grad()
def hf_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    """Each completion token's log-prob by one stock forward per row, laid end to end."""
    rows = []
    for prompt, completion in zip(prompt_ids, completion_ids, strict=True):
        ids = torch.tensor([prompt + completion], device=model.device)
        logits = model(ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
        rows.append((logits / temperature).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0])
    return torch.cat(rows)


def joined(rollouts, rows=slice(None)):
    """These rows of each, as one result for `assert_follows`."""
    logprobs = torch.cat([out.logprobs[rows][out.mask[rows]] for out in rollouts])
    return SimpleNamespace(
        prompt_ids=[ids for out in rollouts for ids in out.prompt_ids[rows]],
        completion_ids=[ids for out in rollouts for ids in out.completion_ids[rows]],
        logprobs=logprobs[None],
        mask=torch.ones_like(logprobs[None], dtype=torch.bool),
    )


def assert_follows(model, out, temperature=1.0, dtype=None):
    """Within 1e-4 of HF in fp32. In 16 bits, no more than 1.5 times as far from that as HF itself."""
    dtype = dtype or model.dtype
    rows = (out.prompt_ids, out.completion_ids, temperature)
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(dtype)
    theirs = hf_logprobs(rounded, *rows)
    exact = hf_logprobs(rounded.float(), *rows)
    kept = {  # the engine reads these unrounded
        name: part.weight
        for name, part in model.named_modules()
        if type(part).__name__.endswith(("RMSNorm", "Embedding"))
        and hasattr(part, "weight")
        and part.weight.dtype == torch.float32 != dtype
    }
    for name, weight in kept.items():
        rounded.get_submodule(name).weight = weight
    error = (out.logprobs[out.mask] - (hf_logprobs(rounded, *rows) if kept else exact)).abs()
    if dtype == torch.float32:
        assert error.max() < 1e-4
    else:
        assert error.mean() <= 1.5 * (theirs - exact).abs().mean()
        assert error.max() <= 3 * (theirs - exact).abs().max()
