"""Whole warm rollouts in seconds: ours with log-probs, the memory floor, and vLLM where it is installed.

vLLM takes minutes to start, so as many of its models as fit start side by side. They are timed one at a time.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import grpokern
import vllm_peer
from cases import CASES, Case, Ids, play
from grpokern._base.device import available_bytes
from grpokern._perf.costs import experts_touched
from grpokern._perf.device import measure_ceilings
from harness import record, wait_for_turn
from shapes import DEVICE, build, step_cost, with_lora
from timing import best_seconds

PROCESS_BYTES = 3 << 30  # a peer's context, graphs and activations


class Peer(NamedTuple):
    names: list[str]  # of cases with one model
    cache_bytes: int
    bytes: int  # in all


def time_ours(model: Any, case: Case) -> tuple[float, grpokern.Rollout]:
    """And the last rollout. Several turns share an Engine, as they do in training."""
    rollouts = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {"GRPOKERN_PORTABLE": "1"} if case.portable else {}))
        generate: Callable[..., grpokern.Rollout] = partial(grpokern.generate, model)
        if case.turns > 1:
            generate = stack.enter_context(grpokern.Engine(model, kv_cache_bytes=case.cache_bytes)).generate

        def sample(prompts: list[Ids], n: int, tokens: int) -> list[Ids]:
            rollouts.append(generate(prompts, n=n, max_new_tokens=tokens, eos_token_id=[], progress=False))
            return rollouts[-1].completion_ids

        play(sample, case.shortened())
        return best_seconds(partial(play, sample, case)), rollouts[-1]


def run_ours(names: list[str], bandwidth: float, seconds: dict[str, float]) -> Peer:
    """Fills in `seconds`, and returns what vLLM needs for the same cases."""
    first, cache_bytes = CASES[names[0]], 0
    model = with_lora(build(first.work.shape)) if first.lora else build(first.work.shape)
    for name in names:
        case = CASES[name]
        seconds[name], last = time_ours(model, case)
        report(name, "grpokern", seconds[name], seconds)
        if case.turns == 1:
            floor = case.work.new_tokens * step_cost(model, case.work, experts_touched(last)).minimum / bandwidth
            report(name, "floor", floor, seconds)
        cache_bytes = max(cache_bytes, last.stats.kv_cache_bytes)
    # So that vLLM never has to preempt. With recurrent layers it pads every page to the size of a state.
    cache_bytes = (
        cache_bytes * 2 if "linear_attention" in getattr(model.config, "layer_types", ()) else cache_bytes * 5 // 4
    )
    return Peer(names, cache_bytes, sum(weight.nbytes for weight in model.parameters()) + cache_bytes + PROCESS_BYTES)


def report(name: str, way: str, taken: float, ours: dict[str, float]) -> None:
    record(case=name, way=way, seconds=taken, over_ours=taken / ours[name])


def waves(peers: Iterable[Peer], room: int) -> list[list[Peer]]:
    """Those of a wave fit together. One that is too large by this estimate goes alone."""
    found: list[list[Peer]] = []
    for peer in sorted(peers, key=lambda peer: -peer.bytes):
        if wave := next((wave for wave in found if sum(x.bytes for x in [*wave, peer]) <= room), None):
            wave.append(peer)
        else:
            found.append([peer])
    return found


def run_peers(wave: list[Peer], ours: dict[str, float]) -> None:
    with ExitStack() as stack:
        scratch, spawn = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in wave]
        starts = [
            process.submit(vllm_peer.start, [CASES[name] for name in peer.names], peer.cache_bytes, scratch)
            for peer, process in zip(wave, processes, strict=True)
        ]
        wait(starts)
        for peer, process, start in zip(wave, processes, starts, strict=True):
            for name in (name for name in peer.names if not CASES[name].portable):
                try:  # the other peers have taken minutes to start
                    start.result()
                    figures = process.submit(vllm_peer.measure, CASES[name]).result()
                except Exception as error:
                    record(case=name, way="vLLM", skipped=f"it failed: {error!r}")
                    continue
                for way, taken in figures.items():
                    report(name, way, taken, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if "tiny" not in name])
    parser.add_argument("--alone", action="store_true", help="leave vLLM out")
    args = parser.parse_args()
    by_model = defaultdict(list)
    for name in dict.fromkeys(args.cases):
        by_model[CASES[name].work.shape, CASES[name].lora].append(name)
    wait_for_turn()
    bandwidth, peers = measure_ceilings(DEVICE, torch.bfloat16)["bytes_per_second"], []
    ours: dict[str, float] = {}
    for names in by_model.values():
        peers.append(run_ours(names, bandwidth, ours))
        gc.collect()
        torch.cuda.empty_cache()
    if reason := "--alone" if args.alone else vllm_peer.why_missing():
        record(way="vLLM", skipped=reason)
        return
    wanted = [peer for peer in peers if not all(CASES[name].portable for name in peer.names)]
    for wave in waves(wanted, available_bytes(DEVICE)):
        run_peers(wave, ours)


if __name__ == "__main__":
    main()
