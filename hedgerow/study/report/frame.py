"""A sweep as one table, with a row for each run."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hedgerow.experiment.config import OPERATIONAL, Config
from hedgerow.study.sweep.grid import Sweep

from .published import KEYS
from .results import Result, read_results, varies
from .tuning import Tuning

if TYPE_CHECKING:
    from pandas import DataFrame

# A setting has each of these names, and the summary's entry means something else.
_RENAMED = {"f": "f_used", "rounds": "rounds_done"}


def axes_of(sweep: Sweep, results: Sequence[Result]) -> list[str]:
    """The settings that name a run, then every other that the sweep file lists or in which the runs differ."""
    varied = [key for key in Config.model_fields if key not in OPERATIONAL and varies(results, key)]
    changed = [key for result in results for key in result.versions]
    listed = [key for key in sweep.axes if key in Config.model_fields]
    return list(dict.fromkeys([*KEYS, *listed, *varied, *changed, "seed"]))


def tidy(directory: Path) -> "DataFrame":
    import pandas

    sweep, results = read_results(directory, curves=False)
    results = Tuning(sweep, results).results
    axes, rows = axes_of(sweep, results), []
    for run in results:
        row: dict[str, Any] = {"preset": sweep.presets.get(run.path.name)} if "preset" in sweep.axes else {}
        row |= {key: run.versions.get(key, getattr(run.config, key)) for key in axes}
        row |= {"stages": "none"} if row.get("stages") == "" else {}
        row |= {"chosen": bool(run.tuned) and not run.withheld} if sweep.tune else {}
        for key, value in ({"accuracy": None, "loss": None} | run.summary).items():
            if key != "format_version" and not isinstance(value, dict | list):
                name = _RENAMED.get(key, f"final_{key}" if key in axes else key)
                row[name] = float("nan") if value is None else value
        rows.append(row | {"state": run.state, "directory": str(run.path)})
    return pandas.DataFrame(rows)
