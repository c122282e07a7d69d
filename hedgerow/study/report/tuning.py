"""Choosing each defence's settings on validation samples, by its worst case over the attacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from hedgerow.common.errors import excerpt
from hedgerow.study.sweep.grid import Sweep
from hedgerow.study.sweep.manifest import CANNOT_HOLD

from .grouping import block_keys
from .results import FAILED, Name, Result, by, group
from .tables import Best, Cell, Table

# What a summary says without the test samples. Any other entry may be a score on them, such as a user's metric.
_NOT_FROM_THE_TEST = ("rounds", "diverged", "f", "validation_accuracy", "validation_loss", "seconds_per_round")
_NOT_FROM_THE_TEST += ("attackers", "attackers_kept", "honest_kept")


@dataclass
class Candidate:
    """One combination of the tuned settings, under every attack and seed."""

    runs: list[Result]

    @property
    def fault(self) -> str | None:
        """A candidate that cannot finish under some attack has no worst case, and is out."""
        return next((run.state for run in self.runs if run.state.startswith((FAILED, CANNOT_HOLD))), None)

    @cached_property
    def worst(self) -> tuple[float, float, str]:
        """The mean validation accuracy, minus the mean loss, and the attack. The loss decides ties and regressions."""

        def merit(seeds: Sequence[Result]) -> tuple[float, float]:
            losses = [run.summary["validation_loss"] for run in seeds]
            accuracy = fmean(run.summary["validation_accuracy"] or 0 for run in seeds)
            return round(accuracy, 12), -math.inf if None in losses else -fmean(losses)

        return min((*merit(seeds), attack) for attack, seeds in by(self.runs, "attack").items())


@dataclass
class Contest:
    """The candidates of one defence, where everything that is not tuned is the same."""

    candidates: list[Candidate]

    @cached_property
    def standing(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.fault]

    @cached_property
    def missing(self) -> int:
        """How many more runs it takes for the candidates to have met the same attacks on the same seeds."""
        trials = {(run.config.attack, run.config.seed) for candidate in self.standing for run in candidate.runs}
        return sum(len(trials) - sum(bool(run.summary) for run in candidate.runs) for candidate in self.standing)

    @cached_property
    def choice(self) -> Candidate | None:
        return None if self.missing else max(self.standing, key=lambda candidate: candidate.worst[:2], default=None)


class Tuning:
    def __init__(self, sweep: Sweep, results: Sequence[Result]) -> None:
        self.keys = tuple(sweep.tune)
        marked = [replace(run, tuned=self.keys) if run.config.evaluate_on == "both" else run for run in results]
        fixed = [*block_keys(marked, ["strategy", "attack"]), "strategy"]
        self.contests = [
            Contest([Candidate(runs) for runs in group(entrants, self._values).values()])
            for entrants in group((run for run in marked if run.tuned), lambda run: run.settings(fixed)).values()
        ]
        chosen = {run.path for contest in self.contests if contest.choice for run in contest.choice.runs}
        self.results = [run if not run.tuned or run.path in chosen else _withheld(run) for run in marked]
        """Every run. Only the chosen ones, and those that are not tuned, have their test scores."""
        # A defence with no candidate left keeps a row, which says why.
        hopeless = {run.path for c in self.contests if not c.standing for run in c.candidates[0].runs}
        self.reported = [run for run in self.results if not run.withheld or run.path in hopeless]

    def _values(self, run: Result) -> tuple[object, ...]:
        return tuple(getattr(run.config, key) for key in self.keys)

    def cautions(self) -> list[str]:
        if not (waiting := [contest for contest in self.contests if contest.missing]):
            return []
        names = ", ".join(dict.fromkeys(contest.candidates[0].runs[0].defence for contest in waiting))
        count = sum(contest.missing for contest in waiting)
        return [f"The test scores of {names} are held back until the choice is made, which takes {count} more runs."]

    def choices_behind(self, block: Sequence[Result], name: Name) -> Table:
        """Every candidate of the defences in this block, with its worst validation score."""
        paths, rows = {run.path for run in block}, []
        keys = [key for key in self.keys if key not in ("strategy", "stages")]
        for contest in self.contests:
            if any(candidate.runs[0].path in paths for candidate in contest.candidates):
                for candidate in contest.candidates:
                    run = candidate.runs[0]
                    settings = [name(run.row), *(str(getattr(run.config, key)) for key in keys)]
                    rows.append([*settings, *_outcome(contest, candidate, name)])
        header = ["defence", *(key.replace("_", " ") for key in keys), "worst validation score", "under", "outcome"]
        return Table(header, rows)


def _outcome(contest: Contest, candidate: Candidate, name: Name) -> list[Cell]:
    if candidate.fault or contest.missing:
        return [None, None, excerpt(candidate.fault or "undecided", 60)]
    accuracy, gain, attack = candidate.worst
    classifies = any(run.summary["validation_accuracy"] is not None for run in candidate.runs)
    score = f"{100 * accuracy:.2f}%" if classifies else f"loss {-gain:.5g}"
    return [Best(score), name(attack), "chosen"] if candidate is contest.choice else [score, name(attack), None]


def _withheld(run: Result) -> Result:
    summary = {key: value for key, value in run.summary.items() if key in _NOT_FROM_THE_TEST}
    return replace(run, summary=summary, curve=run.curve[:0], scores={}, withheld=True)
