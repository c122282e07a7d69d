"""What code made a run's results, and what happens when that code has changed. This needs no PyTorch."""

import itertools
import json
import logging
import os
import platform
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from hedgerow import __version__
from hedgerow.common.errors import InputError
from hedgerow.common.files import partial_path, write_atomically, writing
from hedgerow.experiment.migrations import attack_of_first_release
from hedgerow.experiment.sources import FORMAT_VERSION, require_version

from .event_log import EVENTS, account, log_event
from .kept_checkpoints import KEPT
from .records import CHECKPOINT, CONFIG, METRICS, SUMMARY, read_json

log = logging.getLogger(__name__)

PROVENANCE = "provenance.json"
SUPERSEDED = "superseded"
WAYS_ON = (
    "Nothing is lost. Put the code back, choose another --out, or add --set on_code_change=restart to set the old "
    "results aside and run again, or --set on_code_change=continue to keep them and record the change"
)


class Stage(BaseModel):
    """The code of the rounds from `first_round` until the next stage."""

    first_round: int = 1
    hedgerow: str
    libraries: dict[str, str] = {}
    code: dict[str, str] | None = None
    """The SHA-256 of each part of the user's code; None where it was not recorded."""


# The one release that stored no provenance.
_UNRECORDED = Stage(hedgerow="0.1.0")


def current_stage(code: dict[str, str], first_round: int = 1) -> Stage:
    libraries = {"python": platform.python_version()} | {name: version(name) for name in ("torch", "numpy", "flwr")}
    return Stage(first_round=first_round, hedgerow=__version__, libraries=libraries, code=code)


def read_stages(run: Path) -> list[Stage]:
    """Empty until the run has a result to keep."""
    trained = (run / CHECKPOINT).exists() and (run / METRICS).exists() and (run / METRICS).stat().st_size
    if not (trained or (run / SUMMARY).exists()):
        return []
    if not (run / PROVENANCE).exists():
        return [_UNRECORDED]
    stored = read_json(run / PROVENANCE)
    require_version(stored.get("format_version"), run / PROVENANCE)
    try:
        return [Stage.model_validate(stage) for stage in stored.get("stages") or [None]]
    except (ValidationError, TypeError) as error:
        raise InputError(f"{run / PROVENANCE} is damaged: it does not list the run's stages") from error


def attack_as_run(run: Path, spec: str) -> str:
    """Today's spelling of the attack that a run stored as `spec`."""
    return attack_of_first_release(spec) if any(s.hedgerow == _UNRECORDED.hedgerow for s in read_stages(run)) else spec


def record_stage(run: Path, earlier: Sequence[Stage], stage: Stage) -> None:
    stages = [kept for kept in earlier if kept.first_round < stage.first_round]
    if not stages or stages[-1] != stage.model_copy(update={"first_round": stages[-1].first_round}):
        stages.append(stage)
    _write(run, stages, read_events(run))


def read_events(run: Path) -> list[dict[str, Any]]:
    """Where the model started from, and each rollback and extension, oldest first."""
    events = read_json(run / PROVENANCE).get("events", []) if (run / PROVENANCE).exists() else []
    if not (isinstance(events, list) and all(isinstance(e, dict) and e.keys() >= {"event", "round"} for e in events)):
        raise InputError(f"{run / PROVENANCE} is damaged: it does not list the run's events")
    return events


def rounds_undone(run: Path) -> int:
    return sum(event["from_round"] - event["round"] for event in read_events(run) if "from_round" in event)


def record_event(run: Path, event: dict[str, Any]) -> None:
    """The event follows `event["round"]`, so the code of any later rounds is no longer the run's."""
    stages = read_stages(run)
    stages = stages[:1] + [stage for stage in stages[1:] if stage.first_round <= event["round"]]
    _write(run, stages, [*read_events(run), event | {"time": datetime.now(timezone.utc).isoformat("T", "seconds")}])
    log_event(run, by=account(), **event)


def _write(run: Path, stages: Sequence[Stage], events: list[dict[str, Any]]) -> None:
    content = {"format_version": FORMAT_VERSION, "stages": [stage.model_dump() for stage in stages]}
    content |= {"events": events} if events else {}
    write_atomically(run / PROVENANCE, json.dumps(content, indent=1).encode() + b"\n")


def changes(before: Mapping[str, str] | None, now: Mapping[str, str] | None) -> list[str]:
    """The parts of the code that differ, as far as is known."""
    if before is None or now is None:
        return []
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))


def check_code(run: Path, code: dict[str, str], on_change: str) -> None:
    """Refuse, set the old results aside or warn, as `on_change` says, if `code` is not what the run last used."""
    if not (stages := read_stages(run)):
        return
    if changed := ", ".join(changes(stages[-1].code, code)):
        if on_change == "stop":
            raise InputError(f"cannot resume {run}: its code has changed ({changed}). {WAYS_ON}")
        if on_change == "restart":
            log.warning("The code has changed (%s). The old results are now in %s.", changed, set_aside(run))
            return
        log.warning(
            "The code has changed (%s). The rounds already in %s stay as the earlier code made them.", changed, run
        )
    if stages[-1].hedgerow != __version__:
        log.warning("%s was stored by Hedgerow %s, and this is %s.", run, stages[-1].hedgerow, __version__)
    if stages[-1].code is None and code:
        log.warning("%s has no record of its code, so a change in %s cannot be detected.", run, ", ".join(code))


def set_aside(run: Path) -> Path:
    """Move a run's results into a numbered folder inside it, which is itself a run directory."""
    folder = _next_folder(run)
    # In this order, a move that is cut short leaves nothing that would resume under the new code.
    last = {METRICS: 1, CHECKPOINT: 2, SUMMARY: 3, PROVENANCE: 4}
    with writing(folder):
        folder.mkdir(parents=True)
        for path in sorted(run.glob("[!.]*"), key=lambda path: last.get(path.name, 0)):
            if path.name in (CONFIG, EVENTS):
                shutil.copy(path, folder)
            elif path.name != SUPERSEDED:
                path.rename(folder / path.name)
    log_event(run, "set aside", by=account(), round=0, earlier_result=folder.relative_to(run).as_posix())
    return folder


def copy_aside(run: Path) -> Path:
    """As `set_aside`, for a run that goes on from some of its results. The folder appears whole or not at all."""
    folder = _next_folder(run)
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(folder):
            copy_run(run, partial)
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def copy_run(run: Path, target: Path) -> None:
    """Stops at the first OSError, where `shutil.copytree` would go on and raise a list of them."""
    target.mkdir(parents=True, exist_ok=True)
    for source in run.glob("[!.]*"):
        if source.name == SUPERSEDED:
            continue
        if source.is_dir():
            copy_run(source, target / source.name)
        else:
            _copy_file(source, target / source.name)


def _copy_file(source: Path, destination: Path) -> None:
    # Kept checkpoints are the bulk of a run and never change, so they are shared where the disk can do that.
    if KEPT.fullmatch(source.name):
        with suppress(OSError):
            return os.link(source, destination)
    # Private until it has the source's mode, which may guard a secret.
    destination.touch(0o600)
    shutil.copy2(source, destination)
    # On the disk before the original is replaced.
    with destination.open("rb") as file:
        os.fsync(file.fileno())


def _next_folder(run: Path) -> Path:
    return next(path for number in itertools.count(1) if not (path := run / SUPERSEDED / str(number)).exists())
