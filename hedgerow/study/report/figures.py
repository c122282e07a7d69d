"""The report's figures."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hedgerow.common.errors import InputError

from .results import Name, Result, by
from .scoreboard import Board, score_of

# Names are text, never formulas.
STYLE: dict[str, Any] = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42}
# As in the study's Figure 7.
_LOSS_LIMIT = 1e5
_DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 7, "markeredgewidth": 1.8, "linestyle": "", "zorder": 3}


def heat_map(title: str, board: Board, row_name: Name = str, column_name: Name = str) -> Figure:
    attacks = [column_name(attack) for attack in next(iter(board.values()))]
    figure = Figure((2.4 + 0.95 * len(attacks), 1.3 + 0.45 * len(board)), layout="constrained")
    axes = figure.subplots()
    means = np.array([[score.mean for score in row.values()] for row in board.values()], dtype=float)
    image = axes.imshow(means, colormaps["viridis"].with_extremes(bad="0.93"), aspect="auto", vmin=0, vmax=100)
    for y, row in enumerate(board.values()):
        for x, score in enumerate(row.values()):
            style: dict[str, Any] = {"ha": "center", "va": "center", "color": "white" if means[y, x] < 55 else "black"}
            axes.text(x, y - 0.16 * bool(score.aside), score.text, size=8, weight="bold", **style)
            axes.text(x, y + 0.24, score.aside, size=7, **style)
    axes.axvline(len(attacks) - 1.5, color="white", linewidth=4)
    axes.set_xticks(range(len(attacks)), [_wrapped(attack) for attack in attacks])
    axes.set_yticks(range(len(board)), [_wrapped(row_name(rule)) for rule in board])
    axes.tick_params(length=0)
    axes.set_title(title)
    figure.colorbar(image, label="accuracy, %", pad=0.015)
    return figure


def learning_curves(
    title: str, block: Sequence[Result], panel: str, line: str, name: Name = str, *, loss: bool = False
) -> Figure:
    """A panel for each value of one setting and a line for each of another; the band spans the seeds."""
    up = f"{block[0].config.scored_split} {'loss' if loss else 'accuracy, %'}"
    figure, each = panels(title, by(block, panel), "round", up, name)
    diverged = [Line2D([], [], color="0.3", label="diverged", **_DIVERGED)]
    styles = _line_styles(figure, block, line, name, diverged if any(result.diverged for result in block) else [])
    column = 2 if loss else 1
    for axes, results in each:
        for value, seeds in by(results, line).items():
            for last in (result.curve[-1] for result in seeds if result.diverged and len(result.curve)):
                axes.plot(last[0], min(last[column], _LOSS_LIMIT), color=styles[value]["color"], **_DIVERGED)
            if curves := [result.curve for result in seeds if len(result.curve)]:
                rounds = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
                values = np.array(
                    [np.interp(rounds, c[:, 0], c[:, column].clip(max=_LOSS_LIMIT), right=np.nan) for c in curves]
                )
                lone_point = len(rounds) == 1 and not all(result.diverged for result in seeds)
                axes.plot(rounds, np.nanmean(values, 0), marker="o" if lone_point else "", **styles[value])
                band = np.nanmin(values, 0), np.nanmax(values, 0)
                axes.fill_between(rounds, *band, color=styles[value]["color"], alpha=0.2, linewidth=0)
        axes.set_xlim(0, 1.02 * results[0].config.rounds)
        if loss:
            logarithmic(axes, "y")
        else:
            axes.set_ylim(0, 101)
    return figure


def accuracy_against(title: str, block: Sequence[Result], setting: str, name: Name) -> Figure:
    """A panel for each attack and a line for each rule; the bars span the seeds."""
    figure, each = panels(title, by(block, "attack"), setting.replace("_", " "), "final accuracy, %", name)
    styles, steps = _line_styles(figure, block, "strategy", name), sorted(by(block, setting))
    for axes, results in each:
        for rule, runs in by(results, "strategy").items():
            percents = [score_of(by(runs, setting).get(step, [])).percents or [np.nan] for step in steps]
            axes.plot([float(np.mean(seeds)) for seeds in percents], marker="o", markersize=3, **styles[rule])
            axes.vlines(range(len(steps)), [*map(min, percents)], [*map(max, percents)], color=styles[rule]["color"])
        axes.set_xticks(range(len(steps)), [str(step) for step in steps])
        axes.set_ylim(0, 101)
    return figure


def trust_map(title: str, block: Sequence[Result], name: Name) -> Figure:
    """Client by round, for each rule and attack, at its first seed that has begun."""
    begun = [result for result in block if result.rounds_done]
    rules, attacks = by(begun, "strategy"), list(by(begun, "attack"))
    size = (max(1.6 + 1.45 * len(attacks), 7), max(1.2 + 1.05 * len(rules), 3.4))
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(rules), len(attacks), sharex=True, sharey=True, squeeze=False)
    colours, scale = colormaps["PuOr_r"].with_extremes(bad="0.75"), TwoSlopeNorm(1, 0, 2)
    for row, (rule, results) in zip(grid, rules.items(), strict=True):
        row[0].set_ylabel(_wrapped(name(rule)).replace("-", "-\n", 1))
        for axes, attack in zip(row, attacks, strict=True):
            axes.set_facecolor("0.75")
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.xaxis.set_major_locator(MaxNLocator(2 if len(attacks) > 2 else 5, integer=True))
            for result in by(results, "attack").get(attack, [])[:1]:
                extent = (0, result.config.rounds, len(result.trust) - 0.5, -0.5)
                axes.imshow(result.trust, colours, scale, aspect="auto", interpolation="nearest", extent=extent)
                if result.attackers:
                    axes.axhline(result.attackers - 0.5, color="red", linewidth=1)
    for axes, attack in zip(grid[0], attacks, strict=True):
        axes.set_title(_wrapped(name(attack)))
    figure.colorbar(
        ScalarMappable(scale, colours), ax=grid, label="trust, in equal shares", extend="max", pad=0.015, aspect=35
    )
    _label(figure, title, "round", "client")
    return figure


def partition_map(title: str, result: Result) -> Figure:
    from hedgerow.experiment.shares import dataset_of, training_shares

    config = result.config
    dataset = dataset_of(config)
    if dataset.is_private:
        raise InputError("the partition figure is not drawn for your own data: a report runs none of a sweep's code")
    samples, shares = training_shares(dataset, config)
    labels = [samples.labels.numpy()[shares[client]].ravel() for client in range(min(len(shares), 100))]
    counts = np.array([np.bincount(own, minlength=max(map(max, labels)) + 1) for own in labels])
    figure = Figure((8, 3.8), layout="constrained")
    axes, scale = figure.subplots(), 260 / counts.max()
    dots = axes.scatter(*(index.ravel() for index in np.indices(counts.shape)), s=scale * counts.ravel(), linewidths=0)
    sizes = dots.legend_elements(
        "sizes", num=4, color="C0", fmt=FuncFormatter(lambda n, _: f"{n:,.0f}"), func=lambda s: s / scale
    )
    figure.legend(*sizes, title="samples", loc="outside right center", frameon=False, labelspacing=1.3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(22, integer=True))
    axes.set(
        title=title, xlabel="client", ylabel="class", xlim=(-0.7, len(counts) - 0.3), ylim=(-0.7, counts.shape[1] - 0.3)
    )
    return figure


def cosine_maps(runs: Mapping[str, Sequence[Result]]) -> Figure:
    figure, each = panels("Cosines between updates, in the last round recorded", runs, "client", "client", columns=4)
    for axes, (result, *_) in each:
        axes.imshow((result.cosines or {})["matrix"], "RdBu_r", vmin=-1, vmax=1)
        axes.grid(False)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.colorbar(figure.axes[0].images[0], ax=figure.axes, label="cosine", pad=0.015)
    return figure


def panels(
    title: str, groups: Mapping[str, Sequence[Result]], across: str, up: str, name: Name = str, columns: int = 3
) -> tuple[Figure, Iterator[tuple[Axes, Sequence[Result]]]]:
    columns = min(columns, len(groups))
    rows = -(-len(groups) // columns)
    figure = Figure((max(1.8 + 2.7 * columns, 7), max(0.8 + 2.3 * rows, 3.6)), layout="constrained")
    grid = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for axes in grid[len(groups) :]:
        axes.remove()
    for axes, key in zip(grid, groups, strict=False):
        axes.set_title(name(key))
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _label(figure, title, across, up)
    return figure, zip(grid, groups.values(), strict=False)


def by_round(lines: Mapping[str, Any], up: str) -> Figure:
    """Each line's points are a round and a value. Percentages fill their scale, and a wide range is logarithmic."""
    figure = Figure((9, max(3.6, 0.3 * len(lines))), layout="constrained")
    axes = figure.subplots()
    for place, (label, points) in enumerate(lines.items()):
        axes.plot(*np.transpose(points), label=short(label), marker="o" * (len(points) == 1), **line_style(place))
    axes.set(xlabel="round", ylabel=up)
    if up.endswith("%"):
        axes.set_ylim(0, 101)
    elif axes.dataLim.y1 > 100 * axes.dataLim.y0 > 0:
        logarithmic(axes, "y")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def logarithmic(axes: Axes, along: str) -> None:
    """Matplotlib's own labels for such an axis are formulas, which the report does not parse."""
    axes.set(**{f"{along}scale": "log"})
    axis = axes.xaxis if along == "x" else axes.yaxis

    def minor(value: float, _: float) -> str:
        low, high = axis.get_view_interval()
        return f"{value:g}" * bool(high < 5 * low or (high < 1000 * low and f"{value:e}"[0] == "3"))

    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(minor)


def line_style(place: int) -> dict[str, Any]:
    """A colour and a dash, so that lines which coincide stay visible."""
    return {"color": f"C{place % 10}", "linestyle": ("-", "--", "-.", ":")[place % 4], "linewidth": 1.3}


def short(label: str) -> str:
    return textwrap.fill(label, 38, break_on_hyphens=False)


def _label(figure: Figure, title: str, across: str, up: str) -> None:
    figure.suptitle(title, size=10)
    figure.supxlabel(across, size=9)
    figure.supylabel(up, size=9)


def _line_styles(
    figure: Figure, block: Sequence[Result], setting: str, name: Name, marks: Sequence[Line2D] = ()
) -> dict[Any, dict[str, Any]]:
    """One for each value, and their legend."""
    styles = {value: line_style(place) for place, value in enumerate(by(block, setting))}
    handles = [*(Line2D([], [], **style) for style in styles.values()), *marks]
    labels = [*(name(str(value)) for value in styles), *(str(mark.get_label()) for mark in marks)]
    figure.legend(handles, labels, title=setting, loc="outside right center", frameon=False)
    return styles


def _wrapped(spec: str) -> str:
    return spec.replace(":", ":\n").replace(",", ",\n").replace("+", "+\n", len(spec) > 16)
