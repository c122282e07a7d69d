"""A block's tables for a paper: defences by attacks, with intervals, and the tests between the defences."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median, stdev

from hedgerow.common.errors import InputError
from hedgerow.runs.records import read_metrics

from .backdoors import ALIVE, Course, course_of
from .grouping import own_settings
from .intervals import LEVEL, half_width, holm, paired
from .results import Name, Result, by
from .scoreboard import WORST, Board, Score, column_name
from .tables import Best, Cell, Table

_MOST_ATTACKS_ACROSS = 7
_BYTES = ("bytes_up", "bytes_down")


def board_of(block: Sequence[Result], share: Callable[[Result], float | None]) -> Board:
    """In percent, under the attacks that have this score. Empty if none has."""

    def score(runs: Sequence[Result]) -> Score:
        found = {run.config.seed: 100 * value for run in runs if run.summary and (value := share(run)) is not None}
        return Score(list(found.values()), None, seeds=list(found))

    attacks = [attack for attack, runs in by(block, "attack").items() if score(runs).percents]
    rules = by(block, "strategy").items() if attacks else ()
    return {rule: {attack: score(by(runs, "attack").get(attack, [])) for attack in attacks} for rule, runs in rules}


def most_seeds(board: Board) -> int:
    return max(len(score.percents) for row in board.values() for score in row.values())


def by_attacks(board: Board, block: Sequence[Result], name: Name, *, lower_wins: bool = False) -> Table:
    """A row for each rule, unless there are too many attacks for that to fit a page."""
    seeds, sign = most_seeds(board), -1 if lower_wins else 1
    columns = {key: _marked([row[key] for row in board.values()], seeds, sign) for key in next(iter(board.values()))}
    return _laid_out(list(board), columns, block, name)


def side_by_side(first: Board, second: Board, block: Sequence[Result], name: Name) -> Table:
    """Two means in each cell, under the attacks that `second` has."""

    def cell(rule: str, attack: str) -> str:
        means = (board.get(rule, {}).get(attack, Score([], None)).mean for board in (first, second))
        return " / ".join("-" if mean is None else f"{mean:.1f}" for mean in means)

    columns = {attack: [cell(rule, attack) for rule in second] for attack in next(iter(second.values()))}
    return _laid_out(list(second), columns, block, name)


def lifespans(block: Sequence[Result], name: Name) -> Table | None:
    """For backdoors whose attackers left before the end, if any did."""

    def cell(runs: Sequence[Result]) -> str:
        courses = [(course, run) for run in runs if (course := _course(run)) and course.last_attack < run.rounds_done]
        lasted = [
            run.rounds_done - own.last_attack if own.lasted is None else own.lasted * (own.on_leaving >= ALIVE)
            for own, run in courses
        ]
        return "≥ " * any(own.lasted is None for own, _ in courses) + f"{fmean(lasted):.1f}" if courses else "-"

    rules = {rule: by(runs, "attack") for rule, runs in by(block, "strategy").items()}
    columns = {attack: [cell(row.get(attack, [])) for row in rules.values()] for attack in by(block, "attack")}
    columns = {attack: cells for attack, cells in columns.items() if set(cells) != {"-"}}
    return _laid_out(list(rules), columns, block, name) if columns else None


def _course(run: Result) -> Course | None:
    try:
        return course_of(read_metrics(run.path)) if "backdoor_success" in run.summary else None
    except (InputError, KeyError, TypeError, ValueError):  # One damaged cell does not stop the report.
        return None


def costs(block: Sequence[Result], name: Name) -> Table:
    """Attackers take time of their own, so runs with none come first."""
    rows: list[list[Cell]] = []
    for rule, runs in by((run for run in block if run.summary and run.rounds_done), "strategy").items():
        runs = [run for run in runs if not run.attackers] or runs
        times = [1000 * seconds for run in runs if (seconds := run.summary.get("seconds_per_round")) is not None]
        sizes = ([r.costs[key] / r.rounds_done / 1e6 for r in runs if key in r.costs] for key in _BYTES)
        rows.append([name(rule), *(f"{median(values):.4g}" if values else "-" for values in (times, *sizes))])
    return Table(["defence", "milliseconds", "megabytes up", "megabytes down"], rows)


def _laid_out(
    rules: Sequence[str], attacks: Mapping[str, Sequence[Cell]], block: Sequence[Result], name: Name
) -> Table:
    owns = own_settings(block)
    rows: list[list[Cell]] = [
        [name(rule), *owns[rule].values(), *cells] for rule, *cells in zip(rules, *attacks.values(), strict=True)
    ]
    settings = [key.replace("_", " ") for key in next(iter(owns.values()))]
    table = Table(["defence", *settings, *(column_name(attack, block, name) for attack in attacks)], rows)
    return table.transposed() if len(attacks) > max(_MOST_ATTACKS_ACROSS, len(rules)) else table


def _marked(column: Sequence[Score], seeds: int, sign: int) -> list[Cell]:
    merits = [-math.inf if score.mean is None else round(sign * score.mean, 2) for score in column]
    rivals = [score for score in column if score.percents]
    cells: list[Cell] = []
    for score, merit in zip(column, merits, strict=True):
        fewer = f" ({len(score.percents)} of {seeds} seeds)" * (0 < len(score.percents) < seeds)
        # A worst case that lacks some attacks is only an upper bound.
        if merit == max(merits) and len(rivals) > 1 and not score.partial:
            tests = [paired(score.by_seed, other.by_seed) for other in rivals if other is not score]
            clear = all(test and sign * test.mean > 0 and test.p < 1 - LEVEL for test in tests)
            cells.append(Best(score.text + "†" * clear + fewer))
        else:
            cells.append(score.text + fewer)
    return cells


def scores(boards: Mapping[str, Board]) -> Table:
    """Every mean behind the tables, a row for each."""
    rows: list[list[Cell]] = []
    for name, board in boards.items():
        for rule, attack, score in ((rule, *cell) for rule, row in board.items() for cell in row.items()):
            if (mean := score.mean) is not None and not score.partial:
                spread = stdev(score.percents) if len(score.percents) > 1 else None
                interval = _interval(mean, float(half_width(score.percents)))
                rows.append([name, rule, attack, len(score.percents), mean, spread, *interval])
    return Table(["score", "strategy", "attack", "seeds", "mean", "standard_deviation", "low", "high"], rows)


def comparisons(board: Board) -> Table:
    """Each pair of rules in each column, the worst case first."""
    rows: list[list[Cell]] = []
    for attack in sorted(next(iter(board.values())), key=lambda attack: attack != WORST):
        whole = {rule: row[attack].by_seed for rule, row in board.items() if not row[attack].partial}
        tests = {pair: test for pair in combinations(whole, 2) if (test := paired(*map(whole.__getitem__, pair)))}
        for (pair, test), adjusted in zip(tests.items(), holm([test.p for test in tests.values()]), strict=True):
            ps = [None if math.isnan(p) else f"{p:.3g}" for p in (test.p, adjusted)]
            rows.append([attack, *pair, test.pairs, test.mean, *_interval(test.mean, test.half_width), *ps])
    return Table(["attack", "first", "second", "seeds", "difference", "low", "high", "p", "p_holm"], rows)


def _interval(mean: float, half: float) -> list[Cell]:
    return [None, None] if math.isnan(half) else [mean - half, mean + half]
