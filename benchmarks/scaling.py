"""Time and memory at ten times the usual rows, prompt length and response length, beside the growth of the work.

The work is counted three ways: FLOPs, tokens held with a prompt once, and the time at this device's measured roofline.
Memory is the peak beyond the weights and their gradients. `score` runs forward and backward in one pass, with gradient
checkpointing so that the largest fits.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import grpokern
from grpokern._perf.device import Ceilings, measure_ceilings
from grpokern._perf.workload import random_prompts
from harness import record, wait_for_turn
from shapes import DEVICE, WORKLOADS, Workload, build, rollout_of, step_cost
from timing import Peak, best_seconds

FACTOR = 10


def flops(model: Any, work: Workload) -> tuple[float, float]:
    """Of a forward pass over the prompts, which needs no head, and over the responses."""
    each_prompt = step_cost(model, work._replace(samples=1, prompt_length=1, new_tokens=work.prompt_length)).flops
    head = 2 * work.prompts * model.lm_head.weight.numel()
    return work.prompt_length * (each_prompt - head), work.new_tokens * step_cost(model, work).flops


def rollout(model: Any, work: Workload, ceilings: Ceilings) -> tuple[Callable[[], object], float]:
    prefill, decode = (count / ceilings["flops_per_second"] for count in flops(model, work))
    reading = work.new_tokens * step_cost(model, work).minimum / ceilings["bytes_per_second"]
    return rollout_of(model, work), prefill + max(decode, reading)


def score(model: Any, work: Workload, ceilings: Ceilings) -> tuple[Callable[[], object], float]:
    vocab = model.config.vocab_size
    prompts = [ids for ids in random_prompts(vocab, work.prompts, work.prompt_length) for _ in range(work.samples)]
    responses = torch.randint(vocab, (work.rows, work.new_tokens)).tolist()

    def both_passes() -> None:
        grpokern.score(model, prompts, responses).logprobs.sum().backward()

    return both_passes, 3 * sum(flops(model, work)) / ceilings["flops_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="gsm8k", help="the usual one")
    usual = WORKLOADS[parser.parse_args().workload]
    cases = {
        "usual": usual,
        f"rows x{FACTOR}": usual._replace(prompts=FACTOR * usual.prompts),
        f"prompt length x{FACTOR}": usual._replace(prompt_length=FACTOR * usual.prompt_length),
        f"response length x{FACTOR}": usual._replace(new_tokens=FACTOR * usual.new_tokens),
    }
    model = build(usual.shape).train()
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    wait_for_turn()
    ceilings = measure_ceilings(DEVICE, model.dtype)
    for job in rollout, score:
        job(model, usual, ceilings)[0]()  # warms up, and leaves the gradients in place
        first: dict[str, float] = {}
        for case, work in cases.items():
            (call, roofline), peak = job(model, work, ceilings), Peak()
            figures = {"seconds": best_seconds(call, budget=1.5), "mib": peak.mib(), "roofline_seconds": roofline}
            figures["forward_flops"] = sum(flops(model, work))
            figures["tokens"] = work.prompts * work.prompt_length + work.rows * work.new_tokens
            first = first or figures
            growth = {f"{name}_growth": value / first[name] for name, value in figures.items() if first[name]}
            record(job=job.__name__, case=case, **figures, **growth)


if __name__ == "__main__":
    main()
