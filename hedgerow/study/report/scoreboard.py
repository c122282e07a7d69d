"""Final accuracies, rule by attack."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from hedgerow.study.sweep.manifest import CANNOT_HOLD

from .grouping import own_settings
from .intervals import half_width
from .results import Name, Result, by
from .tables import Cell, Table

WORST = "worst case"


@dataclass
class Score:
    percents: list[float]
    """One for each finished seed."""
    published: float | None
    partial: bool = False
    """A worst case over only some of the attacks, so an upper bound."""
    cannot_hold: bool = False
    backdoor_success: float | None = None
    seeds: list[int] = field(default_factory=list)

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip(self.seeds, self.percents, strict=True))

    @property
    def mean(self) -> float | None:
        return fmean(self.percents) if self.percents else None

    @property
    def text(self) -> str:
        if self.mean is None:
            return CANNOT_HOLD if self.cannot_hold else "-"
        spread = f" ± {half_width(self.percents):.2f}" if len(self.percents) > 1 else ""
        return "≤ " * self.partial + f"{self.mean:.2f}{spread}"

    @property
    def aside(self) -> str:
        if self.backdoor_success is not None:
            return f"[{100 * self.backdoor_success:.0f}% success]"
        return "" if self.published is None else f"({self.published:.2f})"


Board = Mapping[str, Mapping[str, Score]]
"""By rule, and then by attack."""


def score_of(seeds: Sequence[Result]) -> Score:
    cell = seeds[0].published if seeds else None
    successes = [result.summary["backdoor_success"] for result in seeds if "backdoor_success" in result.summary]
    return Score(
        [result.percent for result in seeds if result.percent is not None],
        cell.percent if cell else None,
        cannot_hold=any(result.state.startswith(CANNOT_HOLD) for result in seeds),
        backdoor_success=fmean(successes) if successes else None,
        seeds=[result.config.seed for result in seeds if result.percent is not None],
    )


def scoreboard(block: Sequence[Result], *, ranked: bool = False) -> dict[str, dict[str, Score]]:
    attacks, board = list(by(block, "attack")), {}
    for rule, results in by(block, "strategy").items():
        row = {attack: score_of(by(results, "attack").get(attack, [])) for attack in attacks}
        finished = [score for score in row.values() if score.percents]
        published = [score.published for score in row.values() if score.published is not None]
        worst = min(finished, key=lambda score: fmean(score.percents), default=Score([], None))
        if any(score.cannot_hold for score in row.values()):
            board[rule] = row | {WORST: Score([], None, cannot_hold=True)}
        else:
            lowest = min(published, default=None)
            partial = len(finished) < len(row)
            board[rule] = row | {WORST: replace(worst, published=lowest, partial=partial, backdoor_success=None)}
    return dict(sorted(board.items(), key=lambda item: -(item[1][WORST].mean or -1))) if ranked else board


def f_without_attack(block: Sequence[Result]) -> str:
    """Such as ` (f=5)`, to follow the name of the column with no attack. A spec that states its f says so itself."""
    runs = [result for result in block if result.config.attack == "none" and result.summary.get("f") is not None]
    told = [result for result in runs if not re.search(r"[:,]\s*f\s*=", result.config.strategy)] or runs
    return f" (f={'/'.join(map(str, sorted({result.summary['f'] for result in told})))})" if told else ""


def row_names(block: Sequence[Result], name: Name) -> dict[str, str]:
    """Each rule with the settings that are its own."""
    owns = own_settings(block).items()
    return {rule: ", ".join([name(rule), *(f"{key}={value}" for key, value in own.items())]) for rule, own in owns}


def column_name(attack: str, block: Sequence[Result], name: Name) -> str:
    return name(attack) + f_without_attack(block) * (attack == "none")


def ranking(block: Sequence[Result], name: Name) -> Table:
    """The rules from the best worst case down, each with the attack that hurt it most."""
    rows: list[list[Cell]] = []
    names = row_names(block, name)
    for rule, row in scoreboard(block, ranked=True).items():
        worst = row.pop(WORST)
        culprit = next((name(key) for key, score in row.items() if worst.percents and score.mean == worst.mean), None)
        successes = [100 * score.backdoor_success for score in row.values() if score.backdoor_success is not None]
        unattacked = row["none"].mean if "none" in row else None
        rows.append([names[rule], worst.text, culprit, unattacked, max(successes, default=None)])
    return Table(["rule", WORST, "under", "unattacked" + f_without_attack(block), "backdoor success"], rows)
