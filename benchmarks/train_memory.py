"""Does `grpokern train` fit a smaller card, and does its memory stay flat?

Runs the real loop, with its evaluations and checkpoints, on random weights of a public shape. It takes the flags of
`grpokern train`; `--model` names only the tokenizer. By default it is the worst case: completions have their full
length, and every group has mixed rewards. With `--mean-length`, lengths and the number of mixed groups vary.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpokern import grpo
from grpokern._models.loading import find_device, load_tokenizer
from grpokern.training._clock import PHASES
from grpokern.training._flags import add_flags, config_from
from harness import wait_for_turn
from shapes import SHAPES, config_of

CONTEXT_BYTES = 1536 << 20  # left for what torch does not count: the CUDA context, kernels and graphs
WINDOWS = 8
SKIPPED = ("config", "out", "resume", "reward", "reward_truncated")


def save_start(folder: Path, args: argparse.Namespace, config: grpo.Config) -> None:
    shape = config_of(args.shape)
    if args.layers:
        shape.num_hidden_layers, shape.layer_types = args.layers, shape.layer_types[: args.layers]
    shape.vocab_size = args.vocab or shape.vocab_size
    with find_device(config.device):
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    if args.mean_length:  # random weights draw all tokens about equally often
        model.generation_config.eos_token_id = list(range(0, shape.vocab_size, args.mean_length))
    model.save_pretrained(folder)
    load_tokenizer(config.model).save_pretrained(folder)


class Probe:
    """A reward that also reads the memory in use, between a step's rollout and its update."""

    def __init__(self, all_mixed: bool) -> None:
        self.all_mixed = all_mixed
        self.readings: dict[int, dict[str, float]] = {}

    def __call__(self, completion_ids: list[list[int]], trainer_state: Any, **_: object) -> list[float]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        reading = {"host": pages * os.sysconf("SC_PAGE_SIZE")}
        if torch.cuda.is_available():
            reading |= {"live": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}
            reading |= {"reserved": torch.cuda.max_memory_reserved()}
            torch.cuda.reset_peak_memory_stats()
        earlier = self.readings.get(trainer_state.global_step, {})  # from an evaluation
        self.readings[trainer_state.global_step] = {k: max(v / 2**20, earlier.get(k, 0)) for k, v in reading.items()}
        return [float(row % 2 if self.all_mixed else ids[0] % 4 == 0) for row, ids in enumerate(completion_ids)]


def report(readings: list[dict[str, float]], metrics: list[dict[str, float]], seconds: float) -> None:
    print(f"MEMORY most MiB after steps {'':3}" + "".join(f"{name:>10}" for name in readings[0]))
    size = -(-len(metrics) // WINDOWS)
    for first in range(1, len(readings), size):
        window = readings[first : first + size]
        most = "".join(f"{max(reading[name] for reading in window):10.0f}" for name in readings[0])
        print(f"MEMORY {first:16} to {first + len(window) - 1:4}{most}")
    if torch.cuda.is_available():
        stats = torch.cuda.memory_stats()
        print(
            f"MEMORY the allocator emptied its cache {stats['num_alloc_retries']} times and refused {stats['num_ooms']}"
        )
    warm = metrics[1:] or metrics
    times = [f"{name} {statistics.median(row[f'{name}_seconds'] for row in warm):.3f}" for name in ("step", *PHASES)]
    length = statistics.mean(row["length"] for row in metrics)
    print(
        f"MEMORY mean length {length:.0f}; median seconds: {', '.join(times)}; the whole run {seconds:.0f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, skip=SKIPPED)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--vocab", type=int, help="a smaller vocabulary, which must hold the tokenizer's")
    parser.add_argument("--card-gb", type=float, default=24, help="in units of 10^9 bytes; 0 for the whole GPU")
    parser.add_argument("--mean-length", type=int, help="of a completion, before max_new_tokens cuts it off")
    parser.set_defaults(steps=4)
    args = parser.parse_args()
    config = config_from(args, grpo.Config, skip=SKIPPED)
    wait_for_turn()

    if torch.cuda.is_available() and args.card_gb:
        cap = args.card_gb * 1e9 - CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
        print(f"MEMORY {torch.cuda.get_device_name()}, with torch held to {cap / 2**20:.0f} MiB")
    probe = Probe(all_mixed=not args.mean_length)
    with tempfile.TemporaryDirectory() as scratch:
        save_start(Path(scratch, "start"), args, config)
        config, start = replace(config, model=f"{scratch}/start", out=f"{scratch}/run"), time.perf_counter()
        folder = grpo.train(replace(config, reward_truncated=True), probe)
        metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        report(list(probe.readings.values()), metrics, time.perf_counter() - start)


if __name__ == "__main__":
    main()
