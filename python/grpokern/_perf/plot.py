"""A profile as a picture."""

from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grpokern._perf.decode import Decode
from grpokern._perf.profile import Report
from grpokern._perf.step import Step

_COLOURS = {"memory": "#0072b2", "arithmetic": "#d55e00", "latency": "#999999"}


def save_plot(report: Report, path: Path) -> None:
    step = report["step"]
    figure = Figure(figsize=(13.5 if step else 10, 3.8), layout="constrained")
    figure.suptitle(f"{report['model']} on {report['device']}", fontsize="medium", parse_math=False)
    *first, ops, roofline = figure.subplots(1, 3 if step else 2)
    if step:
        _draw_phases(first[0], step)
    _draw_ops(ops, report["decode"])
    _draw_roofline(roofline, report["decode"])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _draw_phases(axes: Axes, step: Step) -> None:
    names = [phase["name"] for phase in step["phases"]]
    axes.barh(names, [phase["seconds"] for phase in step["phases"]], color="#b8d8c9", label="elapsed")
    if busy := [seconds for phase in step["phases"] if (seconds := phase["gpu_busy_seconds"]) is not None]:
        axes.barh(names, busy, 0.4, color="#00795a", label="GPU busy")
        axes.legend(frameon=False, fontsize="small")
    axes.invert_yaxis()
    axes.set(title=f"A training step: {step['seconds']:.3g} s", xlabel="seconds")


def _draw_ops(axes: Axes, decode: Decode) -> None:
    ops = decode["ops"]
    for bound, colour in _COLOURS.items():
        if places := [place for place, op in enumerate(ops) if op["bound"] == bound]:
            axes.barh(places, [ops[place]["seconds"] * 1e3 for place in places], color=colour, label=bound)
    axes.plot([op["roofline_seconds"] * 1e3 for op in ops], range(len(ops)), "k|", markersize=14, label="roofline")
    axes.set_yticks(range(len(ops)), [op["name"] for op in ops])
    axes.invert_yaxis()
    axes.set(title=f"A decode step: {decode['step_seconds'] * 1e3:.3g} ms", xlabel="ms")
    axes.legend(frameon=False, fontsize="small")


def _draw_roofline(axes: Axes, decode: Decode) -> None:
    bandwidth, peak = decode["ceilings"]["bytes_per_second"], decode["ceilings"]["flops_per_second"]
    ridge = peak / bandwidth
    ends = [ridge]
    for op, marker in zip(decode["ops"], cycle("+xo*sD^vP"), strict=False):
        if op["flops"] and op["seconds"]:
            point = op["flops"] / op["moved_bytes"], op["flops"] / op["seconds"] / 1e12
            axes.plot(*point, marker, color=_COLOURS[op["bound"]], fillstyle="none", label=op["name"])
            ends.append(point[0])
    intensities = [min(ends) / 2, ridge, max(ends) * 4]
    axes.loglog(intensities, [min(peak, x * bandwidth) / 1e12 for x in intensities], "k", linewidth=1)
    axes.set(title="Against the measured roofline", xlabel="FLOPs for each byte moved", ylabel="TFLOP/s")
    axes.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
