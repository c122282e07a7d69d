"""The report's paper/ folder: files with plain names, and a LaTeX document that holds them all."""

import io
import re
from pathlib import Path

from matplotlib.figure import Figure

from hedgerow.common.files import write_atomically, writing

from .latex import escaped
from .page import Page
from .tables import Table

FOLDER, _WRITTEN = "paper", ".written"
_PREAMBLE = r"""\documentclass{article}
\usepackage[hmargin=0.75in,vmargin=0.9in]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\newsavebox{\tablebox}
% The table in file #1, shrunk if it is larger than the page, under the caption #2.
\newcommand{\results}[2]{\par\medskip\begin{minipage}{\linewidth}{\small #2\par}\smallskip\centering
  \sbox{\tablebox}{\input{#1}\unskip}%
  \ifdim\wd\tablebox>\linewidth\sbox{\tablebox}{\resizebox{\linewidth}{!}{\usebox{\tablebox}}}\fi
  \ifdim\dimexpr\ht\tablebox+\dp\tablebox>.8\textheight
    \sbox{\tablebox}{\resizebox*{!}{.8\textheight}{\usebox{\tablebox}}}\fi
  \usebox{\tablebox}\end{minipage}\par\medskip}
% The figure in file #1 at its own size, above the caption #2.
\newcommand{\plot}[2]{\begin{minipage}[t]{.47\linewidth}\vspace{0pt}%
  \includegraphics{#1}\par{\small #2\par}\bigskip\end{minipage}\hspace{.03\linewidth}}
\begin{document}
\raggedright
"""


class PaperFolder:
    """Each part also goes on the report's page."""

    def __init__(self, page: Page, title: str, warnings: list[str]) -> None:
        self.page, self.path = page, page.folder / FOLDER
        self.body = [rf"{{\Large {escaped(title)}\par}}", *(rf"\textbf{{{escaped(note)}}}\par" for note in warnings)]
        self.stems: set[str] = set()
        self.written: list[str] = []
        # A table from an earlier report would pass for a current one.
        with writing(self.path):
            for name in (self.path / _WRITTEN).read_text().split() if (self.path / _WRITTEN).exists() else ():
                (self.path / Path(name).name).unlink(missing_ok=True)

    def section(self, title: str) -> None:
        self.body.append(rf"\section*{{{escaped(title)}}}")

    def table(self, name: str, caption: str, table: Table) -> None:
        stem = self._stem(name)
        self._write(f"{stem}.tex", f"% {escaped(caption)}\n{table.as_latex()}".encode())
        self._write(f"{stem}.md", table.as_markdown().encode())
        self.body.append(rf"\results{{{stem}.tex}}{{{escaped(caption)}}}")
        self.page.show_table(f"{FOLDER}/{stem}.tex, .md", caption, table)

    def numbers(self, name: str, caption: str, table: Table) -> None:
        """Too many for a paper."""
        self._write(file := f"{self._stem(name)}.csv", table.as_csv().encode())
        self.page.show_table(f"{FOLDER}/{file}", caption, table, folded=True)

    def figure(self, name: str, caption: str, figure: Figure) -> None:
        stem, file = self._stem(name), io.BytesIO()
        for kind in ("pdf", "svg"):
            figure.savefig(file := io.BytesIO(), format=kind)
            self._write(f"{stem}.{kind}", file.getvalue())
            figure.set_layout_engine("none")
        self.body.append(rf"\plot{{{stem}.pdf}}{{{escaped(caption)}}}%")
        self.page.show_plot(f"{FOLDER}/{stem}.pdf, .svg", caption, file.getvalue())

    def close(self) -> None:
        if self.written:
            self._write("paper.tex", (_PREAMBLE + "\n".join([*self.body, r"\end{document}", ""])).encode())

    def _stem(self, name: str) -> str:
        stem = plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:120]
        number = 1
        while stem in self.stems:
            stem = f"{plain}-{(number := number + 1)}"
        self.stems.add(stem)
        return stem

    def _write(self, name: str, content: bytes) -> None:
        self.written.append(name)
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
        write_atomically(self.path / _WRITTEN, "\n".join(self.written).encode(), durable=False)
        write_atomically(self.path / name, content, durable=False)
