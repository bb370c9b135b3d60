"""Time and peak memory of a whole GRPOTrainer step: stock, patched, with continuous batching, vLLM and Liger.

The weights are random: fp32, or bf16 under LoRA of rank 16. Every completion has the full length, and the rest is
TRL's default: bf16 autocast, gradient checkpointing, fused AdamW. The first step of each mode warms up and is left out.

A step is split into the rollout, the update (forward, loss and backward), the optimizer with its clipping, and the
rest. Liger is a peer for the update, so it gets random tokens at once and has no time for the rollout or the whole.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read at import; TRL would report each trainer to the hub

import argparse
import gc
import importlib.util
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

import grpokern
import vllm_peer
from grpokern._libraries import trl
from grpokern._perf.workload import as_words, word_tokenizer
from harness import record, wait_for_turn
from shapes import GPU, SHAPES, build, in_4bit, with_lora

# In the order of running. Liger is last, since it changes transformers' classes for good.
STEPS = {"patched": 6, "stock": 3, "batching": 3, "vllm": 5, "liger": 3}
PARTS = ("rollout", "update", "optimizer", "rest")
WORKLOADS: dict[str, dict[str, Any]] = {
    "gsm8k": {"shape": "qwen2.5-0.5b", "prompt_length": 128, "new_tokens": 256, "micro_batch": 16},
    "lora": {"shape": "qwen3-1.7b", "prompt_length": 256, "new_tokens": 1024, "micro_batch": 8, "lora": True},
    "recurrent": {"shape": "qwen3.5-0.8b", "prompt_length": 256, "new_tokens": 512, "micro_batch": 8, "lora": True},
}
WORKLOADS["qlora"] = WORKLOADS["lora"] | {"shape": "qwen3-8b", "prompts": 2, "four_bits": True}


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
        if hasattr(self, "key_cache"):  # later releases have one tensor, which starts as zeros
            torch._foreach_zero_([*self.key_cache, *self.value_cache])

    kind.__init__ = start_zeroed


def colocate_vllm(model: Any, args: argparse.Namespace, folder: str) -> dict[str, Any]:
    """TRL's settings. vLLM starts on random weights, which TRL then overwrites, and with twice the cache it needs."""
    config, model.name_or_path = model.config, folder
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache_bytes = 2 * token_bytes * args.prompts * (args.prompt_length + args.samples * args.new_tokens)
    owner: Any = importlib.import_module("trl.generation.vllm_generation")
    owner.LLM = partial(owner.LLM, kv_cache_memory_bytes=cache_bytes, **vllm_peer.save_config(args.shape, folder))
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.02,
        "vllm_max_model_length": args.prompt_length + args.new_tokens,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},  # TRL puts the EOS among those
    }


def random_reward(completions: list[str], **_: Any) -> list[float | None]:
    return [random.random() for _ in completions]


