"""A suite's results as a page, made from suite.json alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hedgerow.study.report.document import Document, Section
from hedgerow.study.report.page import write_page
from hedgerow.study.report.tables import Cell, Table

from .standings import omissions, tables_of, title_of


def write_suite_page(result: Mapping[str, Any], out: Path) -> Path:
    tables = zip(("quiet", "everyday", "searched"), tables_of(result["federations"]).items(), strict=True)
    summary = Section("Summary", [table.titled(name, caption) for name, (caption, table) in tables])
    details = [_every_run(own["seeds"]).titled(name, name, folded=True) for name, own in result["federations"].items()]
    finished = sum(len(table.rows) for table in details)
    warnings = [result["caution"], *omissions(result)]
    sections = [summary, Section("Every attack", [*details])]
    return write_page(Document(title_of(result), sections, warnings, finished, finished + len(result["failures"])), out)


def _every_run(audits: list[Mapping[str, Any]]) -> Table:
    def cells(entry: Mapping[str, Any]) -> list[Cell]:
        scores = (entry[key] and 100.0 * entry[key] for key in ("score", "fedavg"))
        return [*scores, " ".join(map(str, entry["doubted"])), entry["command"]]

    rows = [[audit["seed"], spec, *cells(entry)] for audit in audits for spec, entry in audit["attacks"].items()]
    return Table(["seed", "attack", "score", "FedAvg", "honest clients doubted", "command"], rows)
