"""Whether a starting model may have trained on the rows that its new run is scored on."""

from pathlib import Path

from hedgerow.common.spec import parse_spec
from hedgerow.experiment.config import Config
from hedgerow.experiment.shares import dataset_of
from hedgerow.runs.provenance import read_events
from hedgerow.runs.records import read_config, read_notes, recent_metrics
from hedgerow.runs.run_directory import RunDirectory

SEEN_BEFORE = "seen_before"


def seen_before(run: Path) -> dict[str, bool]:
    """The summary's entry, as it was recorded when the run began."""
    return {SEEN_BEFORE: True} if any(event.get(SEEN_BEFORE) for event in read_events(run)) else {}


def may_have_seen(source: Path, directory: RunDirectory) -> bool:
    theirs, ours = read_config(source), directory.config
    if _origin(theirs) != _origin(ours):
        return False
    if seen_before(source):
        return True
    if dataset_of(ours).is_schema:
        played = sum(record["round"] for record in recent_metrics(source, 1))
        # A private site trains on every row, unless it reveals its scores.
        trained_on_all = (theirs.hold_out_rounds or played) < played or theirs.privacy_noise > 0
        return trained_on_all or theirs.data_version != ours.data_version
    # The digest covers the rows and their split, and a file that gains a row is split afresh.
    if read_notes(source).get("sha256") != directory.notes.get("sha256"):
        return True
    return not ours.natural and _validation(ours) not in (None, _validation(theirs))


def _origin(config: Config) -> str:
    """The file that holds the rows, or else the data set's name."""
    name, parameters = parse_spec(config.dataset)
    return str(Path(parameters["path"]).expanduser().resolve()) if "path" in parameters else name


def _validation(config: Config) -> tuple[int, float] | None:
    """What chooses the training rows that are held out for validation."""
    return None if config.evaluate_on == "test" else (config.seed, config.validation_share)
