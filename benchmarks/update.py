"""The policy update, forward and backward: `grpokern.score` beside the stock way.

Stock replicates each prompt and holds whole logits. Times are wall-clock medians and include packing.
Memory is the peak allocated, weights and gradients included. The gradient's norm shows that both sides
do the same work.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import grpokern
from grpokern._score.heads.head import linear_head
from harness import record, wait_for_turn
from shapes import build
from stock import PASS_ROWS, hf_logprobs


class Workload(NamedTuple):
    prompts: int
    samples: int
    prompt_length: int
    response_length: int
    weights: torch.dtype  # fp32 runs under bf16 autocast
    micro_batches: tuple[int, ...]  # rows in each of ours; stock takes 16


WORKLOADS = {
    "prompt-heavy": Workload(1, 16, 2048, 256, torch.bfloat16, (16,)),
    "gsm8k": Workload(8, 8, 128, 256, torch.float32, (64, 32, 16)),
}


class Cost(NamedTuple):
    ms: float
    gib: float


def autocast(model: Any) -> torch.autocast:
    return torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32)


def stock(model: Any, prompts: torch.Tensor, responses: torch.Tensor) -> None:
    for ids in torch.cat([prompts, responses], 1).split(PASS_ROWS):
        with autocast(model):
            total = hf_logprobs(model, ids, responses.shape[1]).sum()
        total.backward()


def ours(model: Any, prompts: list[list[int]], responses: list[list[int]], rows: int) -> None:
    for first in range(0, len(prompts), rows):
        with autocast(model):
            scores = grpokern.score(model, prompts[first : first + rows], responses[first : first + rows])
        scores.logprobs.sum().backward()


def head(model: Any, responses: torch.Tensor) -> None:
    shape = responses.numel(), model.config.hidden_size
    hidden = torch.randn(shape, dtype=model.dtype, device=model.device, requires_grad=True)
    with autocast(model):
        logprobs, _ = linear_head(hidden, model.lm_head.weight, None, responses.flatten(), 1.0)
    logprobs.sum().backward()


def measure(label: str, model: Any, update: Callable[[], None], peer: Cost | None = None) -> Cost:
    times = []
    for _ in range(9):  # the first two warm up
        model.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        update()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    cost = Cost(statistics.median(times[2:]), torch.cuda.max_memory_allocated() / 2**30)
    norm = torch.nn.utils.get_total_norm([p.grad.float() for p in model.parameters() if p.grad is not None])
    ratios = {"speed_over_stock": peer.ms / cost.ms, "memory_over_stock": cost.gib / peer.gib} if peer else {}
    record(case=label, **cost._asdict(), gradient_norm=norm.item(), **ratios)
    return cost


def run(name: str, work: Workload, shape: str) -> None:
    torch.manual_seed(0)
    model = build(shape).to(work.weights).train()
    tokens = partial(torch.randint, model.config.vocab_size, device=model.device)
    prompts = tokens((work.prompts, work.prompt_length)).repeat_interleave(work.samples, 0)
    responses = tokens((len(prompts), work.response_length))
    update = partial(ours, model, prompts.tolist(), responses.tolist())

    peer = measure(f"{name}, stock, {PASS_ROWS} rows at a time", model, partial(stock, model, prompts, responses))
    torch.cuda.empty_cache()
    measure(f"{name}, our head alone", model, partial(head, model, responses))
    for rows in work.micro_batches:
        measure(f"{name}, ours, {rows} rows at a time", model, partial(update, rows), peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen2.5-0.5b")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--compiled", nargs="*", choices=WORKLOADS, help="ignored: the layers run in C")
    args = parser.parse_args()
    wait_for_turn()
    for name in args.workloads:
        run(name, WORKLOADS[name], args.shape)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
