"""Keeping the results of different code or data apart within a sweep."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hedgerow import __version__
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.locking import exclusive
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import as_first_read
from hedgerow.runs.provenance import SUPERSEDED, WAYS_ON, Stage, changes, read_events, read_stages, set_aside
from hedgerow.runs.records import MODEL, read_notes
from hedgerow.runs.user_code_hashes import hashes_of

from .grid import Sweep
from .manifest import cell_path, cells_that_stay

log = logging.getLogger(__name__)

Changed = dict[str, list[str]]
"""By cell, the parts that have changed since it ran."""
# The scaling follows from the samples, and machines round it differently.
_CONTENT = ("sha256", "features", "classes")


class CodeInUse:
    """The hashes seen in a sweep's cells. Cells with other plugins may mean other code by one name."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[tuple[str, ...], str], str] = {}

    def add(self, config: Config, code: Mapping[str, str] | None) -> None:
        self._hashes = {(config.plugins, name): digest for name, digest in (code or {}).items()} | self._hashes

    def conflicts(self, config: Config, code: Mapping[str, str] | None) -> list[str]:
        parts = (code or {}).items()
        return [name for name, digest in parts if self._hashes.get((config.plugins, name), digest) != digest]


def digests_of(run: Path) -> dict[str, str]:
    """Of the user's `dataset` and the `start_from` that this run trained on. A damaged cell has none."""
    try:
        starts = [str(event["sha256"]) for event in read_events(run) if "sha256" in event]
        return _of_notes(read_notes(run)) | ({"start_from": starts[-1]} if starts else {})
    except (InputError, OSError):
        return {}


def _of_notes(notes: Mapping[str, Any]) -> dict[str, str]:
    content = json.dumps([notes.get(key) for key in _CONTENT]).encode()
    return {"dataset": hashlib.sha256(content).hexdigest()} if "sha256" in notes else {}


def source_of(config: Config, setting: str) -> tuple[object, ...]:
    """Cells that agree in this must agree in that setting's digest. A model decides how its inputs are read."""
    reading = (config.model, config.natural, config.data_version) if setting == "dataset" else ()
    return setting, getattr(config, setting), *reading


def _digest_today(config: Config, setting: str) -> str | None:
    """None if it cannot be read, in which case no cell can train on it either."""
    from hedgerow.experiment.shares import dataset_of
    from hedgerow.models.building import build

    with suppress(HedgerowError, OSError):
        if setting == "start_from":
            source = Path(str(config.start_from)).expanduser()
            return hashlib.sha256((source / MODEL if source.is_dir() else source).read_bytes()).hexdigest()
        load_plugins(config.plugins)
        build(config.model, dataset := dataset_of(config), config.seed)
        return _of_notes(dataset.notes()).get(setting)


def _on_other_data(stored: Mapping[str, Config], directory: Path) -> Changed:
    today: dict[tuple[object, ...], str | None] = {}
    changed: Changed = {}
    for name, cell in stored.items():
        for setting, digest in digests_of(run := cell_path(directory, name)).items():
            if (source := source_of(config := as_first_read(cell, run), setting)) not in today:
                today[source] = _digest_today(config, setting)
            if today[source] not in (None, digest):
                changed.setdefault(name, []).append(getattr(cell, setting))
    return changed


def _last_stages(names: Iterable[str], directory: Path) -> dict[str, Stage]:
    last = {}
    for name in names:
        # A damaged cell fails by itself, when it is run or read.
        with suppress(InputError, OSError, IndexError):
            last[name] = read_stages(cell_path(directory, name))[-1]
    return last


def text_of(config: Config) -> str:
    """Only text names code, and most of a large grid differs in numbers alone."""
    return repr([value for value in vars(config).values() if isinstance(value, str | tuple)])


def _hashes_today(cells: Mapping[str, Config]) -> Iterator[tuple[str, dict[str, str]]]:
    known: dict[str, dict[str, str]] = {}
    for name, config in cells.items():
        with suppress(InputError):
            if (key := text_of(config)) not in known:
                load_plugins(config.plugins)
                known[key] = hashes_of(config)
            yield name, known[key]


