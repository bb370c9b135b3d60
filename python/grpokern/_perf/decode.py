"""A rollout at a fixed batch: its time, and the mean decode step op by op against the roofline."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

import torch

from grpokern._base.checks import ROWS_AT_ONCE
from grpokern._models.decoder import describe
from grpokern._models.reader import read_weights, survey_weights
from grpokern._perf.costs import Cost, experts_touched, step_costs
from grpokern._perf.device import Ceilings, energy_of, measure_ceilings, seconds_of
from grpokern._perf.trace import Launch, busy_seconds, charges, replays, trace
from grpokern._rollout import core
from grpokern._rollout.generate import generate


class Kernel(TypedDict):
    name: str
    launches: float  # in a step
    seconds: float
    registers: int | None
    local_bytes: int | None


class Op(TypedDict):
    name: str
    calls: int
    seconds: float
    minimum_bytes: float
    moved_bytes: float
    flops: float
    roofline_seconds: float
    bound: str
    kernels: list[Kernel]


class Decode(TypedDict):
    prompts: int
    group_size: int
    prompt_tokens: float  # the mean
    new_tokens: int
    dtype: str
    ceilings: Ceilings
    rollout_seconds: float
    setup_seconds: float  # all but the decode steps: prefill, copies of weights, graph capture
    step_seconds: float
    tokens_per_second: float
    kv_cache_bytes: int
    joules_per_token: float | None
    watts: float | None
    traced_step_seconds: float
    busy_seconds: float | None  # of a traced step
    busy_share: float | None
    ops: list[Op]


class _Heard(NamedTuple):
    at: float
    op: str | None
    kernel: str | None
    registers: int
    local_bytes: int
    prompt_keys: int


class _Traced(NamedTuple):
    """The mean step."""

    seconds: float
    busy_seconds: float | None
    calls: Counter[str]
    ops: Mapping[str, float]
    kernels: Mapping[str, list[Kernel]]
    prompt_keys: int  # that the engine's plan reads, for each KV head


class DecodeProfiler:
    """Takes the plain timings when it is made. `finish` traces, and gives the result."""

    def __init__(self, model: Any, prompts: list[list[int]], n: int, new_tokens: int, **sampling: Any) -> None:
        self._model, self._new_tokens = describe(model), new_tokens
        device = self._model.decoder.device
        self._n = min(n, ROWS_AT_ONCE[device.type])
        self._prompts = prompts[: ROWS_AT_ONCE[device.type] // self._n]
        sampling |= {"n": self._n, "max_new_tokens": new_tokens, "eos_token_id": [], "seed": 0, "progress": False}
        self._rollout = partial(generate, model, self._prompts, **sampling)
        first = self._rollout()  # it also warms up
        self._stats, self._touched = first.stats, experts_touched(first)
        if self._stats.steps > new_tokens or self._stats.preemptions:
            raise MemoryError("the KV cache of this batch does not fit in memory at once: profile fewer prompts")

        repeats = 2 if device.type == "cuda" else 1
        self._whole = min(seconds_of(self._rollout, device) for _ in range(repeats))
        self._first = min(seconds_of(partial(self._rollout, max_new_tokens=1), device) for _ in range(repeats))
        self._energy = energy_of(self._rollout, device)
        self._dtype = survey_weights(self._model, None).dtype
        self._ceilings = measure_ceilings(device, self._dtype)

    def finish(self) -> Decode:
        device = self._model.decoder.device
        traced = (trace_gpu if device.type == "cuda" else _trace_cpu)(self._rollout, device, self._new_tokens)
        lengths, own = [len(ids) for ids in self._prompts], (self._new_tokens + 1) / 2
        head_sums = device.type == "cuda" and all(kernel["name"] != "tile_sums" for kernel in traced.kernels["sample"])
        weights = read_weights(self._model, None)
        keys = sum(len(ids) - 1 for ids in set(map(tuple, self._prompts))), traced.prompt_keys
        costs = step_costs(weights, lengths, self._n, own, traced.calls["norm"], head_sums, keys, self._touched)
        step = (self._whole - self._first) / (self._new_tokens - 1)
        if traced.busy_seconds is None:  # timestamps cost a CPU nothing, and are steadier than a difference
            step = traced.seconds
        return Decode(
            prompts=len(lengths),
            group_size=self._n,
            prompt_tokens=sum(lengths) / len(lengths),
            new_tokens=self._new_tokens,
            dtype=str(self._dtype).removeprefix("torch."),
            ceilings=self._ceilings,
            rollout_seconds=self._whole,
            setup_seconds=max(0.0, self._first - step),
            step_seconds=step,
            tokens_per_second=self._stats.tokens / self._whole,
            kv_cache_bytes=self._stats.kv_cache_bytes,
            joules_per_token=self._energy[0] / self._stats.tokens if self._energy else None,
            watts=self._energy[1] if self._energy else None,
            traced_step_seconds=traced.seconds,
            busy_seconds=traced.busy_seconds,
            busy_share=None if traced.busy_seconds is None else traced.busy_seconds / traced.seconds,
            ops=[_op(name, traced, costs.get(name, Cost()), self._ceilings) for name in traced.ops],
        )


def _trace_cpu(rollout: Callable[[], object], _: torch.device, new_tokens: int) -> _Traced:
    with _listening() as heard:
        rollout()
    ops: dict[str, float] = defaultdict(float)
    for event, following in pairwise(heard):
        if event.op and event.op != "end":
            ops[event.op] += (following.at - event.at) / new_tokens
    return _Traced(
        (heard[-1].at - heard[0].at) / new_tokens, None, _first_step(heard)[0], ops, {}, heard[0].prompt_keys
    )


def trace_gpu(rollout: Callable[[], object], device: torch.device, new_tokens: int) -> _Traced:
    with _listening() as heard:
        spans, _ = trace(rollout, device)
    calls, launches = _first_step(heard)
    steps = list(replays(spans, launches))
    if len(steps) < new_tokens:
        raise OSError(
            f"torch.profiler recorded {len(steps)} whole decode steps of {new_tokens}. Another profiler may "
            "hold CUPTI; if none does, its buffers are full: ask for fewer new tokens"
        )
    seconds: dict[Launch, float] = defaultdict(float)
    counts: Counter[Launch] = Counter()
    for step in steps:
        for launch, charge in charges(step):
            seconds[launch] += charge / len(steps)
            counts[launch] += 1
    kernels = defaultdict(list)
    for launch, total in seconds.items():
        op, name, registers, local_bytes = launch
        each = counts[launch] / len(steps)
        kernels[op].append(
            Kernel(name=name, launches=each, seconds=total, registers=registers, local_bytes=local_bytes)
        )
    ops = {op: sum(kernel["seconds"] for kernel in listed) for op, listed in kernels.items()}
    start, end = steps[0][0][1].start, steps[-1][-1][1].end
    busy = busy_seconds(spans, start, end) / len(steps)
    return _Traced((end - start) / len(steps), busy, calls, ops, kernels, heard[0].prompt_keys)


@contextmanager
def _listening() -> Iterator[list[_Heard]]:
    heard: list[_Heard] = []
    token = core.observer.set(lambda *event: heard.append(_Heard(time.perf_counter(), *event)))
    try:
        yield heard
    finally:
        core.observer.reset(token)


def _first_step(heard: list[_Heard]) -> tuple[Counter[str], list[Launch]]:
    """How often each op runs, and the kernels in order. At a fixed batch every step is like it."""
    ops, launches = [], []
    for _, op, kernel, registers, local_bytes, _ in heard:
        if op == "end":
            break
        if op:
            ops.append(op)
        elif kernel:
            launches.append(Launch(ops[-1], kernel, *(() if registers < 0 else (registers, local_bytes))))
    return Counter(ops), launches


def _op(name: str, traced: _Traced, cost: Cost, ceilings: Ceilings) -> Op:
    kernels, moved = traced.kernels.get(name, []), cost.minimum + cost.extra
    limits = {
        "memory": moved / ceilings["bytes_per_second"],
        "arithmetic": cost.flops / ceilings["flops_per_second"],
        "latency": sum(kernel["launches"] for kernel in kernels) * (ceilings["launch_seconds"] or 0),
    }
    return Op(
        name=name,
        calls=traced.calls[name],
        seconds=traced.ops[name],
        minimum_bytes=cost.minimum,
        moved_bytes=moved,
        flops=cost.flops,
        roofline_seconds=max(cost.minimum / ceilings["bytes_per_second"], limits["arithmetic"]),
        bound=max(limits, key=limits.__getitem__),
        kernels=kernels,
    )
