"""Writing a run directory, so that a run can be killed at any moment and resumed."""

import json
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing
from hedgerow.common.locking import exclusive, is_unused
from hedgerow.common.memory import explaining_out_of_memory
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import as_first_read
from hedgerow.experiment.sources import FORMAT_VERSION, write_settings

from .checkpoint import Checkpoint
from .client_scores import discard_scores_after
from .kept_checkpoints import discard_after
from .model_file import model_content
from .provenance import check_code, copy_aside, current_stage, read_stages, record_event, record_stage
from .records import (
    CHECKPOINT,
    CONFIG,
    DATA,
    METRICS,
    MODEL,
    SCHEMA,
    START,
    SUMMARY,
    read_config,
    read_notes,
    read_summary,
)
from .user_code_hashes import hashes_of

log = logging.getLogger(__name__)


class RunDirectory:
    """Opening one checks it. `begin` is the first write, unless the user asked for a restart under changed code."""

    def __init__(self, path: Path, config: Config, notes: dict[str, Any], schema: str | None = None) -> None:
        """`notes` and `schema` are the data set's."""
        self.path, self.config, self.notes, self.schema = path, config, notes, schema
        stored = as_first_read(read_config(path), path) if (path / CONFIG).exists() else config
        if differences := stored.model_copy(update={"rounds": max(stored.rounds, config.rounds)}).differences(config):
            raise InputError(
                f"cannot resume {path} with other settings: {'; '.join(differences)}. "
                f"To go on from its model under these, start a new run with --start-from {path}"
            )
        self.code = hashes_of(config)
        check_code(path, self.code, config.on_code_change)
        if read_notes(path) not in ({}, notes):
            raise InputError(f"cannot resume {path}: its data has changed since it began")
        self.summary = read_summary(path)
        self.planned_rounds = stored.rounds
        """Fewer than the settings have, if rounds are being added."""
        if self.summary and stored.rounds < config.rounds:
            self._require_unspent(self.summary)
            self.summary = None
        resumable = self.summary is None and (path / CHECKPOINT).exists()
        self.checkpoint = Checkpoint.read(path / CHECKPOINT) if resumable else None
        self.metrics_bytes = self.checkpoint.metrics_bytes if self.checkpoint else 0
        if self.metrics_bytes > ((path / METRICS).stat().st_size if (path / METRICS).exists() else 0):
            raise InputError(f"{path / METRICS} has lost rounds that the checkpoint counts; restore it from a copy")
        self._start: tuple[bytes, dict[str, Any]] | None = None

    @property
    def resumed_after(self) -> int:
        """The number of rounds that stand."""
        return self.checkpoint.progress["rounds"] if self.checkpoint else 0

    def _require_unspent(self, summary: dict[str, Any]) -> None:
        if summary["diverged"]:
            cause = "it diverged; use `hedgerow rollback`"
        elif self.config.stop_at_target and summary.get("target"):
            cause = f"it stopped at its target; start a new run with --start-from {self.path}"
        elif not (self.path / CHECKPOINT).exists():
            cause = f"it has lost its checkpoint; start a new run with --start-from {self.path}"
        else:
            return
        raise InputError(f"cannot add rounds to {self.path}: {cause}")

    def start_with(self, model_file: bytes, origin: dict[str, Any]) -> None:
        """`begin` will store this as the model before round 1."""
        self._start = model_file, origin

    def begin(self) -> None:
        if self.planned_rounds < self.config.rounds and self.checkpoint:
            self._record_extension()
        write_settings(self.path / CONFIG, self.config)
        if self._start:
            record_event(self.path, {"event": "started from a model", "round": 0} | self._start[1])
            write_atomically(self.path / START, self._start[0])
        record_stage(self.path, read_stages(self.path), current_stage(self.code, self.resumed_after + 1))
        if self.schema:
            write_atomically(self.path / SCHEMA, self.schema.encode())
        if self.notes:
            write_atomically(self.path / DATA, json.dumps(self.notes, indent=1).encode())
        # Rounds after the checkpoint will be run again.
        cut_back(self.path, self.checkpoint)

    def _record_extension(self) -> None:
        event = {"event": "extended", "round": self.resumed_after}
        event |= {"from_rounds": self.planned_rounds, "to_rounds": self.config.rounds}
        if (self.path / SUMMARY).exists():
            earlier = copy_aside(self.path)
            event["earlier_result"] = earlier.relative_to(self.path).as_posix()
            log.info("Adding rounds. The result after %d is kept in %s.", self.planned_rounds, earlier)
        record_event(self.path, event)
        with writing(self.path / SUMMARY):
            (self.path / SUMMARY).unlink(missing_ok=True)

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
        with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            file.write(line)
        self.metrics_bytes += len(line)

    def save(self, checkpoint: Checkpoint, model: dict[str, Tensor] | None) -> None:
        # The lines that the checkpoint counts must reach the disk before it does.
        with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            os.fsync(file.fileno())
        write_atomically(self.path / CHECKPOINT, checkpoint.content(), private=checkpoint.is_private)
        if model is not None:
            self.write_model(model)

    def write_model(self, model: dict[str, Tensor]) -> None:
        write_atomically(self.path / MODEL, model_content(model))

    def finish(self, summary: dict[str, Any]) -> None:
        self.summary = {"format_version": FORMAT_VERSION} | summary
        write_atomically(self.path / SUMMARY, json.dumps(self.summary, indent=2, allow_nan=False).encode() + b"\n")


def cut_back(run: Path, checkpoint: Checkpoint | None) -> None:
    """Remove what the rounds after this checkpoint left."""
    last_round = checkpoint.progress["rounds"] if checkpoint else 0
    discard_after(run, last_round)
    with writing(run / METRICS), (run / METRICS).open("ab") as file:
        discard_scores_after(run, last_round)
        file.truncate(checkpoint.metrics_bytes if checkpoint else 0)


def _holds_a_run(path: Path) -> bool:
    """A user's own settings file may have that name too, and resuming would write over it and its neighbours."""
    return (path / CONFIG).is_file() and b"format_version" in (path / CONFIG).read_bytes()


@contextmanager
def open_run(
    path: Path | None, config: Config, notes: dict[str, Any], *, resume: bool = False, schema: str | None = None
) -> Iterator[RunDirectory]:
    """Hold a run directory; without a path, a new one under runs/. Resuming a run that never began starts it."""
    if path is None:
        if resume:
            raise InputError("--resume needs the run's directory: add --out DIR")
        path = Path("runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(3))
    if not (is_unused(path) or _holds_a_run(path)):
        raise InputError(f"{path} holds other files; choose a new or empty directory")
    advice = "Try a smaller batch_size or clients_per_round, or free some memory and add --resume"
    with exclusive(path), explaining_out_of_memory(advice):
        if (path / CONFIG).exists() and not resume:
            raise InputError(f"{path} already holds a run; add --resume to continue it, or choose another directory")
        yield RunDirectory(path, config, notes, schema)
