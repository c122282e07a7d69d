"""The report's page, part by part."""

import base64
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically

from .tables import Table

_PAGE = "index.html"
# Every other file of a report has a numbered name or a long one, which a user's is unlikely to share.
_COMMON_NAMES = (_PAGE, "table2.csv", "gauntlet.csv", "paper/paper.tex")
_IN_EVERY_PAGE = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


@dataclass
class Page:
    """Collects the page's parts, and writes each one's files as it arrives."""

    folder: Path
    sections: list[tuple[str, list[dict[str, Any]]]] = field(default_factory=list)
    number: int = 0

    def __post_init__(self) -> None:
        """A report replaces an earlier report's files, and nobody else's."""
        if (self.folder / _PAGE).is_file() and _IN_EVERY_PAGE in (self.folder / _PAGE).read_bytes():
            return
        for path in (self.folder / name for name in _COMMON_NAMES):
            if path.exists():
                raise InputError(f"the report would replace {path}; move that away, or choose another --out")
        # So that a report which is cut short is known for one at the next try.
        self.write("This report was cut short", 0, 0, [])

    def section(self, title: str, *, numbered: bool = True) -> None:
        """The number begins the names of the section's files."""
        self.number += numbered
        self.sections.append((title, []))

    def figure(self, name: str, caption: str, figure: Figure) -> None:
        stem, files = self._stem(name), {}
        for kind in ("png", "pdf"):
            figure.savefig(file := io.BytesIO(), format=kind, dpi=130)
            files[kind] = file.getvalue()
            write_atomically(self.folder / f"{stem}.{kind}", files[kind])
        self.sections[-1][1].append(_image(f"{stem}.png, .pdf", caption, "png", files["png"]))

    def show_plot(self, files: str, caption: str, svg: bytes) -> None:
        """A small figure whose files are written elsewhere."""
        self.sections[-1][1].append(_image(files, caption, "svg+xml", svg) | {"small": True})

    def table(self, name: str, caption: str, table: Table, *, folded: bool = False) -> None:
        stem = self._stem(name)
        for kind, text in (("csv", table.as_csv()), ("md", table.as_markdown()), ("tex", table.as_latex())):
            write_atomically(self.folder / f"{stem}.{kind}", text.encode())
        self.show_table(f"{stem}.csv, .md, .tex", caption, table, folded=folded)

    def show_table(self, files: str, caption: str, table: Table, *, folded: bool = False) -> None:
        """One whose files are written elsewhere."""
        rows = [list(zip(*row, strict=True)) for row in zip(table.texts(), table.bold(), strict=True)]
        self.sections[-1][1].append({"files": files, "caption": caption, "rows": rows, "folded": folded})

    def file(self, name: str, text: str) -> None:
        """Too long for the page, which only names it."""
        write_atomically(self.folder / name, text.encode())
        self.sections[-1][1].append({"file": name})

    def write(self, title: str, finished: int, runs: int, warnings: list[str]) -> Path:
        template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
        html = template.render(title=title, finished=finished, runs=runs, warnings=warnings, sections=self.sections)
        write_atomically(self.folder / _PAGE, html.encode())
        return self.folder / _PAGE

    def _stem(self, name: str) -> str:
        return f"{self.number}-{re.sub(r'[^a-z0-9]+', '-', self.sections[-1][0].lower())[:60]}-{name}"


def _image(files: str, caption: str, kind: str, content: bytes) -> dict[str, Any]:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return {"files": files, "caption": caption, "image": source}
