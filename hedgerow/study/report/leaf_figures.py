"""The figures on natural clients. Each takes runs by their labels."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from hedgerow.runs.client_scores import PERCENTILES

from .figures import line_style, logarithmic, panels, short
from .results import Result

Runs = Mapping[str, Result]


def spread(runs: Runs) -> Figure:
    figure = Figure((8, 1.4 + 0.45 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for row, run in enumerate(runs.values()):
        low, lower, middle, upper, high = (100 * share for share in run.scores["accuracy_percentiles"].values())
        axes.hlines([row, row], [low, lower], [high, upper], linewidths=[1.2, 9], colors=["0.3", "lightsteelblue"])
        axes.plot(middle, row, "|", color="black", markersize=13, label="median" if row == 0 else None)
        axes.plot(100 * run.scores["accuracy"], row, "D", color="C1", label="mean by sample" if row == 0 else None)
    axes.set_yticks(range(len(runs)), [short(label) for label in runs])
    axes.set(xlabel="a client's accuracy, %", xlim=(-2, 102), ylim=(len(runs) - 0.5, -0.5))
    axes.grid(alpha=0.3, axis="x")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def percentile_curves(runs: Runs) -> Figure:
    figure, each = panels("", {short(label): [run] for label, run in runs.items()}, "round", "a client's accuracy, %")
    for axes, (run,) in each:
        rounds, *points = run.series["percentiles"].T
        for point, values in reversed(list(zip(PERCENTILES, points, strict=True))):
            axes.plot(rounds, 100 * values, marker=".", linewidth=2 if point == 50 else 1, label=f"{point}th")
        axes.set_ylim(-2, 102)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def hierarchies(runs: Runs) -> Figure:
    groups = sorted({group for run in runs.values() for group in run.scores["accuracy_by_hierarchy"]})
    figure = Figure((9, 1.6 + min(0.24 * len(groups), 30)), layout="constrained")
    axes = figure.subplots()
    for label, run in runs.items():
        shares = [run.scores["accuracy_by_hierarchy"].get(group, np.nan) for group in groups]
        axes.plot(100 * np.array(shares), range(len(groups)), "o", label=short(label))
    axes.set_yticks(range(len(groups)), groups, size=7)
    axes.set(xlabel="accuracy, %", xlim=(0, None), ylim=(len(groups) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def cost_curves(runs: Runs) -> Figure:
    figure = Figure((11, max(3.8, 0.4 * len(runs))), layout="constrained")
    for column, (axes, name) in enumerate(zip(figure.subplots(1, 2, sharey=True), ("FLOPs", "bytes up"), strict=True)):
        for index, (label, run) in enumerate(runs.items()):
            spent = run.series["costs"]
            axes.plot(spent[:, column + 1], 100 * spent[:, 0], marker=".", label=short(label), **line_style(index))
        for target in {run.config.target_accuracy or 0 for run in runs.values()} - {0}:
            axes.axhline(100 * target, color="0.4", linestyle=":")
        axes.set(xlabel=name, ylim=(0, 101))
        logarithmic(axes, "x")
        axes.grid(alpha=0.3)
    figure.supylabel("accuracy by sample, %", size=9)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
