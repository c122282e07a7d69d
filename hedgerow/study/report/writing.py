"""One self-contained HTML page for a run or a sweep, with each figure and table as files too."""

import logging
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np

from hedgerow.common.files import write_atomically, writing
from hedgerow.study.sweep.grid import Sweep

from . import figures
from .attack_report import add_attackers
from .cautions import cautions, code_table, failures
from .frame import axes_of
from .grouping import blocks
from .leaf_report import add_natural_clients
from .page import Page
from .paper import write_paper
from .published import KEYS
from .results import Result, by, read_results
from .scoreboard import f_without_attack, ranking, row_names, scoreboard
from .tables import Cell, Table
from .tuning import Tuning

log = logging.getLogger(__name__)

_AXES = {"attackers": "byzantine", "batch-size": "batch_size"}
_OUTCOME = ("accuracy_percent", "seed", "rounds")


def write_report(directory: Path, out: Path) -> Path:
    sweep, results = read_results(directory)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    page, tuning = Page(out), Tuning(sweep, results)
    results, reported = tuning.results, tuning.reported
    with matplotlib.rc_context(figures.STYLE):  # pyright: ignore[reportArgumentType]
        write_paper(page, sweep, tuning)
        _add_comparisons(page, reported, sweep.figures)
        add_natural_clients(page, reported)
        for label, block in blocks(reported, ["strategy", "attack"]).items():
            if any(result.rounds_done and not result.withheld for result in block):
                _add_block(page, label, block, sweep.figures)
    page.section("Runs")
    page.table("list", "Every run, finished or not", _runs(sweep, results), folded=len(results) > 20)
    settings = results[0].config.values().items() if results else ()
    shared: list[list[Cell]] = [[key, str(value)] for key, value in settings if len(by(results, key)) == 1]
    page.table("settings", "Settings that all runs share", Table(["setting", "value"], shared), folded=True)
    if (failed := failures(sweep, results)).rows:
        page.table("failures", "The runs that failed, and why", failed)
    page.table("code", "The code that made the results", code_table(results), folded=True)
    if full_length := [(r, r.published.spelling) for r in results if r.published and r.percent is not None]:
        rows: list[list[Cell]] = [[*names.values(), *_outcome(r)] for r, names in full_length]
        write_atomically(out / "table2.csv", Table([*KEYS, *_OUTCOME], rows).as_csv().encode())
    if "ranking" in sweep.figures:
        write_atomically(out / "gauntlet.csv", _gauntlet(sweep, results).as_csv().encode())

    for warning in (warnings := cautions(sweep, results) + tuning.cautions()):
        log.warning("%s", warning)
    finished = sum(bool(result.summary) for result in results)
    runs = len(results) + len(sweep.invalid)
    return page.write(sweep.title, finished, runs, warnings)


def _gauntlet(sweep: Sweep, results: Sequence[Result]) -> Table:
    more = [key for key in axes_of(sweep, results) if key not in (*KEYS, *_OUTCOME, "f")]
    rows: list[list[Cell]] = [
        [*_settings(result, KEYS), *_outcome(result), result.summary["f"], *_settings(result, more)]
        for result in results
        if result.summary and not result.withheld
    ]
    return Table([*KEYS, *_OUTCOME, "f", *more], rows)


def _settings(result: Result, keys: Sequence[str]) -> list[Cell]:
    """As text, since a table would round a learning rate."""
    values = (result.versions.get(key, getattr(result.config, key)) for key in keys)
    return [value if isinstance(value, int) else str(value) for value in values]


def _outcome(result: Result) -> list[Cell]:
    return [result.percent, result.config.seed, result.config.rounds]


def _add_comparisons(page: Page, results: Sequence[Result], wanted: Sequence[str]) -> None:
    """The figures that cut across blocks."""
    for setting in (_AXES[name] for name in wanted if name in _AXES):
        for label, block in blocks(results, ["strategy", "attack", setting]).items():
            if any(result.rounds_done for result in block):
                page.section(f"{label}, by {setting}")
                page.figure(
                    "final", "Final accuracy. Bars span the seeds.", figures.accuracy_against(label, block, setting)
                )
                for rule, runs in by(block, "strategy").items() if "loss" in wanted else []:
                    for name in ("loss", "accuracy"):
                        curves = figures.learning_curves(
                            f"{label}, {rule}", runs, "attack", setting, loss=name == "loss"
                        )
                        page.figure(f"{name}-{len(page.sections[-1][1])}", f"The {name} by {setting}.", curves)
    if recorded := [result for result in results if result.cosines]:
        page.section("Pairwise cosines")
        page.figure("map", "1 is the same direction and -1 the opposite.", figures.cosine_maps(blocks(recorded, [])))


def _add_block(page: Page, label: str, block: Sequence[Result], wanted: Sequence[str]) -> None:
    page.section(label)
    split = block[0].config.scored_split
    if "partition" in wanted:
        begun = next(result for result in block if result.rounds_done)
        caption = f"How many training samples of each class each client holds, at seed {begun.config.seed}."
        page.figure("partition", caption, figures.partition_map(label, begun))
    classifies = any(np.isfinite(result.curve[:, 1]).any() for result in block)
    if len(block) > 1 and classifies:
        names, f = row_names(block), f_without_attack(block)
        board = {
            names[rule]: {attack + f * (attack == "none"): score for attack, score in row.items()}
            for rule, row in scoreboard(block, ranked="ranking" in wanted).items()
        }
        if "ranking" in wanted:
            page.table("ranking", f"Final {split} accuracy in percent, by worst case", ranking(block))
        scores = [score for row in board.values() for score in row.values()]
        caption = f"Final {split} accuracy in percent, ± its 95% confidence interval where there are several seeds."
        caption += " The study's published value is in brackets." * any(result.published for result in block)
        caption += " ≤ marks a worst case that lacks some attacks." * any(s.partial and s.percents for s in scores)
        page.figure("heat-map", caption, figures.heat_map(label, board))
        rows: list[list[Cell]] = [
            [rule, *(f"{s.text if s.percents or s.cannot_hold else 'n/a'} {s.aside}" for s in row.values())]
            for rule, row in board.items()
        ]
        page.table("accuracy", "The same as a table", Table(["rule", *next(iter(board.values()))], rows), folded=True)
    for name in ["accuracy"] * classifies + ["loss"] * ("loss" in wanted or not classifies):
        curves = figures.learning_curves(label, block, "strategy", "attack", loss=name == "loss")
        page.figure(f"{name}-curves", f"The {split} {name} during training. Bands span the seeds.", curves)
    caption = (
        "Whom the rule trusted, at the first seed. Purple is left out, white an equal share, orange more; grey did not "
        "run. Attackers come first, above the red line. At most 200 clients are shown."
    )
    if block[0].config.algorithm not in ("mocha", "local", "pooled"):
        page.figure("trust", caption, figures.trust_map(label, block))
    add_attackers(page, block)


def _runs(sweep: Sweep, results: Sequence[Result]) -> Table:
    keys, totals = axes_of(sweep, results), ["attackers", "attackers_kept", "honest_kept"]
    rows: list[list[Cell]] = [
        [
            *_settings(result, keys),
            result.percent,
            result.published.percent if result.published else None,
            *map(result.summary.get, totals),
            result.state + ", not chosen" * (result.withheld and bool(result.summary)),
        ]
        for result in results
    ]
    return Table([*keys, "accuracy_percent", "published", *totals, "state"], rows)
