"""Time and peak memory of a whole GRPOTrainer step on the gsm8k workload: stock, patched, and continuous batching.

The weights are random and fp32, every completion has the full length, and the rest is TRL's default: bf16
autocast, gradient checkpointing, fused AdamW. The first step of each mode warms up and is left out.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read at import; TRL would report each trainer to the hub

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

import grpokern
from grpokern._perf.workload import as_words, word_tokenizer
from harness import record, wait_for_turn
from shapes import GPU, SHAPES, build

STEPS = {"patched": 6, "stock": 3, "batching": 3}


def batching_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fastest of three settings tried: CUDA graphs, few of them, and a cache sized to the work."""
    rows = args.prompts * args.samples
    settings = {
        "use_cuda_graph": GPU,
        "use_async_batching": GPU,
        "block_size": 32,
        "num_blocks": rows * ((args.prompt_length + args.new_tokens) // 32 + 2),
        "max_batch_tokens": 1024,
        "q_padding_interval_size": rows,
        "kv_padding_interval_size": 13000,
    }
    return settings | dict(args.batching)


def zero_batching_caches() -> None:
    """Continuous batching leaves its cache uninitialised, and a masked NaN left there by the update still spreads."""
    kind: Any = PagedAttentionCache
    stock = kind.__init__

    def start_zeroed(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        torch._foreach_zero_([*self.key_cache, *self.value_cache])

    kind.__init__ = start_zeroed


def random_reward(completions: list[str], **_: Any) -> list[float | None]:
    return [random.random() for _ in completions]


class Clock(TrainerCallback):
    """From the end of one step to the end of the next, so that data loading and logging count."""

    def __init__(self, mode: str) -> None:
        self.mode, self.last = mode, time.perf_counter()
        self.seconds: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.last)
        print(f"  {self.mode} step {len(self.seconds)}: {self.seconds[-1]:.3f} s", flush=True)
        self.last = time.perf_counter()


def measure(mode: str, args: argparse.Namespace, folder: str) -> float:
    model = build(args.shape).float()
    vocab, steps = model.config.vocab_size, args.steps or STEPS[mode]
    prompts = [random.choices(range(1, vocab), k=args.prompt_length) for _ in range(steps * args.prompts)]
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=not GPU,
        max_steps=steps,
        num_generations=args.samples,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.prompts * args.samples // args.micro_batch,
        max_completion_length=args.new_tokens,
        use_transformers_continuous_batching=mode == "batching",
        transformers_continuous_batching_config=batching_settings(args) if mode == "batching" else None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = Clock(mode)
    trainer: Any = GRPOTrainer(
        model,
        reward_funcs=random_reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [as_words(ids) for ids in prompts]}),
        processing_class=word_tokenizer(
            vocab, eos_token="<0>", pad_token="<0>", model_input_names=["input_ids", "attention_mask"]
        ),
        callbacks=[clock],
    )
    trainer.remove_callback(PrinterCallback)
    # TRL always ends rows at the tokenizer's EOS. No token has this id.
    trainer.eos_token_ids = [vocab]
    trainer.generation_config.eos_token_id = vocab
    if mode == "patched":
        grpokern.patch(trainer, strict=True)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    tokens = steps * args.prompts * args.samples * (args.prompt_length + args.new_tokens)
    if trainer.state.num_input_tokens_seen != tokens:
        raise RuntimeError(f"{mode} saw {trainer.state.num_input_tokens_seen} tokens, not {tokens}")
    return statistics.median(clock.seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b", help="tiny needs no GPU")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-length", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--steps", type=int, help=f"2 or more; by default {STEPS}")
    parser.add_argument("--batching", type=json.loads, default={}, help="JSON: changes to ContinuousBatchingConfig")
    args = parser.parse_args()
    wait_for_turn()
    zero_batching_caches()
    seconds = {}
    for mode in args.modes:
        with tempfile.TemporaryDirectory() as folder:
            seconds[mode] = measure(mode, args, folder)
        gc.collect()
        ratio = {"over_patched": seconds[mode] / seconds["patched"]} if "patched" in seconds else {}
        record(way=mode, seconds=seconds[mode], gib=torch.cuda.max_memory_allocated() / 2**30, **ratio)


if __name__ == "__main__":
    main()
