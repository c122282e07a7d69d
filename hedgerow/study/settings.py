"""The settings that a command, or its Python function, asks for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import continuing, read_source, read_stored


def config_for(
    source: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    stored: Path | None,
    defaults: Mapping[str, Any] = {},
) -> Config:
    """The defaults, then a file, a preset or the `stored` settings of what is being resumed, then what is given."""
    base = read_source(os.fspath(source)) if source else read_stored(stored) if stored and stored.exists() else {}
    return Config.of({**defaults, **continuing({**base, **given}, stored)})
