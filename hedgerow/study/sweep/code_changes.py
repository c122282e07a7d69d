"""Keeping the results of different code or data apart within a sweep."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from hedgerow import __version__
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.locking import exclusive
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.runs.provenance import SUPERSEDED, WAYS_ON, Stage, changes, read_stages, set_aside
from hedgerow.runs.user_code_hashes import hashes_of

from .data_changes import cells_on_other_data, digests_of, source_of
from .grid import Sweep
from .manifest import cell_path, cells_that_stay

log = logging.getLogger(__name__)


class CodeInUse:
    """The hashes seen in a sweep's cells. Cells with other plugins may mean other code by one name."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[tuple[str, ...], str], str] = {}

    def add(self, config: Config, code: Mapping[str, str] | None) -> None:
        self._hashes = {(config.plugins, name): digest for name, digest in (code or {}).items()} | self._hashes

    def conflicts(self, config: Config, code: Mapping[str, str] | None) -> list[str]:
        parts = (code or {}).items()
        return [name for name, digest in parts if self._hashes.get((config.plugins, name), digest) != digest]


def stages_of(directory: Path, name: str) -> list[Stage]:
    try:
        return read_stages(cell_path(directory, name))
    except (InputError, OSError):
        # A damaged cell fails by itself, when it is run or read.
        return []


def policy(sweep: Sweep) -> str:
    """The most careful `on_code_change` among the cells."""
    asked = {config.on_code_change for config in sweep.cells.values()}
    return next((choice for choice in ("stop", "restart") if choice in asked), "continue")


def changed_cells(sweep: Sweep, directory: Path) -> dict[str, list[str]]:
    """What has changed since each cell's results were made, even for cells that a filter leaves out today."""
    if not (stored := cells_that_stay(directory, sweep)):
        return {}
    today, in_use = dict(_hashes_today(sweep)), CodeInUse()
    for name, code in today.items():
        in_use.add(sweep.cells[name], code)
    changed = {}
    for name, config in stored.items():
        if stages := stages_of(directory, name):
            code = stages[-1].code
            changed[name] = changes(code, today[name]) if name in today else in_use.conflicts(config, code)
    return {name: parts for name, parts in changed.items() if parts}


def _hashes_today(sweep: Sweep) -> Iterator[tuple[str, dict[str, str]]]:
    known: dict[str, dict[str, str]] = {}
    for name, config in sweep.cells.items():
        # Only text names code, and most of a large grid differs in numbers alone.
        key = repr([value for value in vars(config).values() if isinstance(value, str | tuple)])
        with suppress(InputError):
            if key not in known:
                load_plugins(config.plugins)
                known[key] = hashes_of(config)
            yield name, known[key]


def describe(changed: Mapping[str, list[str]], what: str = "code") -> str:
    parts = ", ".join(sorted({part for parts in changed.values() for part in parts}))
    return f"the {what} has changed ({parts}) since {len(changed)} cell{'s' * (len(changed) > 1)} ran"


def require_no_change(sweep: Sweep, directory: Path) -> dict[str, dict[str, list[str]]]:
    """The cells whose "code" and whose "data" have changed, if the user has said what to do with them."""
    if (code := changed_cells(sweep, directory)) and policy(sweep) == "stop":
        raise InputError(f"cannot continue {directory}: {describe(code)}. {WAYS_ON}")
    if (data := cells_on_other_data(sweep, directory)) and policy(sweep) != "restart":
        raise InputError(
            f"cannot continue {directory}: {describe(data, 'data')}. Nothing is lost. Put the data back, choose "
            "another --out, or add --set on_code_change=restart to set the old results aside and run again"
        )
    return {what: changed for what, changed in (("code", code), ("data", data)) if changed}


def settle_changes(sweep: Sweep, directory: Path) -> None:
    """Before any cell runs: refuse, set results aside, or say what will be mixed."""
    changed = require_no_change(sweep, directory)
    reason = " and ".join(describe(cells, what) for what, cells in changed.items())
    if changed and policy(sweep) == "restart":
        for name in {name for cells in changed.values() for name in cells}:
            with exclusive(cell_path(directory, name)):
                set_aside(cell_path(directory, name))
        log.warning("Because %s, their results have moved to %s/ in each cell.", reason, SUPERSEDED)
    elif changed:
        log.warning("Although %s, their results are kept. The report will say so.", reason)
    last = {name: stages[-1] for name in sweep.cells if (stages := stages_of(directory, name))}
    if others := {stage.hedgerow for stage in last.values()} - {__version__}:
        log.warning("Some cells were stored by Hedgerow %s, and this is %s.", ", ".join(others), __version__)
    if any(name in last and last[name].code is None and code for name, code in _hashes_today(sweep)):
        log.warning("Some cells have no record of their code, so a change in it cannot be detected.")


class CodeWatch:
    """Each cell loads the user's code and data afresh, so an edit while the sweep runs reaches the later cells."""

    def __init__(self, sweep: Sweep, directory: Path) -> None:
        self.sweep, self.directory, self.in_use = sweep, directory, CodeInUse()
        self.data: dict[tuple[object, ...], str] = {}
        for name in sweep.cells:
            self._check_data(name)
            if policy(sweep) != "continue":
                self._check_code(name)

    def check(self, name: str) -> None:
        self._check_data(name)
        self._check_code(name)

    def _check_data(self, name: str) -> None:
        config = self.sweep.cells[name]
        for setting, digest in digests_of(cell_path(self.directory, name)).items():
            if self.data.setdefault(source_of(config, setting), digest) != digest:
                raise HedgerowError(
                    f"the data has changed ({getattr(config, setting)}) while the sweep ran, so it has stopped. "
                    "Run the same command to see the ways on"
                )

    def _check_code(self, name: str) -> None:
        config = self.sweep.cells[name]
        for stage in stages_of(self.directory, name)[-1:]:
            if parts := ", ".join(self.in_use.conflicts(config, stage.code)):
                if policy(self.sweep) != "continue":
                    raise HedgerowError(
                        f"the code has changed ({parts}) while the sweep ran, so it has stopped. "
                        "Run the same command to see the ways on"
                    )
                log.warning("%s ran with changed code (%s).", name, parts)
            self.in_use.add(config, stage.code)
