"""An audit as a page, made from audit.json alone."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib

from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.common.files import writing
from hedgerow.study.report.attack_report import (
    DETECTION_CAPTION,
    DETECTION_COLUMNS,
    add_backdoors,
    by_round,
    detection_cells,
)
from hedgerow.study.report.backdoors import Course
from hedgerow.study.report.detection import Detection
from hedgerow.study.report.figures import STYLE
from hedgerow.study.report.page import Page
from hedgerow.study.report.tables import Cell, Table

from .candidates import LEVELS

Entry = Mapping[str, Any]


def write_page(result: Mapping[str, Any], out: Path) -> Path:
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    page, attacks, classifies = Page(out), result["attacks"], result["ceiling"] is not None
    unit = "accuracy, %" if classifies else "loss"

    def shown(value: float | None) -> Cell:
        return "not finite" if value is None else 100.0 * value if classifies else f"{value:.5g}"

    def score(entry: Entry) -> Cell:
        return shown(entry["accuracy" if classifies else "loss"])

    cases = {"Ceiling: Mean over the honest clients": result["ceiling_run"], "No attack": attacks["none"]}
    cases |= {f"Attackers know {LEVELS[level]}": attacks[spec] for level, spec in result["by_knowledge"].items()}
    cases["Worst case"] = attacks[result["worst_attack"]]
    with matplotlib.rc_context(STYLE):  # pyright: ignore[reportArgumentType]
        page.section("Worst cases")
        rows = [[label, score(entry), entry["attack"], entry["command"]] for label, entry in cases.items()]
        page.table(
            "cases", "Each with the command that reproduces it", Table(["case", unit, "attack", "command"], rows)
        )
        lines = {label: _points(entry, classifies) for label, entry in list(cases.items())[:-1]}
        page.figure("curves", f"Test {unit.partition(',')[0]} during training.", by_round(lines, unit))
        if courses := {spec: Course(**entry["backdoor"]) for spec, entry in attacks.items() if entry["backdoor"]}:
            page.section("Backdoors")
            add_backdoors(page, courses)
    if point := result.get("breaking_point"):
        page.section("Breaking point")
        rows = [
            [t["attackers"], shown(t["ceiling"]), shown(t["worst"]), t["attack"], "broken" if t["broken"] else "holds"]
            for t in point["trials"]
        ]
        header = ["attackers", "ceiling", "worst", "attack", "defence"]
        page.table(
            "trials", f"The worst attacks with other numbers of attackers, at f = {point['f']}", Table(header, rows)
        )
    page.section("Every attack")
    rows = [
        [
            spec,
            None if spec == NO_ATTACK else LEVELS[entry["knowledge"]],
            score(entry),
            *_detection(entry),
            entry["command"],
        ]
        for spec, entry in attacks.items()
    ]
    header = ["attack", "knows", unit, *DETECTION_COLUMNS, "command"]
    page.table("full", f"At full length. {DETECTION_CAPTION}", Table(header, rows))
    if rows := [[entry["attack"], entry["rounds"], score(entry)] for entry in result["brief_runs"]]:
        page.table("brief", "The shorter runs that chose those", Table(["attack", "rounds", unit], rows), folded=True)
    failures = [f"The run under {spec} failed, and is left out: {why}" for spec, why in result["failures"].items()]
    finished = len(attacks) + len(result["brief_runs"])
    return page.write(
        f"The audit of {result['strategy']}", finished, finished + len(failures), [result["caution"], *failures]
    )


def _points(entry: Entry, classifies: bool) -> list[tuple[int, float]]:
    points = ((at, accuracy and 100 * accuracy if classifies else loss) for at, accuracy, loss in entry["curve"])
    return [(at, math.nan if value is None else value) for at, value in points]


def _detection(entry: Entry) -> list[Cell]:
    return detection_cells(entry["detection"] and Detection(**entry["detection"]))
