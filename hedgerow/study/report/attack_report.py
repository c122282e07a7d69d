"""The report's parts about the attackers: how well they were detected, and how their backdoors fared."""

from collections.abc import Iterator, Sequence
from functools import partial

from hedgerow.common.errors import InputError
from hedgerow.runs.records import read_metrics

from .backdoors import Course, course_of
from .detection import Detection
from .document import Part, Plot
from .figures import by_round
from .results import Name, Result
from .tables import Cell, Table

DETECTION_COLUMNS = ["true positives, %", "false positives, %", "AUC, %", "attackers' weight, %", "precision, %"]
DETECTION_CAPTION = (
    "A client is flagged in a round when it gets less than half of an equal share of the trust. AUC is the chance that "
    "an attacker has less trust than an honest client."
)
_BACKDOOR_CAPTION = (
    "Success is the share of other classes' test samples that get the attackers' label once they carry the trigger, "
    "or for edge-case the share of the rare ones. A backdoor lasts from the last attack until an evaluation finds its "
    "success below 50%."
)


def attackers(block: Sequence[Result], name: Name) -> Iterator[Part]:
    rows, courses = [], []
    for run in (run for run in block if run.attackers and run.rounds_done):
        try:
            detection, course = run.detection, course_of(read_metrics(run.path))
        except (InputError, KeyError, TypeError, ValueError):  # One damaged cell does not stop the report.
            continue
        rule, attack, seed = name(run.row), name(run.config.attack), run.config.seed
        rows += [[rule, attack, seed, *detection_cells(detection)]] if detection else []
        courses += [(f"{rule}, {attack}, seed {seed}", course)] if course else []
    if rows:
        table = Table(["rule", "attack", "seed", *DETECTION_COLUMNS], rows)
        yield table.titled("detection", f"The rule's trust as a detector. {DETECTION_CAPTION}", folded=len(rows) > 20)
    if courses:
        yield from backdoors(courses)


def detection_cells(detection: Detection | None) -> list[Cell]:
    return [None if share is None else 100.0 * share for share in detection or [None] * len(DETECTION_COLUMNS)]


def backdoors(courses: Sequence[tuple[str, Course]]) -> Iterator[Part]:
    header = ["run", "last attack", "next evaluation", "success there, %", "success at the end, %", "rounds it lasted"]
    rows: list[list[Cell]] = []
    for label, course in courses:
        lasted = f"at least {course.curve[-1][0] - course.last_attack}" if course.lasted is None else course.lasted
        evaluated = next(at for at, _ in course.curve if at >= course.last_attack)
        rows.append([label, course.last_attack, evaluated, 100.0 * course.on_leaving, 100.0 * course.final, lasted])
    yield Table(header, rows).titled("backdoors", _BACKDOOR_CAPTION, folded=len(rows) > 20)
    lines = {label: [(at, 100 * share) for at, share in course.curve] for label, course in courses[:12]}
    yield Plot("backdoor-curves", "Success by round, for at most twelve runs.", partial(by_round, lines, "success, %"))