def random_completions(vocab: int, length: int, input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
    """Stands in for `model.generate`."""
    return torch.cat([input_ids, torch.randint(1, vocab, (len(input_ids), length), device=input_ids.device)], 1)


class Clock(TrainerCallback):
    """From the end of one step to the end of the next, so that data loading and logging count.

    It waits for the GPU only where one part of a step gives way to another, and not between micro-batches.
    """

    def __init__(self, mode: str) -> None:
        self.mode, self.part, self.last = mode, "rest", time.perf_counter()
        self.present = dict.fromkeys(PARTS, 0.0)
        self.steps: list[dict[str, float]] = []

    def watch(self, trainer: Any) -> None:
        """Call it after `patch`. Wrapping `compute_loss` itself would stop the patch from regrouping rows."""
        self._around(trainer, trl.GENERATING[-1], "rollout", "rest")
        self._around(trainer, "compute_loss_context_manager", "update", "update")
        self._around(trainer.accelerator, "clip_grad_norm_", "optimizer", "optimizer")

    def _around(self, owner: Any, name: str, during: str, after: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if during != self.part:
                self._begin(during)
            result = method(*args, **kwargs)
            if after != self.part:
                self._begin(after)
            return result

        setattr(owner, name, timed)

    def _begin(self, part: str) -> None:
        if GPU:
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.present[self.part] += now - self.last
        self.part, self.last = part, now

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._begin("rest")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._begin("rest")
        if missed := [part for part in PARTS if not self.present[part]]:
            raise RuntimeError(f"the clock did not see the step's {missed[0]}")
        self.steps.append(self.present)
        print(f"  {self.mode} step {len(self.steps)}: {sum(self.present.values()):.3f} s", flush=True)
        self.present = dict.fromkeys(PARTS, 0.0)


def briefly_at_first(generate: Callable[..., Any], clock: Clock, vocab: int, length: int, **inputs: Any) -> Any:
    if clock.steps:
        return generate(**inputs)
    generate(**inputs, max_new_tokens=2)
    return random_completions(vocab, length, **inputs)


def measure(mode: str, args: argparse.Namespace, folder: str) -> dict[str, float]:
    """The median step by its whole time."""
    model = in_4bit(build(args.shape)) if args.four_bits else build(args.shape)
    peer = colocate_vllm(model, args, folder) if mode == "vllm" else {}
    model = with_lora(model) if args.lora else model.float()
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
        use_liger_kernel=mode == "liger",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **peer,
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
    if mode != "vllm":
        trainer.generation_config.eos_token_id = vocab
    if mode == "patched":
        grpokern.patch(trainer, strict=True)
    replays = mode == "liger" or (mode == "stock" and args.replay)
    if replays:
        model.generate = partial(random_completions, vocab, args.new_tokens)
    elif mode == "stock":  # its rollout may take minutes, and two tokens warm it up
        model.generate = partial(briefly_at_first, model.generate, clock, vocab, args.new_tokens)
    clock.watch(trainer)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    tokens = steps * args.prompts * args.samples * (args.prompt_length + args.new_tokens)
    if trainer.state.num_input_tokens_seen != tokens:
        raise RuntimeError(f"{mode} saw {trainer.state.num_input_tokens_seen} tokens, not {tokens}")
    median = sorted(clock.steps[1:], key=lambda step: sum(step.values()))[(steps - 2) // 2]
    figures = {"seconds": sum(median.values())} | {f"{part}_seconds": median[part] for part in PARTS}
    if replays:
        del figures["seconds"], figures["rollout_seconds"]
    return figures


def why_skipped(mode: str, args: argparse.Namespace) -> str | None:
    if mode == "vllm":
        return "this script gives vLLM no 4-bit weights" if args.four_bits else vllm_peer.why_missing()
    if mode != "liger":
        return None
    if importlib.util.find_spec("liger_kernel") is None:
        return "liger_kernel is not installed: pip install liger-kernel"
    return None if GPU else "Liger's kernels need a GPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--workload", choices=WORKLOADS, default="gsm8k", help="defaults for the flags below")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--four-bits", action="store_true", help="NF4 weights, with --lora")
    parser.add_argument("--replay", action="store_true", help="stock too gets random tokens in place of a rollout")
    parser.add_argument("--shape", choices=SHAPES, help="tiny needs no GPU")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-length", type=int)
    parser.add_argument("--new-tokens", type=int)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--steps", type=int, help=f"2 or more; by default {STEPS}")
    parser.add_argument("--batching", type=json.loads, default={}, help="JSON: changes to ContinuousBatchingConfig")
    parser.set_defaults(**WORKLOADS[parser.parse_args().workload])
    args = parser.parse_args()
    wait_for_turn()
    zero_batching_caches()
    patched: dict[str, float] = {}
    for mode in (mode for mode in STEPS if mode in args.modes):
        if reason := why_skipped(mode, args):
            record(way=mode, skipped=reason)
            continue
        held = torch.cuda.memory_allocated()  # by an earlier vLLM
        # For vLLM, TRL sets a rank in the environment, which would put the next mode under DDP.
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
            figures = measure(mode, args, folder)
        gc.collect()
        patched = figures if mode == "patched" else patched
        compared = [name for name in ("seconds", "update_seconds") if name in figures and patched]
        ratios = {name.replace("seconds", "over_patched"): figures[name] / patched[name] for name in compared}
        record(way=mode, **figures, gib=(torch.cuda.max_memory_allocated() - held) / 2**30, **ratios)


if __name__ == "__main__":
    main()
