"""A profile as text."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from grpokern._perf.attribution import REST
from grpokern._perf.decode import Decode, Kernel
from grpokern._perf.profile import Report
from grpokern._perf.step import Step
from grpokern._perf.update import Update, UpdateOp

_WIDTH = 110
_KERNELS_SHOWN = 5  # of an op


def as_text(report: Report) -> str:
    parts = [f"{report['model']} on {report['device']}"]
    if report["step"]:
        parts += _step(report["step"], report["data"])
    if update := report.get("update"):
        parts += _update(update)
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


def _update(update: Update) -> Iterator[str]:
    passes = f"{update['passes']} {'pass' if update['passes'] == 1 else 'passes'}"
    text = (
        f"The update, forward and backward: {update['rows']} rows, packed into {update['tokens']:,} tokens in "
        f"{passes}. It takes {update['seconds'] * 1e3:,.1f} ms"
    )
    text += "." if update["busy_share"] is None else f", and the GPU is busy for {update['busy_share']:.1%} of that."
    if update["layers_on_modules"]:
        text += (
            f" {update['layers_on_modules']} of {update['layers']} layers run on the model's own modules, since "
            f"{update['why_on_modules']}. Their time is in '{REST}'."
        )
    yield _wrap(text)
    if update["why_no_ops"]:
        yield _wrap(
            f"There is no table of its ops, since torch.profiler's trace does not match them: {update['why_no_ops']}. "
            "Another profiler may hold CUPTI; if none does, its buffers may be full: profile fewer prompts."
        )
    else:
        yield _columns(_update_rows(update))


def _update_rows(update: Update) -> Iterator[list[str]]:
    ops, busy = update["ops"], update["busy_seconds"]
    total = max(update["seconds"], busy or 0)
    heads = ["op" if busy is None else "op, kernel", "calls", "ms", "share", "TFLOP/s", "GB/s", "roofline"]
    heads += ["registers", "spilled B"] * (busy is not None)

    def row(name: str, calls: float, seconds: float, *rest: str) -> list[str]:
        cells = [name, f"{calls:g}" if calls else "", f"{seconds * 1e3:,.2f}", f"{seconds / total:.1%}", *rest]
        return cells + [""] * (len(heads) - len(cells))

    def rates(chosen: list[UpdateOp], seconds: float) -> list[str]:
        flops, size = sum(op["flops"] for op in chosen), sum(op["minimum_bytes"] for op in chosen)
        if not (size and seconds):
            return [""] * 3
        least = sum(op["roofline_seconds"] for op in chosen)
        arithmetic = f"{flops / seconds / 1e12:.3g}" if flops else ""
        return [arithmetic, f"{size / seconds / 1e9:,.1f}", f"{least / seconds:.0%}"]

    yield heads
    for op in ops:
        kernels, cells = op["kernels"], rates([op], op["seconds"])
        if len(kernels) == 1:
            yield row(
                f"{op['name']}, {kernels[0]['name']}", op["calls"], op["seconds"], *cells, *_resources(kernels[0])
            )
            continue
        yield row(op["name"], op["calls"], op["seconds"], *cells)
        for kernel in kernels[:_KERNELS_SHOWN]:
            yield row(f"  {kernel['name']}", kernel["launches"], kernel["seconds"], "", "", "", *_resources(kernel))
        if others := kernels[_KERNELS_SHOWN:]:
            yield row(f"  {len(others)} more", sum(k["launches"] for k in others), sum(k["seconds"] for k in others))
    if busy is not None:
        yield row("GPU idle", 0, total - busy)
    yield row("the update", 0, total, *([""] * 3 if update["layers_on_modules"] else rates(ops, total)))


def _resources(kernel: Kernel) -> list[str]:
    return [] if kernel["registers"] is None else [str(kernel["registers"]), str(kernel["local_bytes"])]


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
            yield row(f"{op['name']}, {kernel['name']}", kernel["launches"], op["seconds"], *cells, *_resources(kernel))
            continue
        yield row(op["name"], op["calls"], op["seconds"], *cells)
        for kernel in kernels:
            yield row(f"  {kernel['name']}", kernel["launches"], kernel["seconds"], *[""] * 5, *_resources(kernel))
    calls = sum(sum(kernel["launches"] for kernel in op["kernels"]) or op["calls"] for op in ops)
    yield row("a step", calls, total, *counted(*(sum(column) for column in zip(*figures, strict=True))))
