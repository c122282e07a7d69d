"""An audit's runs. They are the cells of one sweep, so each is made once and a stopped audit resumes."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.common.errors import HedgerowError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs.records import read_summary
from hedgerow.study.sweep.grid import Sweep
from hedgerow.study.sweep.manifest import MANIFEST, cell_namer, cell_path, last_line, read_manifest
from hedgerow.study.sweep.running import default_jobs, run_sweep, summary_of, unfinished

from .candidates import Candidate, named

log = logging.getLogger(__name__)

SWEEP, CONFIRMED = "runs", "confirmed"
OnRun = Callable[[str, int, int, str, dict[str, Any] | str], None]
"""The run's stage, how many of its batch have ended, the batch's size, the attack, and the summary or why it failed."""


@dataclass(frozen=True)
class Finding:
    candidate: Candidate
    config: Config
    path: Path
    summary: dict[str, Any]
    confirmed: bool = False
    """Whether it ran with the user's own engine and threads."""
    metric: str = "accuracy"

    @property
    def quality(self) -> tuple[float, float]:
        """Lower is worse for the defence. A task with no accuracy goes by its loss."""
        loss = self.summary["loss"]
        return self.summary[self.metric] or 0, -math.inf if loss is None else -loss


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.quality)


class _Job(NamedTuple):
    stage: str
    config: Config
    cost: float


@dataclass
class Runs:
    config: Config
    directory: Path
    jobs: int | None
    ray_address: str | None
    on_run: OnRun
    metric: str = "accuracy"
    """The score that attacks try to lower."""
    findings: dict[str, Finding] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why, by attack."""

    _queued: dict[str, _Job] = field(default_factory=dict)
    _failed: set[str] = field(default_factory=set)

    def queue(self, stage: str, candidates: Sequence[Candidate], rounds: int = 0, **changes: Any) -> list[Config]:
        """Have these made along with the next `run`, so that no worker waits for want of work."""
        configs = [self._config_for(candidate, rounds or self.config.rounds, changes) for candidate in candidates]
        for candidate, config in zip(candidates, configs, strict=True):
            if (name := self._name_of(config)) not in self._failed:
                self._queued[name] = _Job(stage, config, candidate.cost * config.rounds)
        return configs

    def run(self, stage: str, candidates: Sequence[Candidate], rounds: int = 0, **changes: Any) -> list[Finding]:
        """Those that finish, in the order given."""
        configs, folder = self.queue(stage, candidates, rounds, **changes), self.directory / SWEEP
        if self._queued:
            self._make_queued(folder)
        found = {}
        for candidate, config in zip(candidates, configs, strict=True):
            if summary := summary_of(folder, name := self._name_of(config)):
                path = cell_path(folder, name)
                found[name] = Finding(candidate, config, path, summary, self._runs_as_asked, self.metric)
        self.findings |= found
        return list(found.values())

    def one(self, stage: str, candidate: Candidate, **changes: Any) -> Finding:
        """A run that the audit cannot do without."""
        if not (found := self.run(stage, [candidate], **changes)):
            raise HedgerowError(f"the audit's run for `{stage}` failed: {self.failures[candidate.attack]}")
        return found[0]

    def finished_earlier(self) -> list[Candidate]:
        """The attacks that have had a full run, which a search with another budget might not choose again."""
        folder = self.directory / SWEEP
        cells = read_manifest(folder, taken_out=True).cells if (folder / MANIFEST).exists() else {}
        tried = {name: named(cell.attack) for name, cell in cells.items() if cell.attack != NO_ATTACK}
        return [
            candidate
            for name, candidate in tried.items()
            if name == self._name_of(self._config_for(candidate, self.config.rounds, {})) and summary_of(folder, name)
        ]

    def _make_queued(self, folder: Path) -> None:
        # The longest start first, so that the workers end together.
        jobs, self._queued = dict(sorted(self._queued.items(), key=lambda item: -item[1].cost)), {}
        sweep = Sweep(f"The audit of {self.config.strategy}", [], {name: job.config for name, job in jobs.items()})
        waiting, ended = len(unfinished(sweep, folder)), []

        def on_cell(name: str, failure: str | None) -> None:
            ended.append(name)
            result = summary_of(folder, name) or last_line(failure or "")
            self.on_run(jobs[name].stage, len(ended), max(waiting, len(ended)), jobs[name].config.attack, result)

        failed = run_sweep(sweep, folder, self.jobs or default_jobs(sweep), on_cell, self.ray_address)
        self.failures |= {jobs[name].config.attack: last_line(reason) for name, reason in failed.items()}
        self._failed |= failed.keys()

    def confirm(self, finding: Finding) -> Finding:
        """Run it as `hedgerow run` would. Threads and engines round differently, and an attack can amplify that."""
        config = self.config.model_copy(update={"attack": finding.config.attack, "observers": ()})
        path = self.directory / CONFIRMED / finding.path.name
        finished = read_summary(path)
        summary = run_experiment(config, path, resume=True).summary
        if not finished:
            self.on_run("confirming", 1, 1, config.attack, summary)
        return replace(finding, path=path, summary=summary, confirmed=True)

    @cached_property
    def _name_of(self) -> Callable[[Config], str]:
        return cell_namer(self.directory / SWEEP)

    @property
    def _runs_as_asked(self) -> bool:
        same_threads = bool(self.config.threads) or torch.get_num_threads() == 1
        return same_threads and self.config.engine == "local" and not self.ray_address

    def _config_for(self, candidate: Candidate, rounds: int, changes: dict[str, Any]) -> Config:
        config = self.config
        decays = tuple(max(last * rounds // config.rounds, 1) for last in config.decay_after)
        shape = {"attack": candidate.spec(rounds), "rounds": rounds, "decay_after": decays}
        return config.model_copy(update=shape | {"engine": "local", "observers": ()} | changes)
