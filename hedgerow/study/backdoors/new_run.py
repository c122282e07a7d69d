"""Writing a repaired model as a run of its own."""

import json
import shutil
from pathlib import Path

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing
from hedgerow.common.locking import exclusive, is_unused
from hedgerow.experiment.sources import FORMAT_VERSION
from hedgerow.runs.model_file import model_content
from hedgerow.runs.provenance import PROVENANCE, record_event
from hedgerow.runs.records import CONFIG, DATA, METRICS, MODEL, SCHEMA, SUMMARY, recent_metrics

from .results import Repair

REPAIR = "repair.json"


def require_free(out: Path, run: Path | None) -> None:
    if run is None:
        raise InputError("a Flower app has no run to write; leave out `out`, and load the result's state_dict")
    if not is_unused(out) or out.resolve().is_relative_to(run.resolve()):
        raise InputError(f"{out} holds other files or is inside the run; choose a new or empty directory")


def write_run(run: Path, out: Path, result: Repair) -> None:
    """It has no checkpoint, which would hold the backdoor, and no score, since the old one is another model's."""
    rounds = sum(record["round"] for record in recent_metrics(run, 1))
    summary = {"format_version": FORMAT_VERSION, "rounds": rounds, "accuracy": None, "loss": None, "diverged": False}
    with exclusive(out), writing(out):
        # Again, now that nobody else can write there.
        require_free(out, run)
        try:
            for name in (DATA, SCHEMA, PROVENANCE, METRICS):
                if (run / name).exists():
                    shutil.copyfile(run / name, out / name)
            write_atomically(out / MODEL, model_content(result.state_dict))
            write_atomically(out / REPAIR, json.dumps(result.as_json(), indent=1).encode())
            write_atomically(out / SUMMARY, json.dumps(summary | {"repaired": True}, indent=2).encode())
            # Last, since it makes the folder a run.
            write_atomically(out / CONFIG, (run / CONFIG).read_bytes())
            record_event(out, {"event": "repaired", "round": rounds, "source": str(run.resolve())})
        except BaseException:
            for path in out.glob("[!.]*"):
                path.unlink()
            raise
