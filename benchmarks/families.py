"""Whole warm rollouts of Gemma 4, 4-bit weights and experts, in seconds, beside the memory floor.

Random weights send most tokens to a few experts. The `-even` row spreads them, which reads the most.
With `--train`, each row of 4-bit weights or experts also takes steps of `grpokern train` with LoRA and checkpointing.
"""

import argparse
import gc
from typing import Any, NamedTuple

import torch

from grpokern import grpo
from grpokern._perf.costs import experts_touched
from grpokern._perf.device import measure_ceilings, seconds_of
from grpokern._perf.step import time_step
from grpokern._perf.workload import made_up_setup
from harness import record, wait_for_turn
from shapes import DEVICE, GPU, Workload, build, in_4bit, rollout_of, step_cost, with_lora


class Row(NamedTuple):
    rollouts: list[Workload]
    lora: bool = False
    four_bits: bool = False
    trained: Workload | None = None
    cap_gib: float | None = None  # on torch's memory while it trains
    even: bool = False


_8B = [Workload("qwen3-8b", prompts, 8, 256, 1024) for prompts in (1, 8)]
_30B, _TINY = Workload("qwen3-30b-a3b", 8, 8, 256, 512), Workload("tiny", 2, 4, 8, 8)
ROWS = {
    "gemma4-e2b": Row([Workload("gemma4-e2b", 8, 8, 256, 512)]),
    "qwen3-8b": Row(_8B, lora=True),
    "qwen3-8b-nf4": Row(_8B, lora=True, four_bits=True, trained=Workload("qwen3-8b", 2, 8, 256, 1024), cap_gib=16),
    "qwen3-30b-a3b": Row([_30B], trained=_30B),
    "qwen3-30b-a3b-even": Row([_30B], even=True),
    "tiny": Row([_TINY], lora=True, four_bits=True, trained=_TINY),
}


def time_rollout(name: str, model: Any, work: Workload, bandwidth: float) -> None:
    rollout, results = rollout_of(model, work), []
    rollout(max_new_tokens=16)
    seconds = seconds_of(lambda: results.append(rollout()), DEVICE)
    touched = experts_touched(results[0])
    floor = work.new_tokens * step_cost(model, work, touched).minimum / bandwidth
    record(
        model=name, rows=work.rows, seconds=seconds, floor=floor, **({"experts_touched": touched} if touched else {})
    )


def time_training(name: str, model: Any, work: Workload, cap_gib: float | None) -> None:
    sizes: dict[str, Any] = {
        "prompts_per_step": work.prompts,
        "group_size": work.samples,
        "max_new_tokens": work.new_tokens,
    }
    config = grpo.Config(lora_rank=16, gradient_checkpointing=True, steps=2, learning_rate=1e-5, **sizes)
    if GPU and cap_gib:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
    setup = made_up_setup(config, model, work.prompt_length)
    step, _ = time_step(setup, grpo._optimizer(setup))
    phases = {phase["name"]: phase["seconds"] for phase in step["phases"]}
    record(model=name, rows=work.rows, step=step["seconds"], **phases, gib=(step["peak_bytes"] or 0) / 2**30)
    if GPU:
        torch.cuda.set_per_process_memory_fraction(1.0)


def run(name: str, row: Row, bandwidth: float, *, train: bool) -> None:
    model = build(row.rollouts[0].shape)
    if row.even:  # a token's own embedding then outweighs what the layers add, and so picks its experts
        model.get_input_embeddings().weight.data *= 1024
    model = in_4bit(model) if row.four_bits else model
    model = with_lora(model) if row.lora else model
    for work in row.rollouts:
        time_rollout(name, model, work, bandwidth)
    if train and row.trained:
        time_training(name, model.unload() if row.lora else model, row.trained, row.cap_gib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=ROWS, default=[name for name in ROWS if name != "tiny"])
    parser.add_argument("--train", action="store_true")
    args = parser.parse_args()
    wait_for_turn()
    bandwidth = measure_ceilings(DEVICE, torch.bfloat16)["bytes_per_second"]
    for name in args.models:
        run(name, ROWS[name], bandwidth, train=args.train)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
