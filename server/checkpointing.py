"""Saving a run as it goes, and taking it up again."""

import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from hedgerow.algorithms.solver import Solver
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.experiment.migrations import values_of_first_checkpoint
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values
from hedgerow.observers import Observer
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.runs.records import CHECKPOINT, MODEL
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.server.keeping import CheckpointKeeper
from hedgerow.server.statistics import RunStatistics

log = logging.getLogger(__name__)


class Checkpointer(Observer):
    solver: Solver
    directory: RunDirectory

    def __post_init__(self) -> None:
        self.plan = self.solver.plan
        self._keeper: CheckpointKeeper | None = None
        self._save_seconds = 0.0
        self.statistics, self._saved_at, self._warned = RunStatistics(), time.monotonic(), False

    def resume(self) -> RunStatistics:
        """Give the solver the state in the run's checkpoint, if it has one. Returns the totals so far."""
        directory = self.directory
        if directory.summary is not None and not (directory.path / MODEL).exists():
            if not (directory.path / CHECKPOINT).exists():
                raise InputError(
                    f"{directory.path} has lost both its model and its checkpoint; restore one from a copy"
                )
            self._load(Checkpoint.read(directory.path / CHECKPOINT))
            directory.write_model(self.solver.model_tensors())
            log.info("restored %s from the checkpoint", directory.path / MODEL)
        elif checkpoint := directory.checkpoint:
            if checkpoint.incomplete and self.plan.deployed:
                raise InputError(
                    f"cannot resume {directory.path}: {checkpoint.incomplete} keeps a memory that the checkpoint "
                    "lacks, because it has no state() and restore(). Add those methods, and begin a new run from this "
                    f"model with --start-from {directory.path}"
                )
            if checkpoint.incomplete:
                log.warning(
                    "The checkpoint lacks what %s remembers, so the run replays from round 1.", checkpoint.incomplete
                )
                directory.checkpoint, directory.metrics_bytes = None, 0
            else:
                self._load(checkpoint)
        return self.statistics

    def _load(self, checkpoint: Checkpoint) -> None:
        self.solver.values = stored_values(checkpoint, self.plan, self.solver.values, self.directory.path)
        self.statistics = RunStatistics(**checkpoint.progress)
        self.solver.restore(checkpoint.state_on(self.plan.device))

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        self._saved_at, self._keeper = time.monotonic(), CheckpointKeeper(plan, directory.path)
        if directory.checkpoint and self._keeper.wants(directory.resumed_after, resumed=True):
            self._keeper.keep(directory.resumed_after, directory.checkpoint)

    def on_round(self, record: dict[str, Any]) -> None:
        pause = self.plan.config.checkpoint_seconds
        if pause and self.plan.keeps_evidence:
            # Evidence makes a checkpoint large, and writing it must stay a small share of the run.
            pause = max(pause, min(50 * self._save_seconds, 60))
        if time.monotonic() - self._saved_at >= pause:
            # A large frozen base would be most of every write.
            constants = sum(tensor.nbytes for tensor in self.plan.state.constants.values())
            self.save(with_model=constants <= max(self.solver.values.weights.nbytes, 2**20))
        # Second, so that on a full disk the checkpoint that resumes the run has the first claim.
        if self._keeper and self._keeper.wants(record["round"]):
            self._keeper.keep(record["round"], self._checkpoint())

    def end(self, summary: dict[str, Any]) -> None:
        self.save()

    def close(self) -> None:
        if self._keeper:
            self._keeper.wait()

    def save(self, *, with_model: bool = True) -> None:
        with_model |= not (self.directory.path / MODEL).exists()
        started = time.process_time()
        self.directory.save(self._checkpoint(), self.solver.model_tensors() if with_model else None)
        self._save_seconds = time.process_time() - started
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> Checkpoint:
        solver, state = self.solver, self.plan.state
        if (incomplete := solver.undeclared_memory()) and not self._warned:
            self._warned = True
            log.warning(
                "%s remembers something between rounds; give it state() and restore() to checkpoint that.", incomplete
            )
        return Checkpoint(
            solver.values.weights,
            solver.state(),
            asdict(self.statistics),
            self.directory.metrics_bytes,
            dict(solver.values.statistics),
            {key: state.watched[key] for key in solver.values.statistics},
            state.constants_digest,
            incomplete,
        )


def stored_values(checkpoint: Checkpoint, plan: Plan, like: Values, run: Path) -> Values:
    """The checkpoint's model, whose constants the plan takes on."""
    state, device, size = plan.state, plan.device, like.weights.shape
    values = Values(checkpoint.weights.to(device), {k: t.to(device) for k, t in checkpoint.statistics.items()})
    if checkpoint.version == 1 and values.weights.shape != size:
        values = values_of_first_checkpoint(values.weights, state) or values
    if values.weights.shape != size or state.misfit(values.statistics):
        raise HedgerowError(f"model {plan.config.model} has changed its size since {run} was saved")
    if checkpoint.version > 1 and checkpoint.constants != state.constants_digest:
        _recover_constants(checkpoint, plan, run)
    return values


def _recover_constants(checkpoint: Checkpoint, plan: Plan, run: Path) -> None:
    """A factory may draw a frozen layer afresh each time. The run's own are in its model file."""
    try:
        plan.state.adopt_constants(safetensors.torch.load_file(run / MODEL) | checkpoint.initial_statistics)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        log.debug("no constants in %s: %s", run / MODEL, error)
    if checkpoint.constants != plan.state.constants_digest:
        raise InputError(
            f"the frozen weights or buffers of model {plan.config.model} have changed since {run} was saved, "
            f"and its {MODEL} does not hold the earlier ones"
        )
