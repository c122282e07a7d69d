"""A document as files: one self-contained page, each part by itself, and a paper/ folder for LaTeX."""

import base64
import io
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing

from . import figures, paper_figures
from .document import Attachment, Document, Note, Part, Plot, Section
from .latex import PREAMBLE, escaped
from .tables import Table

_PAGE, _PAPER, _WRITTEN = "index.html", "paper", ".written"
# Every other file of a report has a numbered name or a long one, which a user's is unlikely to share.
_COMMON_NAMES = (_PAGE, "table2.csv", "gauntlet.csv", f"{_PAPER}/paper.tex")
_IN_EVERY_PAGE = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


def write_page(document: Document, folder: Path) -> Path:
    _take_over(folder)
    shown, latex = [], []
    for section, stems in _stems(document):
        parts = []
        latex += [rf"\section*{{{escaped(section.title)}}}"] * section.for_paper
        for part, stem in zip(section.parts, stems, strict=True):
            files = _files(part, section.for_paper)
            for kind, content in files.items():
                _write(folder, f"{stem}.{kind}", content)
            parts.append(_shown(part, stem, files))
            latex += _in_latex(part, Path(stem).name) if section.for_paper else []
        shown.append(("For a paper: " * section.for_paper + section.title, parts))
    if latex:
        head = [rf"{{\Large {escaped(document.title)}\par}}"]
        head += [rf"\textbf{{{escaped(warning)}}}\par" for warning in document.warnings]
        body = "\n".join([*head, *latex, r"\end{document}", ""])
        _write(folder, f"{_PAPER}/paper.tex", (PREAMBLE + body).encode())
    return _write_html(folder, **vars(document) | {"sections": shown})


def _take_over(folder: Path) -> None:
    """A report replaces an earlier report's files, and nobody else's."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not ((folder / _PAGE).is_file() and _IN_EVERY_PAGE in (folder / _PAGE).read_bytes()):
            for path in filter(Path.exists, (folder / name for name in _COMMON_NAMES)):
                raise InputError(f"the report would replace {path}; move that away, or choose another --out")
            # So that a report which is cut short is known for one at the next try.
            _write_html(folder, title="This report was cut short", finished=0, runs=0)
        # A paper's table from an earlier report would pass for a current one.
        if (written := folder / _PAPER / _WRITTEN).exists():
            for name in [*written.read_text().split(), _WRITTEN]:
                written.with_name(Path(name).name).unlink(missing_ok=True)


def _stems(document: Document) -> Iterator[tuple[Section, list[str]]]:
    """The name of each part's files. A paper's are plain, and the others begin with their section."""
    number, taken = 0, set()

    def stem(part: Part, section: Section) -> str:
        if isinstance(part, Note | Attachment):
            return getattr(part, "name", "")
        if not section.for_paper:
            return f"{number}-{_plain(section.title)[:60]}-{part.name}"
        plain = f"{_PAPER}/{_plain(part.name).strip('-')[:120]}"
        taken.add(free := next(s for s in chain([plain], (f"{plain}-{n}" for n in count(2))) if s not in taken))
        return free

    for section in document.sections:
        number += not section.for_paper
        yield section, [stem(part, section) for part in section.parts]


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())


def _files(part: Part, for_paper: bool) -> dict[str, bytes]:
    """By suffix."""
    texts = {}
    match part:
        case Plot():
            return _drawn(part, for_paper)
        case Attachment():
            texts = {"csv": part.csv}
        case Table() if not for_paper:
            texts = {"csv": part.as_csv(), "md": part.as_markdown(), "tex": part.as_latex()}
        case Table(folded=True):
            texts = {"csv": part.as_csv()}
        case Table():
            texts = {"tex": f"% {escaped(part.caption)}\n{part.as_latex()}", "md": part.as_markdown()}
    return {kind: text.encode() for kind, text in texts.items()}


def _drawn(plot: Plot, for_paper: bool) -> dict[str, bytes]:
    style: Any = figures.STYLE | (paper_figures.STYLE if for_paper else {"savefig.dpi": 130})
    with matplotlib.rc_context(style):
        figure, files = plot.draw(), {}
        for kind in ("pdf", "svg") if for_paper else ("png", "pdf"):
            figure.savefig(file := io.BytesIO(), format=kind)
            files[kind] = file.getvalue()
            # Laying it out takes longer than drawing it.
            figure.set_layout_engine("none")
    return files


def _shown(part: Part, stem: str, files: dict[str, bytes]) -> dict[str, Any]:
    """What the page's template needs."""
    shown = vars(part) | {"kind": type(part).__name__, "files": f"{stem}.{', .'.join(files)}", "small": "svg" in files}
    if isinstance(part, Table):
        shown["rows"] = [list(zip(*row, strict=True)) for row in zip(part.texts(), part.bold(), strict=True)]
    elif isinstance(part, Plot):
        kind, content = ("svg+xml", files["svg"]) if "svg" in files else ("png", files["png"])
        shown["image"] = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return shown


def _in_latex(part: Part, stem: str) -> list[str]:
    match part:
        case Table(folded=False):
            return [rf"\results{{{stem}.tex}}{{{escaped(part.caption)}}}"]
        case Plot():
            return [rf"\plot{{{stem}.pdf}}{{{escaped(part.caption)}}}%"]
    return []


def _write(folder: Path, name: str, content: bytes) -> None:
    if (path := folder / name).parent != folder:
        with writing(path.parent):
            path.parent.mkdir(exist_ok=True)
            with path.with_name(_WRITTEN).open("a") as written:
                print(path.name, file=written)
    write_atomically(path, content, durable=False)


def _write_html(folder: Path, **values: Any) -> Path:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    write_atomically(folder / _PAGE, template.render(values).encode())
    return folder / _PAGE
