"""A table as CSV, Markdown and LaTeX. Whatever a name holds, it stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hedgerow.common.text import printable

from .latex import tabular

Cell = str | int | float | None


class Best(str):
    """A cell that is set in bold."""


@dataclass
class Table:
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    name: str = ""
    caption: str = ""
    folded: bool = False
    """Too long to show at first, or to print in a paper."""

    def titled(self, name: str, caption: str, *, folded: bool = False) -> "Table":
        """As a part of a document."""
        return replace(self, name=name, caption=caption, folded=folded)

    def texts(self) -> list[list[str]]:
        """The header and the rows, each cell on one line."""
        return [[_text(cell) for cell in row] for row in (self.header, *self.rows)]

    def bold(self) -> list[list[bool]]:
        return [[isinstance(cell, Best) for cell in row] for row in (self.header, *self.rows)]

    def transposed(self) -> "Table":
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        return Table(list(map(str, header)), rows)

    def as_csv(self) -> str:
        file = io.StringIO()
        for row in (self.header, *self.rows):
            # A spreadsheet would run text that starts like a formula.
            csv.writer(file, lineterminator="\n").writerow(
                "'" * (isinstance(cell, str) and _text(cell).startswith(("=", "+", "-", "@"))) + _text(cell)
                for cell in row
            )
        return file.getvalue()

    def as_markdown(self) -> str:
        def styled(text: str, heavy: bool) -> str:
            return "**" * heavy + re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text) + "**" * heavy

        header, *rows = (list(map(styled, *row)) for row in zip(self.texts(), self.bold(), strict=True))
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.texts(), strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.texts())

    def as_latex(self) -> str:
        return tabular(self.texts(), self.bold())


def _text(cell: Cell) -> str:
    return "" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else printable(" ".join(str(cell).split()))
