"""A step's batch, forward and backward: its time, and each op against the roofline."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import torch
from torch.profiler import record_function

from grpokern import grpo
from grpokern._models.decoder import describe
from grpokern._models.trained import Unfit, trained_layers
from grpokern._perf import attribution
from grpokern._perf.attribution import HEAD, HEAD_BACKWARD, MARK, OUTSIDE, REST, WHOLE, Mismatch
from grpokern._perf.costs import Cost
from grpokern._perf.decode import Kernel
from grpokern._perf.device import Ceilings, seconds_of
from grpokern._perf.trace import Launch, busy_seconds, trace_all
from grpokern._score.layer import observed
from grpokern._score.packing import Packed, pack, read_rows
from grpokern.training import Batch, Pass, Setup

# For each key that a query sees and each of its values. Backward computes the scores again, then four more products.
_ATTENTION_FLOPS = {"attention": 4, "attention backward": 10}


class UpdateOp(TypedDict):
    name: str
    calls: int
    seconds: float
    minimum_bytes: float
    flops: float
    roofline_seconds: float
    kernels: list[Kernel]  # the longest first


class Update(TypedDict):
    rows: int
    tokens: int  # as packed
    passes: int
    layers: int
    layers_on_modules: int
    why_on_modules: str | None
    seconds: float
    busy_seconds: float | None
    busy_share: float | None
    ops: list[UpdateOp]
    why_no_ops: str | None


class _Begun(NamedTuple):
    op: str
    cost: Cost
    pass_number: int


class UpdateProfiler:
    """Takes the plain timing when it is made. `finish` traces, and gives the result."""

    def __init__(self, setup: Setup, batch: Batch) -> None:
        self._setup, self._batch, self._model = setup, batch, describe(setup.model)
        self._passes: list[Pass] = []
        self._heard: list[Launch] = []
        self._begun: list[_Begun] = []
        self._gpu = setup.device.type == "cuda"
        # Marks cost a CPU little, so its time is the traced one, to which the ops add up.
        self._seconds = min(seconds_of(self._run, setup.device) for _ in range(2)) if self._gpu else None

    def finish(self, ceilings: Ceilings) -> Update:
        with observed(self._hear):
            spans, host = trace_all(self._run, self._setup.device)
        vocab = self._model.vocab
        packs = [
            pack(read_rows("prompts", rows.prompt_ids, vocab), read_rows("completions", rows.completion_ids, vocab))
            for rows in self._passes
        ]
        whole = next((span for span in host if span.name == WHOLE), None)
        if whole is None:
            raise OSError("torch.profiler recorded nothing of the update. Another profiler may be running")
        seconds = self._seconds or whole.end - whole.start
        busy: float | None = None
        try:
            changes = attribution.timeline(host, self._heard)
            if self._gpu:
                charges = attribution.device_charges(changes, host, spans)
                busy = busy_seconds(spans, -math.inf, math.inf)
            else:
                charges = list(attribution.host_charges(changes, whole))
            calls = Counter(begun.op for begun in self._begun)
            calls.update(launch.op for _, launch in changes if launch.op in (HEAD, HEAD_BACKWARD))
            ops, why_no_ops = list(_ops(charges, calls, self._costs(packs), ceilings)), None
        except Mismatch as error:
            ops, why_no_ops = [], str(error)
        layers = trained_layers(self._setup.model, self._model, self._setup.device, autocast=True)
        unfit = [layer for layer in layers if isinstance(layer, Unfit)]
        return Update(
            rows=sum(len(rows.prompt_ids) for rows in self._passes),
            tokens=sum(len(packed.tokens) for packed in packs),
            passes=len(packs),
            layers=len(self._model.layers),
            layers_on_modules=len(unfit),
            why_on_modules=unfit[0].reason(self._model) if unfit else None,
            seconds=seconds,
            busy_seconds=busy,
            busy_share=None if busy is None else min(1.0, busy / seconds),  # tracing stretches each kernel a little
            ops=ops,
            why_no_ops=why_no_ops,
        )

    def _run(self) -> None:
        setup, config = self._setup, self._setup.config
        size = config.prompts_per_step // config.mini_batches
        self._passes = []
        with record_function(WHOLE):
            for first in range(0, config.prompts_per_step, size):
                setup.run_passes(self._batch, range(first, first + size), self._one_pass)
                setup.model.zero_grad()

    def _one_pass(self, rows: Pass) -> None:
        self._passes.append(rows)
        grpo._score(self._setup, self._setup.model, rows, entropy=True).logprobs.mean().backward()

    def _hear(self, op: str | None, kernel: str | None, registers: int, local: int, flops: float, size: float) -> None:
        if op == "end":
            launch = OUTSIDE
        elif op:
            launch = Launch(op, "")
            self._begun.append(_Begun(op, Cost(size, flops=flops), len(self._passes) - 1))
        else:
            launch = Launch(self._begun[-1].op, kernel or "", *(() if registers < 0 else (registers, local)))
        with record_function(f"{MARK}{len(self._heard)}"):
            self._heard.append(launch)

    def _costs(self, packs: list[Packed]) -> dict[str, Cost]:
        model = self._model
        # Of a layer on average: its queries' width times the keys that they see, which are a row's up to each token.
        seen = [
            sum(
                (a.block.inputs[0].outputs >> a.gated)
                * int((packed.positions + 1).clip(None, a.window or packed.tokens.size).sum())
                for a in model.attentions
            )
            / len(model.attentions)
            for packed in packs
        ]
        costs: dict[str, Cost] = defaultdict(Cost)
        for op, cost, number in self._begun:
            costs[op] += cost + Cost(flops=_ATTENTION_FLOPS.get(op, 0) * seen[number])

        # Forward finds a frozen head's gradient at once. A trained head's backward computes the logits again.
        trained = any(parameter.requires_grad for parameter in model.frame.head.module.parameters())
        size = (torch.bfloat16 if self._gpu else torch.float32).itemsize
        for packed in packs:
            targets = len(packed.targets)
            read, product = (model.vocab + targets) * model.width * size, 2 * targets * model.vocab * model.width
            costs[HEAD] += Cost(read, flops=(1 if trained else 2) * product)
            costs[HEAD_BACKWARD] += Cost(2 * read, flops=(3 if trained else 2) * product)
        return costs


def _ops(
    charges: list[tuple[Launch, float]], calls: Counter[str], costs: dict[str, Cost], ceilings: Ceilings
) -> Iterator[UpdateOp]:
    times: dict[str, dict[Launch, list[float]]] = {op: defaultdict(list) for op in (*calls, REST)}
    for launch, seconds in charges:
        times[launch.op][launch].append(seconds)
    for op, launches in times.items():
        cost = costs.get(op, Cost())
        kernels = [
            Kernel(name=name, launches=len(each), seconds=sum(each), registers=registers, local_bytes=local_bytes)
            for (_, name, registers, local_bytes), each in launches.items()
            if name
        ]
        least = max(cost.minimum / ceilings["bytes_per_second"], cost.flops / ceilings["flops_per_second"])
        yield UpdateOp(
            name=op,
            calls=calls[op],
            seconds=sum(map(sum, launches.values())),
            minimum_bytes=cost.minimum,
            flops=cost.flops,
            roofline_seconds=least,
            kernels=sorted(kernels, key=lambda kernel: -kernel["seconds"]),
        )
