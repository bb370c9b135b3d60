"""`grpokern.score`, forward and backward, by model and way of training: time, useful TFLOP/s and memory.

Full training has fp32 weights under autocast. LoRA has rank 16 on every projection of bf16 weights. Useful work is
6 FLOPs for each parameter and packed token, or 4 with frozen weights; attention and recomputation don't count.
Times are the fastest of three and include packing. Memory is the peak allocated, weights and gradients included.
"""

import argparse
import gc
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import grpokern
from grpokern._perf.trace import busy_seconds, trace
from grpokern._perf.workload import random_prompts
from harness import record, wait_for_turn
from shapes import DEVICE, GPU, Workload, build, with_lora
from timing import best_seconds


class Case(NamedTuple):
    work: Workload
    lora: bool
    checkpointing: bool


CASES = {
    "0.5b-full": Case(Workload("qwen2.5-0.5b", 8, 8, 128, 256), False, False),
    "0.5b-full-checkpointed": Case(Workload("qwen2.5-0.5b", 2, 8, 128, 256), False, True),
    "0.5b-lora": Case(Workload("qwen2.5-0.5b", 8, 8, 128, 256), True, False),
    "0.5b-lora-checkpointed": Case(Workload("qwen2.5-0.5b", 2, 8, 128, 256), True, True),
    "1.7b-full": Case(Workload("qwen3-1.7b", 1, 8, 256, 1024), False, False),
    "1.7b-lora": Case(Workload("qwen3-1.7b", 1, 8, 256, 1024), True, False),
    "1.7b-lora-checkpointed": Case(Workload("qwen3-1.7b", 1, 8, 256, 1024), True, True),
    "4b-lora": Case(Workload("qwen3-4b", 1, 8, 256, 1024), True, False),
    "8b-lora-checkpointed": Case(Workload("qwen3-8b", 1, 8, 256, 4096), True, True),
    "tiny": Case(Workload("tiny", 2, 4, 8, 8), True, True),  # tries the script out, with or without a GPU
}


def warm_update(case: Case) -> tuple[Callable[[], None], int]:
    """The update, which has run once, and its useful FLOPs."""
    gc.collect()  # the last case's model
    torch.cuda.empty_cache()
    work, model = case.work, build(case.work.shape).train()
    size = sum(weight.numel() for name, weight in model.named_parameters() if "lm_head" not in name)
    groups = random_prompts(model.config.vocab_size, work.prompts, work.prompt_length)
    prompts = [prompt for prompt in groups for _ in range(work.samples)]
    responses = random_prompts(model.config.vocab_size, work.rows, work.new_tokens)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = with_lora(model) if case.lora else model.float()

    def update() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            scores = grpokern.score(model, prompts, responses, entropy=True)
        scores.logprobs.sum().backward()

    update()
    tokens = work.prompts * work.prompt_length + work.rows * work.new_tokens
    return update, (4 if case.lora else 6) * size * tokens


def plain_figures(case: Case) -> dict[str, float]:
    update, flops = warm_update(case)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    seconds = best_seconds(update, math.inf)
    return {"ms": 1e3 * seconds, "tflops": flops / seconds / 1e12, "gib": torch.cuda.max_memory_allocated() / 2**30}


def traced_figures(case: Case) -> dict[str, float]:
    spans, _ = trace(warm_update(case)[0], DEVICE)
    return {"kernel_ms": 1e3 * busy_seconds(spans, 0, math.inf), "launches": len(spans)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "tiny"])
    args = parser.parse_args()
    wait_for_turn()
    # All plain timings come before the first trace, after which launches may stay slower.
    plain = {}
    for name in args.cases:
        try:
            plain[name] = plain_figures(CASES[name])
            print(f"  {name}: {plain[name]['ms']:.1f} ms", flush=True)
        except torch.OutOfMemoryError:
            record(case=name, skipped="out of memory")
    for name, figures in plain.items():
        work, lora, checkpointing = case = CASES[name]
        record(
            case=name,
            shape=work.shape,
            work=f"{work.prompts}x{work.samples}:{work.prompt_length}:{work.new_tokens}",
            trained="LoRA" if lora else "full",
            checkpointing=checkpointing,
            **figures,
            **(traced_figures(case) if GPU else {}),
        )


if __name__ == "__main__":
    main()
