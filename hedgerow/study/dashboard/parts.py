"""Tables and cells that the live page draws in a way of their own. To any other writer they are tables and text."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hedgerow.study.report.tables import Table


class Marked(str):
    """A cell with a tone, which is "good", "warn" or "bad", or with the client whose page it leads to."""

    tone: str
    client: int | None

    def __new__(cls, text: str, tone: str = "", client: int | None = None) -> "Marked":
        cell = super().__new__(cls, text)
        cell.tone, cell.client = tone, client
        return cell


class Headlines(Table):
    """A row for each question: its subject, the answer and a remark."""


class Drawing(NamedTuple):
    """Places are percentages of the plot, from its top left."""

    lines: dict[str, list[tuple[float, float]]]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


@dataclass
class Curves(Table):
    """A row for each point: the name of its line, the round and the value."""

    unit: str = ""

    def drawing(self) -> Drawing:
        rounds, values = np.array([row[1:] for row in self.rows], float).T
        first, last = rounds.min() - (np.ptp(rounds) == 0), rounds.max()
        levels = _ticks(values.min(), values.max(), least_step=1 if self.unit else 0)

        def across(number: float) -> float:
            return round(100 * (number - first) / (last - first), 2)

        def up(value: float) -> float:
            return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

        lines: dict[str, list[tuple[float, float]]] = {}
        for row, number, value in zip(self.rows, rounds.tolist(), values.tolist(), strict=True):
            lines.setdefault(str(row[0]), []).append((across(number), up(value)))
        numbers = [number for number in _ticks(first, last, least_step=1) if first <= number <= last]
        return Drawing(
            lines,
            [(across(number), f"{number:,.0f}") for number in numbers],
            [(up(level), f"{level:.4g}{self.unit}") for level in levels],
        )


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """Two or more round numbers, from `low` or below to `high` or above."""
    rough = max((high - low) / 5, least_step, abs(high) / 1000) or 0.1
    power = 10.0 ** math.floor(math.log10(max(rough, 1e-300)))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    last = math.ceil(high / step)
    return [step * number for number in range(min(math.floor(low / step), last - 1), last + 1)]
