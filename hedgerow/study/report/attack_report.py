"""The report's parts about the attackers: how well they were detected, and how their backdoors fared."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from hedgerow.common.errors import InputError
from hedgerow.runs.records import read_metrics

from .backdoors import Course, course_of
from .detection import Detection
from .page import Page
from .results import Result
from .tables import Cell, Table

DETECTION_COLUMNS = ["true positives, %", "false positives, %", "AUC, %", "attackers' weight, %"]
DETECTION_CAPTION = (
    "A client is flagged in a round when it gets less than half of an equal share of the trust. AUC is the chance that "
    "an attacker has less trust than an honest client."
)
_BACKDOOR_CAPTION = (
    "Success is the share of other classes' test samples that get the attackers' label once they carry the trigger. A "
    "backdoor lasts from the last attack until an evaluation finds its success below 50%."
)


def add_attackers(page: Page, block: Sequence[Result]) -> None:
    rows, courses = [], {}
    for run in (run for run in block if run.attackers and run.rounds_done):
        try:
            detection, course = run.detection, course_of(read_metrics(run.path))
        except (InputError, KeyError, TypeError, ValueError):  # One damaged cell does not stop the report.
            continue
        config = run.config
        rows += [[config.strategy, config.attack, config.seed, *detection_cells(detection)]] if detection else []
        courses |= {f"{config.strategy}, {config.attack}, seed {config.seed}": course} if course else {}
    if rows:
        table = Table(["rule", "attack", "seed", *DETECTION_COLUMNS], rows)
        page.table("detection", f"The rule's trust as a detector. {DETECTION_CAPTION}", table, folded=len(rows) > 20)
    if courses:
        add_backdoors(page, courses)


def detection_cells(detection: Detection | None) -> list[Cell]:
    return [None if share is None else 100.0 * share for share in detection or [None] * len(DETECTION_COLUMNS)]


def add_backdoors(page: Page, courses: Mapping[str, Course]) -> None:
    header = ["run", "last attack", "next evaluation", "success there, %", "success at the end, %", "rounds it lasted"]
    rows: list[list[Cell]] = []
    for label, course in courses.items():
        lasted = f"at least {course.curve[-1][0] - course.last_attack}" if course.lasted is None else course.lasted
        evaluated = next(at for at, _ in course.curve if at >= course.last_attack)
        rows.append([label, course.last_attack, evaluated, 100.0 * course.on_leaving, 100.0 * course.final, lasted])
    page.table("backdoors", _BACKDOOR_CAPTION, Table(header, rows), folded=len(rows) > 20)
    lines = {label: [(at, 100 * share) for at, share in course.curve] for label, course in list(courses.items())[:12]}
    page.figure("backdoor-curves", "Success by round, for at most twelve runs.", by_round(lines, "success, %"))


def by_round(lines: Mapping[str, Sequence[Sequence[float]]], unit: str) -> Figure:
    """Each line's points are a round and a value: a percentage, or else a loss."""
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (label, points) in enumerate(lines.items()):
        dashes, marker = ["-", "--", "-.", ":"][place % 4], "o" * (len(points) == 1)
        axes.plot(*zip(*points, strict=True), label=label[:60], linestyle=dashes, marker=marker)
    axes.set(xlabel="round", ylabel=unit, **({"ylim": (0, 101)} if unit.endswith("%") else {"yscale": "log"}))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure
