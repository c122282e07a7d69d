"""A sweep directory: sweep.json lists the cells, cells/ holds their runs, and failures/ says why any failed."""

import json
import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from hedgerow.common.errors import CannotHoldError, HedgerowError, InputError
from hedgerow.common.files import write_atomically
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import manifest_of_format_1
from hedgerow.experiment.recommended import TODAY
from hedgerow.experiment.sources import SETTINGS_VERSION, require_version
from hedgerow.runs.records import read_json

from .grid import NEW, History, InvalidCell, Sweep, cell_name
from .own_settings import TUNABLE

log = logging.getLogger(__name__)

MANIFEST = "sweep.json"
CANNOT_HOLD = "cannot hold"
_DESCRIPTION = {"tune", "labels", "axes", "presets"}


class _Manifest(BaseModel):
    format_version: int
    title: str
    figures: list[str]
    cells: dict[str, Any]
    invalid: list[tuple[str, str]] = []
    tune: list[Literal[tuple(TUNABLE)]] = []  # pyright: ignore[reportInvalidTypeForm]
    labels: dict[str, str] = {}
    axes: list[str] = []
    presets: dict[str, str] = {}
    taken_out: dict[str, Any] = {}
    """Cells that the file no longer gives. Their folders stay."""
    overrides: list[dict[str, Any]] = []
    recommended: str = TODAY
    predates: bool = False


def cell_path(directory: Path, name: str) -> Path:
    return directory / "cells" / name


def failure_path(directory: Path, name: str) -> Path:
    return directory / "failures" / f"{name}.txt"


def read_manifest(directory: Path, *, taken_out: bool = False) -> Sweep:
    manifest = _stored(directory)
    cells, invalid = {}, [InvalidCell(*cell) for cell in manifest.invalid]
    for name, values in (manifest.cells | (manifest.taken_out if taken_out else {})).items():
        try:
            if not isinstance(values, dict):
                raise InputError(f"its settings in {MANIFEST} are damaged")
            cells[Path(name).name] = Config.of(values)
        except InputError as error:
            invalid.append(InvalidCell(name, str(error)))
    return Sweep(manifest.title, manifest.figures, cells, invalid, **manifest.model_dump(include=_DESCRIPTION))


def history_of(directory: Path) -> History:
    if not (directory / MANIFEST).exists():
        return NEW
    manifest, cells = _stored(directory), read_manifest(directory, taken_out=True).cells
    names = {cell_name(config): name for name, config in cells.items()}
    return History(manifest.recommended, manifest.predates, names, manifest.overrides)


def cell_namer(directory: Path) -> Callable[[Config], str]:
    """Gives the name that a cell has in this folder, or would have."""
    return history_of(directory).name_of


def cells_that_stay(directory: Path, sweep: Sweep) -> dict[str, Config]:
    """The stored cells that the report will show once this sweep has run, even if a filter leaves them out today."""
    stored = read_manifest(directory, taken_out=True).cells if (directory / MANIFEST).exists() else {}
    return {name: config for name, config in stored.items() if sweep.describes(name)}


def _stored(directory: Path) -> _Manifest:
    path = directory / MANIFEST
    content = read_json(path)
    require_version(content.get("format_version", SETTINGS_VERSION), path, SETTINGS_VERSION)
    try:
        manifest = _Manifest.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: it has no valid {error.errors()[0]['loc'][0]}") from error
    if manifest.format_version == 1:
        return manifest.model_copy(update=manifest_of_format_1(manifest.cells) | {"format_version": SETTINGS_VERSION})
    return manifest


def add_to_manifest(directory: Path, sweep: Sweep) -> None:
    """Cells from earlier parts of the sweep stay listed, except the invalid ones, which hold nothing."""
    empty = _Manifest(format_version=SETTINGS_VERSION, title=sweep.title, figures=[], cells={})
    earlier = _stored(directory) if (directory / MANIFEST).exists() else empty
    cells = earlier.cells | earlier.taken_out | {name: config.values() for name, config in sweep.cells.items()}
    if count := sum(not sweep.describes(name) for name in earlier.cells):
        log.info("%d earlier cells are not in this sweep's file. They leave the report, and keep their results.", count)
    manifest = earlier.model_dump() | {
        "title": sweep.title,
        "figures": sweep.figures,
        "cells": {name: cell for name, cell in cells.items() if sweep.describes(name)},
        "taken_out": {name: cell for name, cell in cells.items() if not sweep.describes(name)},
        "overrides": earlier.overrides + [sweep.overrides] * (sweep.overrides not in earlier.overrides),
        "invalid": sweep.invalid,
        # Were the tuned keys forgotten, the report would show the test scores of the candidates that lost.
        "tune": sweep.tune or earlier.tune,
        "labels": sweep.labels,
        "axes": list(dict.fromkeys([*earlier.axes, *sweep.axes])),
        "presets": earlier.presets | sweep.presets,
    }
    write_atomically(directory / MANIFEST, json.dumps(manifest, indent=1, default=str).encode())


def reason_for(error: BaseException) -> str:
    if isinstance(error, CannotHoldError):
        return f"{CANNOT_HOLD}: {error}"
    return str(error) if isinstance(error, HedgerowError) else "".join(traceback.format_exception(error))


def last_line(reason: str) -> str:
    """Of a traceback, this is the error itself."""
    return reason.strip().rpartition("\n")[2]


def record_failure(directory: Path, name: str, reason: str) -> None:
    failure_path(directory, name).parent.mkdir(exist_ok=True)
    write_atomically(failure_path(directory, name), reason.encode(errors="backslashreplace"))


def read_failure(directory: Path, name: str) -> str | None:
    path = failure_path(directory, name)
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
