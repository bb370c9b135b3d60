"""Draws the README's plots from the JSON that run.py wrote. It needs no GPU."""

import argparse
import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
RESULTS, PLOT = DOCS / "benchmarks.json", DOCS / "benchmarks.svg"
OURS, PEER, FLOOR = "#0072b2", "#a6a6a6", "#222222"
PHASES = {"rollout": OURS, "reward": "#009e73", "update": "#e69f00", "optimizer": "#cc79a7", "rest": PEER}
TRL_WAYS = {"patched": "grpokern", "stock": "stock", "batching": "continuous batching", "vllm": "with vLLM"}

Rows = list[dict[str, Any]]


def draw_rollouts(axes: Axes, rows: Rows) -> None:
    ms = {(row["workload"], row["way"]): row["ms"] for row in rows}
    names = [name for name, way in ms if way == "compiled graph"]
    for offset, way, colour in (-0.2, "grpokern", OURS), (0.2, "compiled graph", PEER):
        places = [place + offset for place in range(len(names))]
        ratios = [ms[name, way] / ms[name, "floor"] for name in names]
        label = way if colour == OURS else "PyTorch, compiled, in one CUDA graph"
        bars = axes.barh(places, ratios, 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{ms[name, way]:.3g} ms" for name in names], padding=3, fontsize="small")
    axes.axvline(1, color=FLOOR, linewidth=1, linestyle="--", label="memory floor")
    shapes = {row["workload"]: row["shape"] for row in rows}
    axes.set_yticks(range(len(names)), [f"{name}\n{shapes[name]}" for name in names], fontsize="small")
    axes.set(title="A decode step", xlabel="time, in multiples of the floor")


def draw_engines(axes: Axes, rows: Rows) -> None:
    over = {(row["case"], row["way"]): row["over_ours"] for row in rows if "over_ours" in row}
    names = [name for name, way in over if way == "vLLM"]
    for offset, way, label, colour in (-0.2, "vLLM", "wall time", PEER), (0.2, "vLLM, GPU time", "GPU time", OURS):
        places, ratios = [place + offset for place in range(len(names))], [over[name, way] for name in names]
        axes.bar_label(axes.barh(places, ratios, 0.38, color=colour, label=label), fmt="%.2fx", padding=3, fontsize=7)
    axes.axvline(1, color=FLOOR, linewidth=1, linestyle="--", label="grpokern's wall time")
    cases = import_module("cases").CASES  # here, since it loads torch, and run.py imports this module first
    axes.set_yticks(range(len(names)), [cases[name].label for name in names], fontsize="small")
    axes.set(title="A whole rollout on vLLM", xlabel="time, in multiples of grpokern's")


def draw_steps(axes: Axes, rows: Rows) -> None:
    draw_phases(axes, {row["way"].replace(", ", ",\n"): row for row in rows}, "step_seconds")
    axes.set(title="A whole training step on gsm8k")


def draw_trl_steps(axes: Axes, rows: Rows) -> None:
    draw_phases(axes, {TRL_WAYS[row["way"]]: row for row in rows if "seconds" in row}, "seconds")
    axes.set(title="A whole GRPOTrainer step")


def draw_phases(axes: Axes, rows: dict[str, dict[str, Any]], total: str) -> None:
    reached = [0.0] * len(rows)
    for phase, colour in PHASES.items():
        if any(seconds := [row.get(f"{phase}_seconds", 0) for row in rows.values()]):
            bars = axes.barh(list(rows), seconds, 0.6, left=reached, color=colour, label=phase)
            reached = [sum(pair) for pair in zip(reached, seconds, strict=True)]
    axes.bar_label(bars, [f"{row[total]:.3g} s" for row in rows.values()], padding=3, fontsize="small")
    axes.tick_params("y", labelsize="small")
    axes.set(xlabel="seconds")


def draw_learning(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes, tests = figure.subplots(), [row for row in rows if row["kind"] == "test"]
    rewards = [100 * float(x) for row in rows if row["kind"] == "training" for x in row["rewards"].split()]
    axes.plot(range(1, len(rewards) + 1), rewards, color=PEER, linewidth=1, label="each step's training problems")
    steps, means, errors = ([row[key] for row in tests] for key in ("step", "reward", "reward_stderr"))
    bars = [196 * error for error in errors]
    axes.errorbar(steps, [100 * mean for mean in means], bars, fmt="o-", color=OURS, capsize=3, label="test set, 95%")
    axes.set(title="GSM8K, sampled at temperature 1", xlabel="step", ylabel="right answers, %")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "grpokern"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw(results: dict[str, Any], path: Path) -> None:
    """The learning curve goes beside `path`."""
    if rows := results.get("gsm8k", {}).get("rows"):
        draw_learning(rows, path.with_stem("gsm8k"))

    def has(table: str, way: str) -> bool:
        return any(row["way"] == way and "seconds" in row for row in results.get(table, {}).get("rows", []))

    panels: dict[str, Callable[[Axes, Rows], None]] = {}
    panels |= {"engines": draw_engines} if has("engines", "vLLM, GPU time") else {"rollout": draw_rollouts}
    panels |= {"trl_step": draw_trl_steps} if has("trl_step", "vllm") else {"train_step": draw_steps}
    names = [name for name in panels if results.get(name, {}).get("rows")]
    if not names:
        print(f"No plot: it needs the table {' or '.join(panels)}")
        return
    heights = [5.4 if name == "engines" else 1.9 if name == "trl_step" else 3.2 for name in names]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    for name, axes in zip(names, figure.subplots(len(names), squeeze=False, height_ratios=heights)[:, 0], strict=True):
        panels[name](axes, results[name]["rows"])
        axes.invert_yaxis()
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(", ".join(sorted({results[name]["device"] for name in names})), fontsize="medium")
    save(figure, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=PLOT)
    args = parser.parse_args()
    draw(json.loads(args.json.read_text()), args.plot)
