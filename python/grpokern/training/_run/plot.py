"""A run's metrics as one picture."""

from typing import IO, Any

import numpy as np

from grpokern.training._clock import PHASES
from grpokern.training._evaluation import Z

_PANELS = {
    "Reward": ["reward"],
    "Completion length, tokens": ["length"],
    "Shares": ["truncated_share", "zero_advantage_share", "clip_fraction"],
    "Entropy, nats": ["entropy"],
    "Gradient norm": ["grad_norm"],
    "Seconds a step": [f"{phase}_seconds" for phase in PHASES],
    "Log-prob gap to the rollout": ["logprob_gap"],
    "KL from the start, nats": ["kl"],
}


def draw(file: IO[bytes], metrics: list[dict[str, Any]], evaluations: list[dict[str, Any]]) -> None:
    # Not pyplot, which would open a window or take over a notebook's figure.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def column(records: list[dict[str, Any]], key: str) -> Any:
        return np.array([record.get(key) for record in records], float)  # None is a gap in the line

    figure = Figure(figsize=(15, 7))
    figure.subplots_adjust(0.05, 0.08, 0.98, 0.94, 0.25, 0.35)
    steps, marker = column(metrics, "step"), "." if len(metrics) < 50 else ""
    for place, (title, keys) in enumerate(_PANELS.items(), 1):
        if not any(key in record for record in metrics for key in keys):
            continue
        axes = figure.add_subplot(2, 4, place, title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for key in keys:
            label = "training" if key == "reward" else key.rpartition("_")[0].replace("_", " ")
            axes.plot(steps, column(metrics, key), marker=marker, linewidth=1, label=label)
        if keys == ["reward"] and evaluations:
            at, reward, stderr = (column(evaluations, key) for key in ("step", "reward", "reward_stderr"))
            axes.errorbar(at, reward, Z * stderr, fmt="o", capsize=3, label="held out, 95%")
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize="small")
    figure.savefig(file, format="png", dpi=90)
