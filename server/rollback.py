"""Taking a run back to an earlier round, without losing what it had become."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor

from hedgerow.algorithms import make_algorithm
from hedgerow.common.errors import InputError, listing
from hedgerow.common.files import staged, writing
from hedgerow.common.locking import exclusive, is_unused
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.migrations import as_first_read
from hedgerow.experiment.shares import dataset_of
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.runs.heartbeat import read_heartbeat
from hedgerow.runs.kept_checkpoints import kept_path, kept_rounds
from hedgerow.runs.model_file import model_content
from hedgerow.runs.provenance import check_code, copy_aside, copy_run, record_event
from hedgerow.runs.records import (
    CHECKPOINT,
    METRICS,
    MODEL,
    START,
    SUMMARY,
    checkpoint_round,
    read_config,
    recent_metrics,
)
from hedgerow.runs.run_directory import cut_back
from hedgerow.runs.user_code_hashes import hashes_of
from hedgerow.server.checkpointing import stored_values
from hedgerow.server.planning import make_plan
from hedgerow.server.starting_model import load_start


def roll_back(run: Path, to_round: int, out: Path | None = None) -> Path:
    """Leave the run, or a copy at `out`, as it was after that round. Returns where the later rounds still are."""
    if out:
        _require_free(out, run)
    with exclusive(run):
        played = max([0, *(record["round"] for record in recent_metrics(run, 1))])
        if to_round >= played:
            raise InputError(f"{run} has played {played} rounds, so it cannot go back to round {to_round}")
        checkpoint = _checkpoint_of(run, to_round)
        model = _model_of(run, checkpoint)
        event = {"event": "rolled back", "round": to_round, "from_round": played}
        if out is None:
            with _rewinding(run, checkpoint, model):
                earlier = copy_aside(run)
                record_event(run, event | {"earlier_result": earlier.relative_to(run).as_posix()})
            return earlier
        with exclusive(out):
            # Again, now that nobody else can write there.
            _require_free(out, run)
            with _emptied_on_failure(out), _rewinding(out, checkpoint, model):
                copy_run(run, out)
                record_event(out, event | {"earlier_result": str(run.resolve())})
        return run


def _require_free(out: Path, run: Path) -> None:
    if not is_unused(out) or out.resolve().is_relative_to(run.resolve()):
        raise InputError(f"{out} holds other files or is inside the run; choose a new or empty directory")


def _checkpoint_of(run: Path, number: int) -> Checkpoint | None:
    """None for round 0, which the settings alone give."""
    if not number:
        return None
    paths = {kept: kept_path(run, kept) for kept in kept_rounds(run)}
    paths.setdefault(checkpoint_round(run) or 0, run / CHECKPOINT)
    if number not in paths:
        earlier = {0, *(kept for kept in paths if kept < number)}
        raise InputError(
            f"{run} has no checkpoint of round {number}; the nearest before it is {max(earlier)}, "
            f"and it has {listing({0, *paths})}"
        )
    checkpoint = Checkpoint.read(paths[number], advice="choose another round")
    if checkpoint.progress["rounds"] != number or checkpoint.metrics_bytes > (run / METRICS).stat().st_size:
        raise InputError(f"{paths[number]} does not belong to round {number} of this run; choose another round")
    return checkpoint


def _model_of(run: Path, checkpoint: Checkpoint | None) -> dict[str, Tensor] | None:
    """The model file has names, types and frozen weights, which a checkpoint leaves to the model's own code."""
    if checkpoint is None:
        return None
    # Nothing is trained, so neither the machine nor the clients that the run had are needed.
    here = {"device": "cpu", "engine": "local", "observers": ()}
    config = as_first_read(read_config(run), run).model_copy(update=here)
    load_plugins(config.plugins)
    plan = make_plan(config, deployed=dataset_of(config).is_schema)
    check_code(run, hashes_of(plan.config), "continue")
    if plan.config.start_from:
        load_start(plan.state, run / START)
    algorithm = make_algorithm(plan.config.algorithm)
    if algorithm.aggregates:
        return plan.state.tensors(stored_values(checkpoint, plan, plan.state.initial_values(), run))
    solver = algorithm.solver(plan)
    solver.values = stored_values(checkpoint, plan, solver.values, run)
    solver.restore(checkpoint.strategy)
    return solver.model_tensors()


@contextmanager
def _rewinding(run: Path, checkpoint: Checkpoint | None, model: dict[str, Tensor] | None) -> Iterator[None]:
    """The block records the rollback. Nothing changes until it has, and until the new files have room on the disk.

    In this order, a rollback that is cut short leaves a run that resumes from one round or the other.
    """
    with ExitStack() as new_files, writing(run):
        if checkpoint and model:
            new_files.enter_context(staged(run / MODEL, model_content(model)))
            new_files.enter_context(staged(run / CHECKPOINT, checkpoint.content(), private=checkpoint.is_private))
        yield
        for name in (SUMMARY,) if checkpoint else (SUMMARY, CHECKPOINT, MODEL):
            (run / name).unlink(missing_ok=True)
    cut_back(run, checkpoint)
    if beat := read_heartbeat(run):
        beat.model_copy(update={"ending": "rolled back"}).write(run)


@contextmanager
def _emptied_on_failure(folder: Path) -> Iterator[None]:
    """Half a copy would pass for a run, and be in the way of the next try."""
    try:
        yield
    except BaseException:
        for path in folder.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise
