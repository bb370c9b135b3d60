"""Whole rollouts beside their peers and the memory floor, in ms a decode step."""

import argparse
from functools import partial
from typing import Any

import torch

from compiled_graph import step_ms
from grpokern._perf.device import measure_ceilings
from harness import record, wait_for_turn
from shapes import DEVICE, GPU, WORKLOADS, build, rollout_of, step_cost
from stock import hf_generate
from timing import Peak, best_seconds


def compiled_graph_ms(name: str, **changes: int) -> float:
    work = WORKLOADS[name]
    return step_ms(work.shape, work.rows, work.prompt_length + work.new_tokens // 2, **changes)


def warm_hf(name: str) -> dict[str, partial[Any]]:
    work = WORKLOADS[name]
    model = build(work.shape)
    eager = partial(hf_generate, model, rollout_of(model, work).args[1], work.samples, tokens=work.new_tokens)
    static = partial(eager, cache_implementation="static")
    eager(), static(), static()  # cuDNN plans for each new length; the graph is compiled, then captured
    return {"HF static cache, compiled": static, "HF eager": eager}


def run(name: str, peers: dict[str, partial[Any]], bandwidth: float) -> None:
    work = WORKLOADS[name]
    model = build(work.shape)
    rollout, peak = rollout_of(model, work), Peak()
    cache = rollout().stats.kv_cache_bytes >> 20  # it also warms up
    ours = 1e3 * best_seconds(rollout) / work.new_tokens

    def report(way: str, ms: float, **more: int) -> None:
        record(workload=name, shape=work.shape, way=way, ms=ms, over_ours=ms / ours, **more)

    report("grpokern", ours, mib_beyond_weights=peak.mib(), kv_mib=cache)
    report("floor", 1e3 * step_cost(model, work).minimum / bandwidth)
    del model, rollout
    torch.cuda.empty_cache()
    if GPU:
        report("compiled graph", compiled_graph_ms(name))
    for way, peer in peers.items():
        report(way, 1e3 * best_seconds(peer, budget=2) / work.new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[x for x in WORKLOADS if x != "tiny"])
    parser.add_argument("--hf", nargs="*", choices=WORKLOADS, default=["gsm8k"], help="where to run HF generate too")
    args = parser.parse_args()
    for name in args.workloads if GPU else []:
        compiled_graph_ms(name, num_hidden_layers=1)
    peers = {name: warm_hf(name) for name in args.workloads if name in args.hf}
    wait_for_turn()
    bandwidth = measure_ceilings(DEVICE, torch.bfloat16)["bytes_per_second"]
    for name in args.workloads:
        run(name, peers.get(name, {}), bandwidth)


if __name__ == "__main__":
    main()
