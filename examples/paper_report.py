"""The table and the figure of `examples.paper`."""

import math
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

PLAIN, LOCAL, REMOTE = "No normalization", "nn.BatchNorm1d", "RemoteBatchNorm"
PERCENTILES = (15, 50, 85)

# The local layer is a wide, pale line, so that the remote one can be seen to lie on it.
_STYLES: dict[str, dict[str, Any]] = {
    PLAIN: {"color": "#d55e00", "linewidth": 1.2},
    LOCAL: {"color": "#a6d3f2", "linewidth": 4.5},
    REMOTE: {"color": "#0b4f8a", "linewidth": 1.2},
}


class Run(NamedTuple):
    steps: np.typing.NDArray[np.int64]
    accuracy: np.typing.NDArray[np.float64]
    percentiles: np.typing.NDArray[np.float64]  # [tests, 3], of one sigmoid's input

    def steps_to(self, target: float) -> float:
        """Infinite if the run never got there."""
        return float(min(self.steps[self.accuracy >= target], default=math.inf))


Results = dict[float, dict[str, list[Run]]]  # by learning rate and variant, one run a seed


def summary(results: Results, target: float) -> str:
    lines = [
        f"| Learning rate | Variant | Steps to {target * 100:g}%, median | By seed | Final accuracy, mean |",
        "|---|---|---|---|---|",
    ]
    for rate, variants in results.items():
        for variant, runs in variants.items():
            needed = [run.steps_to(target) for run in runs]
            final = np.mean([run.accuracy[-1] for run in runs])
            lines.append(
                f"| {rate:g} | {variant} | {_steps(median(needed))} | {' / '.join(map(_steps, needed))} "
                f"| {final:.1%} at step {runs[0].steps[-1]:,} |"
            )
    pairs = [pair for runs in results.values() for pair in zip(runs[LOCAL], runs[REMOTE], strict=True)]
    accuracy_gap = max(np.abs(local.accuracy - remote.accuracy).max() for local, remote in pairs)
    percentile_gap = max(np.abs(local.percentiles - remote.percentiles).max() for local, remote in pairs)
    gaps = f"accuracy {accuracy_gap:.2g}, percentiles {percentile_gap:.2g}"
    return "\n".join([*lines, "", f"Largest gap between {REMOTE} and {LOCAL}: {gaps}"])


def draw(results: Results, target: float) -> Figure:
    figure = Figure(figsize=(12, 0.5 + 3.2 * len(results)), dpi=130, layout="constrained")
    grid = figure.subplots(len(results), 3, squeeze=False, width_ratios=[1.5, 1, 1])
    for (accuracy, without, normalized), (rate, variants) in zip(grid, results.items(), strict=True):
        _draw_accuracy(accuracy, variants, target)
        accuracy.set_ylabel(f"Learning rate {rate:g}", fontsize=12, fontweight="bold")
        normalized.sharex(without)
        normalized.sharey(without)
        for variant, axes in ((PLAIN, without), (LOCAL, normalized), (REMOTE, normalized)):
            _draw_percentiles(axes, variants[variant][0], variant)
    titles = ("Test accuracy\nmean and range of the seeds", "Without BatchNorm", "With BatchNorm")
    for column, (axes, title) in enumerate(zip(grid[0], titles, strict=True)):
        axes.set_title(f"{title}: one sigmoid's input\n15th, 50th and 85th percentile" if column else title, size=10)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        axes.margins(x=0)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in grid[-1]:
        axes.set_xlabel("Training steps")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_accuracy(axes: Axes, variants: dict[str, list[Run]], target: float) -> None:
    axes.set(xscale="log", ylim=(0, 1.09))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.axhline(target, color="#777777", linewidth=0.8, linestyle=":")
    axes.text(0.01, target + 0.01, f"{target * 100:g}%", transform=axes.get_yaxis_transform(), color="#777777", size=9)
    for variant, runs in variants.items():
        accuracy, style = np.array([run.accuracy for run in runs]), _STYLES[variant]
        axes.plot(runs[0].steps, accuracy.mean(0), label=variant, **style)
        if variant != LOCAL:
            color, needed = style["color"], median(run.steps_to(target) for run in runs)
            axes.fill_between(runs[0].steps, accuracy.min(0), accuracy.max(0), color=color, alpha=0.15, linewidth=0)
            if needed < math.inf:
                axes.plot(needed, target, "o", color=color, markeredgecolor="white", zorder=5)
                axes.text(needed, 1.02, f"step {_steps(needed)}", color=color, ha="center", size=9)


def _draw_percentiles(axes: Axes, run: Run, variant: str) -> None:
    axes.set_xscale("log")
    axes.plot(run.steps, run.percentiles, **_STYLES[variant])


def _steps(count: float) -> str:
    return f"{count:,.0f}" if count < math.inf else "not reached"
