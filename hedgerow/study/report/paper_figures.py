"""Figures of one column's width, in which every defence can be told apart without colour."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hedgerow.common.errors import InputError
from hedgerow.common.spec import parse_spec
from hedgerow.tasks import PARTITIONS

from .intervals import half_width
from .results import Name, Result, group
from .scoreboard import Score

STYLE: dict[str, Any] = {"font.size": 8, "legend.fontsize": 7, "xtick.labelsize": 7, "ytick.labelsize": 7}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6}
COLUMN_INCHES = 3.25
# Dark enough to print in grey. The three lists differ in length, so no two defences get the same style.
_COLOURS = ("#000000", "#C44E00", "#0072B2", "#007A52", "#882255", "#8A6D00", "#332288")
_MARKERS = "os^vDX<>P*h"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))
_LEGEND_CHARACTERS = 50

Styles = Mapping[str, dict[str, Any]]


def line_styles(defences: Iterable[str], name: Name) -> Styles:
    """A defence looks the same in every figure."""
    return {
        defence: {
            "label": textwrap.fill(name(defence), _LEGEND_CHARACTERS - 6, max_lines=2),
            "color": _COLOURS[place % len(_COLOURS)],
            "marker": _MARKERS[place % len(_MARKERS)],
            "markerfacecolor": "white" if place % 2 else _COLOURS[place % len(_COLOURS)],
            "linestyle": _DASHES[place % len(_DASHES)],
            "linewidth": 1.1,
            "markersize": 4,
            "markeredgewidth": 0.8,
        }
        for place, defence in enumerate(defences)
    }


def curves(runs: Sequence[Result], styles: Styles) -> Figure:
    """Finished runs under one attack. One that diverged keeps its last accuracy, as it does in the table."""
    defences, lines = group(runs, lambda run: run.defence), []
    axes = _axes("round", runs[0].config.scored_split)
    for place, (defence, seeds) in enumerate(defences.items()):
        rounds = np.unique(np.concatenate([run.curve[:, 0] for run in seeds]))
        rounds = np.union1d(rounds, [seeds[0].config.rounds])
        values = np.array([np.interp(rounds, *run.curve[:, :2].T) for run in seeds])
        mean, half, step = values.mean(axis=0), half_width(values), max(len(rounds) // 5, 1)
        # Each line has its markers at other rounds, so that lines which coincide can still be seen.
        lines += axes.plot(rounds, mean, markevery=(place * step // len(defences), step), **styles[defence])
        axes.fill_between(rounds, mean - half, mean + half, color=styles[defence]["color"], alpha=0.11, linewidth=0)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    return _finished(axes, lines)


def against(setting: str, scores: Mapping[str, Mapping[Any, Score]], styles: Styles, split: str) -> Figure:
    """Each defence's final accuracy at each value of `byzantine` or of `partition`."""
    values = {value for line in scores.values() for value in line}
    if setting == "byzantine":
        steps = places = sorted(values)
        axes = _axes("number of attackers", split)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        steps, places = sorted(values, key=_heterogeneity), range(len(values))
        ticks, label = _partition_ticks(steps)
        axes = _axes(label, split)
        axes.set_xticks(places, ticks)
    lines, nudge = [], (places[-1] - places[0]) * min(0.018, 0.1 / len(scores))
    for place, (defence, line) in enumerate(scores.items()):
        seeds = [line[step].percents if step in line and not line[step].partial else [] for step in steps]
        means = [float(np.mean(percents)) if percents else np.nan for percents in seeds]
        # Side by side, or the bars would hide each other.
        across = np.array(places) + nudge * (place - (len(scores) - 1) / 2)
        lines += axes.plot(across, means, **styles[defence])
        bars = {"fmt": "none", "ecolor": styles[defence]["color"], "elinewidth": 0.6, "capsize": 1.5, "capthick": 0.6}
        axes.errorbar(across, means, [float(half_width(percents)) for percents in seeds], zorder=1.9, **bars)
    return _finished(axes, lines)


def _heterogeneity(spec: str) -> tuple[bool, str, float, str]:
    """IID first. Within one of our kinds of partition, a smaller first parameter means more skew."""
    name = parse_spec(spec)[0]
    try:
        partition = PARTITIONS.build(spec)
        first = float(getattr(partition, next(iter(partition.parameters()))))
    except (InputError, StopIteration, TypeError, ValueError):  # A user's own, or one with no number.
        first = 0.0
    return name != "iid", name, -first, spec


def _partition_ticks(specs: Sequence[str]) -> tuple[list[str], str]:
    keys = [_heterogeneity(spec) for spec in specs]
    if {name for _, name, _, _ in keys} <= {"iid", "dirichlet"} and len({key[:3] for key in keys}) == len(keys):
        ticks = [f"{-first:g}" if skewed else "IID" for skewed, _, first, _ in keys]
        return ticks, "Dirichlet \N{GREEK SMALL LETTER ALPHA} (smaller is more heterogeneous)"
    return [spec.replace(":", "\n").replace(",", "\n") for spec in specs], "partition"


def _axes(across: str, split: str) -> Axes:
    axes = Figure(layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=f"{split} accuracy (%)")
    axes.grid(color="0.9", linewidth=0.5)
    axes.set_axisbelow(True)
    return axes


def _finished(axes: Axes, lines: Sequence[Any]) -> Figure:
    """The legend goes below, where it hides nothing, and the figure grows to hold it."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, 101))
    labels = [line.get_label() for line in lines]
    columns = max(min(_LEGEND_CHARACTERS // (max(map(len, labels)) + 7), 3), 1)
    rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure: Any = axes.figure
    figure.set_size_inches(COLUMN_INCHES, 2.1 + 0.15 * rows)
    spacing = {"handlelength": 3.4, "columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.3}
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, **spacing)
    return figure
