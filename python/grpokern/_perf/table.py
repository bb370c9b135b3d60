"""A profile as text."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from grpokern._perf.decode import Decode, Kernel
from grpokern._perf.profile import Report
from grpokern._perf.step import Step

_WIDTH = 110


def as_text(report: Report) -> str:
    parts = [f"{report['model']} on {report['device']}"]
    if report["step"]:
        parts += _step(report["step"], report["data"])
    parts += _decode(report["decode"])
    parts.append("\n".join(["Advice", *(_wrap(f"- {sentence}", "  ") for sentence in report["advice"])]))
    return "\n\n".join(parts)


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _columns(rows: Iterable[Sequence[str]]) -> str:
    """The first column is set left, and the others right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip() for first, *rest in rows
    )


def _step(step: Step, data: str | None) -> Iterator[str]:
    workload = "random prompts, with full-length responses and mixed rewards in every group"
    if data is not None:
        mixed = 1 - step["zero_advantage_share"]
        workload = f"{data}, with a mean response of {step['mean_length']:.0f} tokens and {mixed:.0%} of groups mixed"
    memory = ""
    if step["peak_bytes"] and step["device_bytes"]:
        memory = f" Memory peaks at {step['peak_bytes'] / 2**30:.1f} of {step['device_bytes'] / 2**30:.0f} GiB."
    yield _wrap(f"A training step on {workload}.{memory}")

    def row(name: str, seconds: float, busy: float | None) -> list[str]:
        cells = [name, f"{seconds * 1e3:,.1f}", f"{seconds / step['seconds']:.0%}"]
        return cells if busy is None else [*cells, f"{busy * 1e3:,.1f}", f"{busy / seconds:.0%}"]

    rows = [row(phase["name"], phase["seconds"], phase["gpu_busy_seconds"]) for phase in step["phases"]]
    busy = [seconds for phase in step["phases"] if (seconds := phase["gpu_busy_seconds"]) is not None]
    heads = ["phase", "ms", "share", "GPU busy ms", "of the phase"][: len(rows[0])]
    yield _columns([heads, *rows, row("a step", step["seconds"], sum(busy) if busy else None)])


def _decode(decode: Decode) -> Iterator[str]:
    ceilings, step = decode["ceilings"], decode["step_seconds"]
    yield _wrap(
        f"A rollout at full batch: {decode['prompts']} {'prompt' if decode['prompts'] == 1 else 'prompts'} "
        f"of {decode['prompt_tokens']:.0f} tokens x "
        f"{decode['group_size']} samples of {decode['new_tokens']} tokens, in {decode['dtype']}. It takes "
        f"{decode['rollout_seconds']:.3f} s: {decode['setup_seconds'] * 1e3:.1f} ms of prefill and set-up, and "
        f"{step * 1e3:.3f} ms a decode step. That is {decode['tokens_per_second']:,.0f} tokens a second, with a KV "
        f"cache of {decode['kv_cache_bytes'] / 2**20:,.0f} MiB."
    )
    yield _columns(_op_rows(decode))

    launch = "" if ceilings["launch_seconds"] is None else f", {ceilings['launch_seconds'] * 1e6:.2f} us a launch"
    notes = [
        f"Ceilings measured in this run: {ceilings['bytes_per_second'] / 1e9:,.0f} GB/s by a copy, "
        f"{ceilings['flops_per_second'] / 1e12:.3g} TFLOP/s by a large product{launch}. Bytes and FLOPs are counted "
        "from shapes, not measured: the minimum is the weights and the live KV with each prompt once, and the bytes "
        "moved add activations, logits and prompts read again."
    ]
    if decode["busy_seconds"] is None:
        notes.append("Kernels, registers, spills, launch latency, busy time and energy need a GPU.")
    else:
        notes.append(
            f"The GPU is busy for {decode['busy_share']:.1%} of decode under the profiler, which slows launches: "
            f"{decode['busy_seconds'] * 1e3:.3f} ms of a step that then takes "
            f"{decode['traced_step_seconds'] * 1e3:.3f} ms."
        )
        notes.append(
            "NVML gives no energy reading for this GPU."
            if decode["joules_per_token"] is None
            else f"The board draws {decode['watts']:.0f} W, or {decode['joules_per_token']:.3g} J a token."
        )
    yield "\n".join(map(_wrap, notes))


def _op_rows(decode: Decode) -> Iterator[list[str]]:
    ops, gpu = decode["ops"], decode["busy_share"] is not None
    total = sum(op["seconds"] for op in ops)

    def row(name: str, calls: float, seconds: float, *rest: str) -> list[str]:
        cells = [name, f"{calls:g}", f"{seconds * 1e6:,.1f}", f"{seconds / total:.0%}", *rest]
        return (cells + [""] * len(heads))[: len(heads)]

    def counted(seconds: float, minimum: float, moved: float, flops: float, roofline: float) -> list[str]:
        share = f"{roofline / seconds:.0%}" if seconds else ""
        return [f"{minimum / 1e6:,.1f}", f"{moved / 1e6:,.1f}", f"{flops / 1e9:,.2f}", share]

    def resources(kernel: Kernel) -> list[str]:
        return [] if kernel["registers"] is None else [str(kernel["registers"]), str(kernel["local_bytes"])]

    heads = ["op, kernel" if gpu else "op", "calls", "us", "share", "min MB", "moved MB", "GFLOP", "roofline", "bound"]
    heads += ["registers", "spilled B"] * gpu
    yield heads
    figures = [
        (op["seconds"], op["minimum_bytes"], op["moved_bytes"], op["flops"], op["roofline_seconds"]) for op in ops
    ]
    for op, own in zip(ops, figures, strict=True):
        kernels, cells = op["kernels"], [*counted(*own), op["bound"]]
        if len(kernels) == 1:
            (kernel,) = kernels
            yield row(f"{op['name']}, {kernel['name']}", kernel["launches"], op["seconds"], *cells, *resources(kernel))
            continue
        yield row(op["name"], op["calls"], op["seconds"], *cells)
        for kernel in kernels:
            yield row(f"  {kernel['name']}", kernel["launches"], kernel["seconds"], *[""] * 5, *resources(kernel))
    calls = sum(sum(kernel["launches"] for kernel in op["kernels"]) or op["calls"] for op in ops)
    yield row("a step", calls, total, *counted(*(sum(column) for column in zip(*figures, strict=True))))
