"""An audit as a page, made from audit.json alone."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.study.report import page
from hedgerow.study.report.attack_report import DETECTION_CAPTION, DETECTION_COLUMNS, backdoors, detection_cells
from hedgerow.study.report.backdoors import Course
from hedgerow.study.report.detection import Detection
from hedgerow.study.report.document import Document, Plot, Section
from hedgerow.study.report.figures import by_round
from hedgerow.study.report.tables import Cell, Table

from .candidates import LEVELS
from .result import defence_of

Entry = Mapping[str, Any]


def write_page(result: Mapping[str, Any], out: Path) -> Path:
    failures = [f"The run under {spec} failed, and is left out: {why}" for spec, why in result["failures"].items()]
    title, finished = f"The audit of {defence_of(result)}", len(result["attacks"]) + len(result["brief_runs"])
    document = Document(title, [*_sections(result)], [result["caution"], *failures], finished, finished + len(failures))
    return page.write_page(document, out)


def _sections(result: Mapping[str, Any]) -> Iterator[Section]:
    attacks, classifies = result["attacks"], result["ceiling"] is not None
    unit = "accuracy, %" if classifies else "loss"

    def shown(value: float | None) -> Cell:
        return "not finite" if value is None else 100.0 * value if classifies else f"{value:.5g}"

    def score(entry: Entry) -> Cell:
        return shown(entry["accuracy" if classifies else "loss"])

    cases = {"Ceiling: Mean over the honest clients": result["ceiling_run"], "No attack": attacks["none"]}
    cases |= {f"Attackers know {LEVELS[level]}": attacks[spec] for level, spec in result["by_knowledge"].items()}
    cases["Worst case"] = attacks[result["worst_attack"]]
    rows = [[label, score(entry), entry["attack"], entry["command"]] for label, entry in cases.items()]
    table = Table(["case", unit, "attack", "command"], rows, "cases", "Each with the command that reproduces it")
    lines = {label: _points(entry, classifies) for label, entry in list(cases.items())[:-1]}
    curves = Plot("curves", f"Test {unit.partition(',')[0]} during training.", partial(by_round, lines, unit))
    yield Section("Worst cases", [table, curves])
    if courses := [(spec, Course(**entry["backdoor"])) for spec, entry in attacks.items() if entry["backdoor"]]:
        yield Section("Backdoors", [*backdoors(courses), *_repairs(result.get("repairs", {}))])
    if point := result.get("breaking_point"):
        rows = [
            [t["attackers"], shown(t["ceiling"]), shown(t["worst"]), t["attack"], "broken" if t["broken"] else "holds"]
            for t in point["trials"]
        ]
        table = Table(["attackers", "ceiling", "worst", "attack", "defence"], rows)
        caption = f"The worst attacks with other numbers of attackers, at f = {point['f']}"
        yield Section("Breaking point", [table.titled("trials", caption)])
    knows = {spec: LEVELS[entry["knowledge"]] for spec, entry in attacks.items() if spec != NO_ATTACK}
    rows = [[spec, knows.get(spec), score(run), *_detection(run), run["command"]] for spec, run in attacks.items()]
    full = Table(["attack", "knows", unit, *DETECTION_COLUMNS, "command"], rows)
    rows = [[entry["attack"], entry["rounds"], score(entry)] for entry in result["brief_runs"]]
    brief = Table(["attack", "rounds", unit], rows).titled("brief", "The shorter runs that chose those", folded=True)
    yield Section("Every attack", [full.titled("full", f"At full length. {DETECTION_CAPTION}"), *[brief] * bool(rows)])


def _repairs(repairs: Mapping[str, Entry]) -> Iterator[Table]:
    """Earlier releases tried none."""
    pairs = [(key, when) for key in ("success", "accuracy") for when in ("before", "after")]
    rows: list[list[Cell]] = []
    for spec, own in repairs.items():
        if "refused" in own:
            rows.append([spec, *[None] * len(pairs), f"No repair: {own['refused']}"])
        else:
            caught = len({*own["suspects"]} & {*own["attackers"]})
            note = f"Named {caught} of {len(own['attackers'])} attackers and {len(own['suspects']) - caught} others, "
            note += f"from {own['trusted']} trusted samples and {own['inputs_shown']} wrong inputs"
            rows.append([spec, *(100.0 * own[when][key] for key, when in pairs), note])
    if rows:
        table = Table(["attack", *(f"{key} {when}, %" for key, when in pairs), "outcome"], rows)
        yield table.titled("repairs", "The final model before and after a repair, on samples that the repair never saw")


def _points(entry: Entry, classifies: bool) -> list[tuple[int, float]]:
    points = ((at, accuracy and 100 * accuracy if classifies else loss) for at, accuracy, loss in entry["curve"])
    return [(at, math.nan if value is None else value) for at, value in points]


def _detection(entry: Entry) -> list[Cell]:
    return detection_cells(entry["detection"] and Detection(**entry["detection"]))
