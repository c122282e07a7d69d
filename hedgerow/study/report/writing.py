"""The report of a run or a sweep."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hedgerow.study.sweep.grid import Sweep

from . import figures
from .attack_report import attackers
from .cautions import cautions, code_table, failures
from .document import Attachment, Document, Part, Plot, Section
from .frame import axes_of
from .grouping import blocks
from .leaf_report import natural_clients
from .page import write_page
from .paper import paper_sections
from .published import KEYS
from .results import Name, Names, Result, by, read_results, varies
from .scoreboard import column_name, ranking, row_names, scoreboard
from .tables import Cell, Table
from .traffic import traffic_sections
from .tuning import Tuning

log = logging.getLogger(__name__)

_AXES = {"attackers": "byzantine", "batch-size": "batch_size"}
_OUTCOME = ("accuracy_percent", "seed", "rounds")


def write_report(directory: Path, out: Path) -> Path:
    document = document_of(directory)
    for warning in document.warnings:
        log.warning("%s", warning)
    return write_page(document, out)


def document_of(directory: Path) -> Document:
    """The report of a run or a sweep as it stands, finished or not."""
    sweep, results = read_results(directory)
    tuning, name = Tuning(sweep, results), Names(sweep.labels)
    results, reported = tuning.results, tuning.reported
    sections = [*paper_sections(tuning, sweep.labels)] if sweep.cells else []
    sections += _comparisons(reported, sweep.figures, name)
    if parts := [*natural_clients(reported, name)]:
        sections.append(Section("Natural clients", parts))
    if "bytes" in sweep.figures or any(result.config.compression != "none" for result in reported):
        sections += traffic_sections(reported, name)
    for label, block in blocks(reported, ["strategy", "attack"]).items():
        if any(result.rounds_done and not result.withheld for result in block):
            sections.append(Section(label, [*_block(label, block, sweep.figures, name), *attackers(block, name)]))
    sections.append(Section("Runs", [*_records(sweep, results)]))
    finished, runs = sum(bool(result.summary) for result in results), len(results) + len(sweep.invalid)
    return Document(sweep.title, sections, cautions(sweep, results) + tuning.cautions(), finished, runs)


def _records(sweep: Sweep, results: Sequence[Result]) -> Iterator[Part]:
    """These give specs and never labels, so that a run can be repeated from them."""
    yield _runs(sweep, results).titled("list", "Every run, finished or not", folded=len(results) > 20)
    settings = results[0].config.values().items() if results else ()
    shared = [[key, str(value)] for key, value in settings if not varies(results, key)]
    yield Table(["setting", "value"], shared).titled("settings", "Settings that all runs share", folded=True)
    if (failed := failures(sweep, results)).rows:
        yield failed.titled("failures", "The runs that failed, and why")
    yield code_table(results).titled("code", "The code that made the results", folded=True)
    if rows := [
        [*r.published.spelling.values(), *_outcome(r)] for r in results if r.published and r.percent is not None
    ]:
        yield Attachment("table2", Table([*KEYS, *_OUTCOME], rows).as_csv())
    if "ranking" in sweep.figures:
        yield Attachment("gauntlet", _gauntlet(sweep, results).as_csv())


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


def _comparisons(results: Sequence[Result], wanted: Sequence[str], name: Name) -> Iterator[Section]:
    """The figures that cut across blocks."""
    for setting in (_AXES[figure] for figure in wanted if figure in _AXES):
        for label, block in blocks(results, ["strategy", "attack", setting]).items():
            if any(result.rounds_done for result in block):
                draw = partial(figures.accuracy_against, label, block, setting, name)
                parts: list[Part] = [Plot("final", "Final accuracy. Bars span the seeds.", draw)]
                for rule, runs in by(block, "strategy").items() if "loss" in wanted else []:
                    draw = partial(figures.learning_curves, f"{label}, {name(rule)}", runs, "attack", setting, name)
                    for up in ("loss", "accuracy"):
                        parts += [
                            Plot(f"{up}-{len(parts)}", f"The {up} by {setting}.", partial(draw, loss=up == "loss"))
                        ]
                yield Section(f"{label}, by {setting}", parts)
    if recorded := [result for result in results if result.cosines]:
        draw = partial(figures.cosine_maps, blocks(recorded, []))
        yield Section("Pairwise cosines", [Plot("map", "1 is the same direction and -1 the opposite.", draw)])


def _block(label: str, block: Sequence[Result], wanted: Sequence[str], name: Name) -> Iterator[Part]:
    split = block[0].config.scored_split
    if "partition" in wanted:
        begun = next(result for result in block if result.rounds_done)
        caption = f"How many training samples of each class each client holds, at seed {begun.config.seed}."
        yield Plot("partition", caption, partial(figures.partition_map, label, begun))
    classifies = any(np.isfinite(result.curve[:, 1]).any() for result in block)
    if len(block) > 1 and classifies:
        board, rules = scoreboard(block, ranked="ranking" in wanted), row_names(block, name)
        column = partial(column_name, block=block, name=name)
        if "ranking" in wanted:
            yield ranking(block, name).titled("ranking", f"Final {split} accuracy in percent, by worst case")
        scores = [score for row in board.values() for score in row.values()]
        caption = f"Final {split} accuracy in percent, ± its 95% confidence interval where there are several seeds."
        caption += " The study's published value is in brackets." * any(result.published for result in block)
        caption += " ≤ marks a worst case that lacks some attacks." * any(s.partial and s.percents for s in scores)
        yield Plot("heat-map", caption, partial(figures.heat_map, label, board, rules.__getitem__, column))
        rows = [
            [rules[rule], *(f"{s.text if s.percents or s.cannot_hold else 'n/a'} {s.aside}" for s in row.values())]
            for rule, row in board.items()
        ]
        header = ["rule", *map(column, next(iter(board.values())))]
        yield Table(header, rows).titled("accuracy", "The same as a table", folded=True)
    for up in ["accuracy"] * classifies + ["loss"] * ("loss" in wanted or not classifies):
        draw = partial(figures.learning_curves, label, block, "strategy", "attack", name, loss=up == "loss")
        yield Plot(f"{up}-curves", f"The {split} {up} during training. Bands span the seeds.", draw)
    caption = (
        "Whom the rule trusted, at the first seed. Purple is left out, white an equal share, orange more; grey did not "
        "run. Attackers come first, above the red line. At most 200 clients are shown."
    )
    if block[0].config.algorithm not in ("mocha", "local", "pooled"):
        yield Plot("trust", caption, partial(figures.trust_map, label, block, name))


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
