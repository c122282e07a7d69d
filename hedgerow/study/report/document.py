"""A report as data. Making one draws nothing and writes no file; `page.write_page` does both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: "Callable[[], Figure]"


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Attachment:
    """A CSV file that is too long for the page, which only names it."""

    name: str
    csv: str


Part = Table | Plot | Note | Attachment


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part]
    for_paper: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    sections: list[Section]
    warnings: list[str]
    finished: int
    runs: int