def _on_other_code(stored: Mapping[str, Config], sweep: Sweep, directory: Path) -> Changed:
    today, in_use = dict(_hashes_today(sweep.cells if stored else {})), CodeInUse()
    for name, code in today.items():
        in_use.add(sweep.cells[name], code)
    changed = {
        name: changes(stage.code, today[name]) if name in today else in_use.conflicts(stored[name], stage.code)
        for name, stage in _last_stages(stored, directory).items()
    }
    return {name: parts for name, parts in changed.items() if parts}


def policy(sweep: Sweep) -> str:
    """The most careful `on_code_change` among the cells."""
    asked = {config.on_code_change for config in sweep.cells.values()}
    return next((choice for choice in ("stop", "restart") if choice in asked), "continue")


def changed_cells(sweep: Sweep, directory: Path) -> tuple[set[str], str]:
    """The cells whose code or data has changed, and a clause that says how. Refused unless the user has a policy.

    Cells that a filter leaves out today count too.
    """

    def clause(what: str, changed: Changed) -> str:
        parts = ", ".join(sorted({part for parts in changed.values() for part in parts}))
        return f"the {what} has changed ({parts}) since {len(changed)} cell{'s' * (len(changed) > 1)} ran"

    stored = cells_that_stay(directory, sweep)
    if (code := _on_other_code(stored, sweep, directory)) and policy(sweep) == "stop":
        raise InputError(f"cannot continue {directory}: {clause('code', code)}. {WAYS_ON}")
    if (data := _on_other_data(stored, directory)) and policy(sweep) != "restart":
        raise InputError(
            f"cannot continue {directory}: {clause('data', data)}. Nothing is lost. Put the data back, choose "
            "another --out, or add --set on_code_change=restart to set the old results aside and run again"
        )
    return {*code, *data}, " and ".join(clause(*pair) for pair in (("code", code), ("data", data)) if pair[1])


def settle_changes(sweep: Sweep, directory: Path) -> None:
    """Before any cell runs: refuse, set results aside, or say what will be mixed."""
    changed, reason = changed_cells(sweep, directory)
    if changed and policy(sweep) == "restart":
        for name in changed:
            with exclusive(cell_path(directory, name)):
                set_aside(cell_path(directory, name))
        log.warning("Because %s, their results have moved to %s/ in each cell.", reason, SUPERSEDED)
    elif changed:
        log.warning("Although %s, their results are kept. The report will say so.", reason)
    last = _last_stages(sweep.cells, directory)
    if others := {stage.hedgerow for stage in last.values()} - {__version__}:
        log.warning("Some cells were stored by Hedgerow %s, and this is %s.", ", ".join(others), __version__)
    unrecorded = {name: sweep.cells[name] for name, stage in last.items() if stage.code is None}
    if any(code for _, code in _hashes_today(unrecorded)):
        log.warning("Some cells have no record of their code, so a change in it cannot be detected.")


class ChangeWatch:
    """Each cell loads the user's code and data afresh, so an edit while the sweep runs reaches the later cells."""

    def __init__(self, sweep: Sweep, directory: Path) -> None:
        self.cells, self.directory, self.may_mix = sweep.cells, directory, policy(sweep) == "continue"
        self.code = CodeInUse()
        self.data: dict[tuple[object, ...], str] = {}
        for name in sweep.cells:
            self.check(name, code=not self.may_mix)

    def check(self, name: str, *, code: bool = True) -> None:
        config = self.cells[name]
        for setting, digest in digests_of(cell_path(self.directory, name)).items():
            if self.data.setdefault(source_of(config, setting), digest) != digest:
                raise _stop("data", getattr(config, setting))
        for stage in _last_stages([name] * code, self.directory).values():
            if parts := ", ".join(self.code.conflicts(config, stage.code)):
                if not self.may_mix:
                    raise _stop("code", parts)
                log.warning("%s ran with changed code (%s).", name, parts)
            self.code.add(config, stage.code)


def _stop(what: str, parts: str) -> HedgerowError:
    return HedgerowError(
        f"the {what} has changed ({parts}) while the sweep ran, so it has stopped. "
        "Run the same command to see the ways on"
    )
