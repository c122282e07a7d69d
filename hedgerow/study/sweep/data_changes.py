"""Keeping the results of different data apart within a sweep."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.experiment.config import Config
from hedgerow.runs.provenance import read_events
from hedgerow.runs.records import MODEL, read_notes
from hedgerow.runs.stored_tables import as_first_read

from .grid import Sweep
from .manifest import cell_path, cells_that_stay

Digests = dict[str, str]
"""By the setting that names the content: `dataset` for the user's own data, and `start_from`."""
# The scaling follows from the samples, and machines round it differently.
_CONTENT = ("sha256", "features", "classes")


def digests_of(run: Path) -> Digests:
    """Of what this run trained on. A damaged cell has none, and fails by itself when it is run or read."""
    try:
        starts = [str(event["sha256"]) for event in read_events(run) if "sha256" in event]
        return _of_notes(read_notes(run)) | ({"start_from": starts[-1]} if starts else {})
    except (InputError, OSError):
        return {}


def _of_notes(notes: Mapping[str, Any]) -> Digests:
    content = json.dumps([notes.get(key) for key in _CONTENT]).encode()
    return {"dataset": hashlib.sha256(content).hexdigest()} if "sha256" in notes else {}


def source_of(config: Config, setting: str) -> tuple[object, ...]:
    """Cells that agree in this must agree in that setting's digest. A model decides how its inputs are read."""
    reading = (config.model, config.natural, config.data_version) if setting == "dataset" else ()
    return setting, getattr(config, setting), *reading


def _digest_today(config: Config, setting: str) -> str | None:
    """None if it cannot be read, in which case no cell can train on it either."""
    from hedgerow.common.user_code import load_plugins
    from hedgerow.experiment.shares import dataset_of
    from hedgerow.models.building import build

    with suppress(HedgerowError, OSError):
        if setting == "start_from":
            source = Path(str(config.start_from)).expanduser()
            return hashlib.sha256((source / MODEL if source.is_dir() else source).read_bytes()).hexdigest()
        load_plugins(config.plugins)
        build(config.model, dataset := dataset_of(config), config.seed)
        return _of_notes(dataset.notes()).get(setting)


def cells_on_other_data(sweep: Sweep, directory: Path) -> dict[str, list[str]]:
    """What has changed since each cell began."""
    today: dict[tuple[object, ...], str | None] = {}
    changed: dict[str, list[str]] = {}
    for name, stored in cells_that_stay(directory, sweep).items():
        for setting, digest in digests_of(run := cell_path(directory, name)).items():
            if (source := source_of(config := as_first_read(stored, run), setting)) not in today:
                today[source] = _digest_today(config, setting)
            if today[source] not in (None, digest):
                changed.setdefault(name, []).append(getattr(stored, setting))
    return changed
