"""A whole step of `grpokern train` with every group mixed, beside the same loop on Hugging Face's generate and update.

Our rollout copies the fp32 weights and captures its graph anew in each step. The peers get their best settings: they
generate from a bf16 copy that is refreshed in each step, and compute neither the rollout's log-probs nor the entropy.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from grpokern import grpo
from grpokern._perf.workload import made_up_setup
from grpokern.training import Setup
from harness import record, wait_for_turn
from shapes import WORKLOADS, build
from stock import PASS_ROWS, hf_generate, stock_score

STEPS = {"ours": 5, "static": 2, "eager": 1}
WAYS = {
    "ours": "grpokern",
    "static": "HF static cache, stock update",
    "eager": "HF eager, stock update",
}


def stock_generate(sampler: Any, cache: str, model: Any, prompts: list[list[int]], **options: Any) -> SimpleNamespace:
    with torch.no_grad():
        torch._foreach_copy_(list(sampler.parameters()), list(model.parameters()))
    n = options["n"]
    tokens = hf_generate(sampler, prompts, n, options["max_new_tokens"], cache_implementation=cache).tolist()
    return SimpleNamespace(
        prompt_ids=[ids for ids in prompts for _ in range(n)],
        completion_ids=tokens,
        logprobs=torch.zeros(len(tokens), len(tokens[0])),
        truncated=[True] * len(tokens),
        texts=options["tokenizer"].batch_decode(tokens, skip_special_tokens=True),
    )


Loop = tuple[Setup, torch.optim.Optimizer]


def loop_of(config: grpo.Config, model: Any, prompt_length: int) -> Loop:
    setup = made_up_setup(config, model.float(), prompt_length)
    return setup, grpo._optimizer(setup)


def changed(loop: Loop, **settings: Any) -> Loop:
    """The same model and optimizer. Only for a loop that has made no step, whose passes are not yet sized."""
    setup = copy.copy(loop[0])
    setup.config = replace(setup.config, **settings)
    return setup, loop[1]


def measure(loop: Loop, steps: int, peers: dict[str, Any]) -> dict[str, float]:
    """The median step by its whole time."""
    with mock.patch.dict(vars(grpo), peers):
        records, batches = zip(*(grpo._step(*loop, step + 1) for step in range(steps)), strict=True)
    assert all(metrics["zero_advantage_share"] == 0 for metrics in records)
    assert {len(ids) for batch in batches for ids in batch.completion_ids} == {loop[0].config.max_new_tokens}
    median = sorted(records, key=lambda metrics: metrics["step_seconds"])[(steps - 1) // 2]
    return {name: value for name, value in median.items() if name.endswith("_seconds")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="gsm8k")
    ways = list(WAYS)[1:]
    parser.add_argument("--ways", nargs="*", choices=[*ways, "compiled"], default=ways, help="compiled is ignored")
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    config = grpo.Config(prompts_per_step=work.prompts, group_size=work.samples, max_new_tokens=work.new_tokens)
    own, sampler = loop_of(config, build(work.shape), work.prompt_length), build(work.shape)
    stock_tokens = PASS_ROWS // work.samples * (work.prompt_length + work.samples * work.new_tokens)
    stock = changed(own, micro_batch_tokens=stock_tokens)

    loops: dict[str, tuple[Loop, dict[str, Any]]] = {"ours": (own, {})}
    prompts = [own[0]._task.prompt_ids(problem) for problem in own[0].problems]
    for way in "static", "eager":
        if way in args.ways:
            cache = "static" if way == "static" else "dynamic"
            loops[way] = stock, {"generate": partial(stock_generate, sampler, cache), "score": stock_score}
            for _ in range(2 if way == "static" else 1):  # compiles and captures, or plans cuDNN for each length
                hf_generate(sampler, prompts, work.samples, work.new_tokens, cache_implementation=cache)
    wait_for_turn()

    ours = None
    for way, (loop, peers) in loops.items():
        measure(loop, 1, {"score": stock_score} if peers else {})  # warms the update
        seconds = measure(loop, STEPS[way], peers)
        ours = ours or seconds["step_seconds"]
        record(way=WAYS[way], **seconds, over_ours=seconds["step_seconds"] / ours)


if __name__ == "__main__":
    main()
