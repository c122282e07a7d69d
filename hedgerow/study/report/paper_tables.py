"""A block's tables for a paper: defences by attacks, with intervals, and the tests between the defences."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import stdev

from .grouping import own_settings
from .intervals import LEVEL, half_width, holm, paired
from .results import Name, Result, by
from .scoreboard import WORST, Board, Score, column_name
from .tables import Best, Cell, Table

_MOST_ATTACKS_ACROSS = 7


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
    attacks, owns, seeds = list(next(iter(board.values()))), own_settings(block), most_seeds(board)
    columns = [_marked([row[attack] for row in board.values()], seeds, -1 if lower_wins else 1) for attack in attacks]
    rows: list[list[Cell]] = [
        [name(rule), *owns[rule].values(), *cells] for rule, *cells in zip(board, *columns, strict=True)
    ]
    settings = [key.replace("_", " ") for key in next(iter(owns.values()))]
    table = Table(["defence", *settings, *(column_name(attack, block, name) for attack in attacks)], rows)
    return table.transposed() if len(attacks) > max(_MOST_ATTACKS_ACROSS, len(board)) else table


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
