"""Resuming a run on a table that kept no schema, as Hedgerow 0.1.0 did not."""

import re
from pathlib import Path

from hedgerow.experiment.config import Config

from .records import DATA, SCHEMA, read_notes


def as_first_read(config: Config, run: Path | None) -> Config:
    """Its table is read into the features that its data.json lists, whatever would be made of that table today."""
    if not (run and config.dataset.startswith("csv:")) or (run / SCHEMA).exists() or "features" not in read_notes(run):
        return config
    spec = re.sub(rf",schema=.*{re.escape(DATA)}$", "", config.dataset)
    return config.model_copy(update={"dataset": f"{spec},schema={(run / DATA).resolve()}"})
