"""The report's section on what accuracy costs in bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from .document import Part, Plot, Section
from .figures import line_style, logarithmic, panels, short
from .grouping import blocks
from .results import Name, Result, by, group
from .tables import Cell, Table


def traffic_sections(results: Sequence[Result], name: Name) -> Iterator[Section]:
    """Runs with and without compression share a figure."""
    counted = [result for result in results if len(result.series.get("bytes", ())) and not result.withheld]
    for label, block in blocks(counted, ["strategy", "attack", "compression"]).items() if counted else ():
        caption = "The score against the bytes of training so far, in both directions. Each seed has a line."
        parts: list[Part] = [Plot("bytes", caption, partial(_curves, label, block, name))]
        parts.append(_totals(block, name).titled("totals", "Megabytes for all clients, as a mean of the seeds"))
        yield Section(f"{label}, by bytes", parts)


def _line(result: Result, name: Name) -> str:
    return name(result.row) + ", compressed" * (result.config.compression != "none")


def _curves(title: str, block: Sequence[Result], name: Name) -> Figure:
    classifies = any(np.isfinite(result.curve[:, 1]).any() for result in block)
    figure, each = panels(title, by(block, "attack"), "megabytes", "accuracy, %" if classifies else "loss", name)
    lines, handles = list(group(block, partial(_line, name=name))), {}
    for axes, results in each:
        for result in results:
            label, scores = _line(result, name), result.curve[:, 1 if classifies else 2]
            drawn = axes.plot(result.series["bytes"] / 1e6, scores, marker=".", **line_style(lines.index(label)))
            handles[short(label)] = drawn[0]
        logarithmic(axes, "x")
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


def _totals(block: Sequence[Result], name: Name) -> Table:
    rows: list[list[Cell]] = []
    for (line, attack), seeds in group(block, lambda result: (_line(result, name), result.config.attack)).items():
        sizes = (np.mean([seed.costs[key] for seed in seeds]) / 1e6 for key in ("bytes_up", "bytes_down"))
        rows.append([line, name(attack), *(f"{size:.4g}" for size in sizes)])
    return Table(["rule", "attack", "up", "down"], rows)
