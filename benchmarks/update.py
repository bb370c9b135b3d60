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
from grpokern._head import linear_head
from grpokern.grpo import _compile_layers
from shapes import build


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
STOCK_ROWS = 16


class Cost(NamedTuple):
    ms: float
    gib: float


def autocast(model: Any) -> torch.autocast:
    return torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32)


def stock(model: Any, prompts: torch.Tensor, responses: torch.Tensor) -> None:
    length = responses.shape[1]
    for ids in torch.cat([prompts, responses], 1).split(STOCK_ROWS):
        with autocast(model):
            logits = model(ids, use_cache=False, logits_to_keep=length + 1).logits[:, :-1]
        logits.float().log_softmax(-1).gather(-1, ids[:, -length:, None]).sum().backward()
        del logits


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
    ratios = f", {peer.ms / cost.ms:.2f}x stock in {cost.gib / peer.gib:.2f} of its memory" if peer else ""
    print(f"UPDATE {label}: {cost.ms:.1f} ms, {cost.gib:.1f} GiB, gradient norm {norm:.5g}{ratios}", flush=True)
    return cost


def run(name: str, work: Workload, shape: str, compiled: bool) -> None:
    torch.manual_seed(0)
    model = build(shape).to(work.weights).train()
    tokens = partial(torch.randint, model.config.vocab_size, device=model.device)
    prompts = tokens((work.prompts, work.prompt_length)).repeat_interleave(work.samples, 0)
    responses = tokens((len(prompts), work.response_length))
    update = partial(ours, model, prompts.tolist(), responses.tolist())

    peer = measure(f"{name}, stock, {STOCK_ROWS} rows at a time", model, partial(stock, model, prompts, responses))
    torch.cuda.empty_cache()
    measure(f"{name}, our head alone", model, partial(head, model, responses))
    for rows in work.micro_batches:
        measure(f"{name}, ours, {rows} rows at a time", model, partial(update, rows), peer)
    if compiled:
        _compile_layers(model)
        for rows in work.micro_batches:
            measure(f"{name}, ours compiled, {rows} rows at a time", model, partial(update, rows), peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen2.5-0.5b")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--compiled", nargs="*", choices=WORKLOADS, default=["gsm8k"], help="also with compiled layers")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), args.shape)
    for name in args.workloads:
        run(name, WORKLOADS[name], args.shape, name in args.compiled)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
