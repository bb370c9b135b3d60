"""vLLM with random weights, as a peer for rollouts. It holds its memory until its process ends, so each has its own."""

import importlib.util
import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cases import Case, Ids, play
from grpokern._perf.trace import busy_seconds, trace
from shapes import DEVICE, GPU, build, config_of, with_lora
from timing import best_seconds

_started: list[Callable[..., list[Ids]]] = []


def why_missing() -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed: pip install vllm"
    return None if GPU else "vLLM is a peer on a GPU only"


def save_config(shape: str, folder: str) -> dict[str, Any]:
    """Returns what else `LLM` needs to build this shape with no checkpoint."""
    config, options = config_of(shape), {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if config.model_type == "qwen3_5_text":  # vLLM has only the class that also takes images
        whole = {"architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": True}
        tower = {"out_hidden_size": config.hidden_size}
        config = AutoConfig.for_model("qwen3_5", text_config=config.to_dict(), vision_config=tower, **whole)
        options |= {"language_model_only": True, "gdn_prefill_backend": "triton"}
    config.save_pretrained(folder)
    return options


def start(cases: list[Case], cache_bytes: int, scratch: str) -> None:
    """For cases with one model. Compilation, CUDA graphs and prefix caching are as vLLM has them by default."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # as TRL runs it, and where a profiler sees its kernels
    folder, shape, rows = tempfile.mkdtemp(dir=scratch), cases[0].work.shape, max(case.work.rows for case in cases)
    options, adapter = save_config(shape, folder), None
    if cases[0].lora:
        with_lora(build(shape)).save_pretrained(path := f"{folder}/adapter")
        torch.cuda.empty_cache()
        options |= {"enable_lora": True, "max_lora_rank": 16}
        adapter = import_module("vllm.lora.request").LoRARequest("adapter", 1, path)
    llm = import_module("vllm").LLM(
        folder,
        max_model_len=max(case.longest for case in cases) + 16,
        max_num_seqs=rows,
        max_num_batched_tokens=16384,
        kv_cache_memory_bytes=cache_bytes,
        gpu_memory_utilization=0.02,  # with a cache of a given size, only a check at start-up
        compilation_config={"cudagraph_capture_sizes": [1 << power for power in range(rows.bit_length() + 1)]},
        **options,
    )
    _started.append(partial(_sample, llm, adapter))
    for case in cases:
        play(_started[-1], case.shortened())
    torch.cuda.empty_cache()


def _sample(llm: Any, adapter: Any, prompts: list[Ids], n: int, tokens: int) -> list[Ids]:
    options = {"n": n, "max_tokens": tokens, "ignore_eos": True, "detokenize": False}
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    done = llm.generate(requests, import_module("vllm").SamplingParams(**options), use_tqdm=False, lora_request=adapter)
    return [list(sample.token_ids) for request in done for sample in request.outputs]


def measure(case: Case) -> dict[str, float]:
    """Without log-probs, which would only slow it. Its GPU time is what it would take on a host of infinite speed."""
    call = partial(play, _started[-1], case)
    return {"vLLM": best_seconds(call), "vLLM, GPU time": busy_seconds(trace(call, DEVICE)[0], 0, float("inf"))}
