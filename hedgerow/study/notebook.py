"""Experiments from Python: `hedgerow.run`, `sweep`, `audit` and `load`."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.experiment.config import Config
from hedgerow.runs.model_file import read_model
from hedgerow.runs.provenance import read_stages
from hedgerow.runs.records import CONFIG, read_config, read_metrics, read_notes, read_summary, require_run

from .auditing import Audit, audit_directory, conduct_audit
from .objects import Objects, given
from .settings import config_for
from .sweep.grid import read_sweep
from .sweep.manifest import CANNOT_HOLD, MANIFEST, history_of, last_line
from .sweep.shards import Shard

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run directory, finished or not, as `run` and `load` return it. Each attribute reads the files afresh."""

    directory: Path
    """The folder that holds the run."""
    _model: Any = field(default=None, repr=False, compare=False)
    """The model that the caller trained with, as an object or a name. The directory's word imports nothing."""

    @property
    def config(self) -> Config:
        """The run's settings, each as an attribute."""
        return read_config(self.directory)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`. It is empty until the run has finished."""
        return read_summary(self.directory) or {}

    @property
    def accuracy(self) -> float | None:
        """The final accuracy, from 0 to 1. It is None for a regression, and until the run has finished."""
        return self.summary.get("accuracy")

    @property
    def history(self) -> "DataFrame":
        """A row for each round. Accuracy and loss are NaN in rounds that were not evaluated."""
        import pandas

        return pandas.DataFrame(read_metrics(self.directory))

    @property
    def data(self) -> dict[str, Any]:
        """The classes, features, scaling or vocabulary that the model was trained with."""
        return read_notes(self.directory)

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """The versions and the hashes of the user's code: one entry, and another for each change at a resume."""
        return [stage.model_dump() for stage in read_stages(self.directory)]

    def state_dict(self) -> dict[str, Tensor]:
        """The trained model's tensors, for PyTorch's `load_state_dict`. A damaged file is refused."""
        return read_model(self.directory)

    def predict(self, table: Any, *, model: Any = None, **options: Any) -> "DataFrame":
        """For each row of a table, a `prediction` and a `probability_CLASS` for each class.

        A run on pictures or arrays takes a folder, a picture, an NPZ file or a NumPy array in place of the table.

        A loaded run that has a model of its own needs `model`: the module, a function that returns it, or that
        function's name as `module:function`. No code is imported just because the run's files name it.
        `options` say how the table is written, as they do after a file's name: `dates="day-first"`.
        """
        from .prediction import Predictor

        predictor = Predictor(self.directory, self._model if model is None else model)
        if isinstance(table, str | os.PathLike):
            return predictor.of_file(os.fspath(table), **options)
        return predictor.of_frame(table, **options)

    def plot(self) -> "Figure":
        """Accuracy and loss by round, as a pyplot figure."""
        from matplotlib import pyplot

        history = self.history
        metrics = [name for name in ("accuracy", "loss") if name in history and history[name].notna().to_numpy().any()]
        if not metrics:
            raise InputError(f"{self.directory} has no evaluated round yet")
        figure, grid = pyplot.subplots(1, len(metrics), figsize=(9, 3.2), layout="constrained", squeeze=False)
        for axes, name in zip(grid[0], metrics, strict=True):
            evaluated = history.dropna(subset=name)
            axes.plot(evaluated["round"], evaluated[name], marker=".")
            axes.set(xlabel="round", ylabel=f"test {name}")
            axes.grid(alpha=0.3)
        return figure


def load(directory: str | os.PathLike[str]) -> Any:
    """Open a run as a `Run`, or a sweep as a pandas DataFrame.

    The DataFrame has a row for each run, a column for every axis, and a column for each number in the run's summary,
    such as `accuracy`, from 0 to 1. A run that has not finished has NaN there, and its `state` says why. In a tuned
    sweep, only the rows that are `chosen` have test scores.

    Examples:
        >>> _ = run(strategy="median", rounds=2, out="short")
        >>> load("short").config.strategy
        'median'
    """
    if Path(directory, MANIFEST).exists():
        from .report.frame import tidy

        return tidy(Path(directory))
    return load_run(directory)


def load_run(directory: str | os.PathLike[str]) -> Run:
    return Run(require_run(Path(directory)))


def run(
    source: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Train as `hedgerow run` does, and return the finished run.

    `strategy`, `attack`, `algorithm` and `stages` take a class or an instance as well as a spec, and a tuple of rules
    or of stages is a chain. On the local engine, `model` may also be a module or a function that returns one,
    `dataset` a PyTorch Dataset or a (train, test) pair, and `loss` a function. The list of `metrics` may hold
    functions that have names.

    Args:
        source: A TOML file of settings, or the name of a preset.
        out: The run's directory. The default is a new one under `runs/`.
        resume: Whether to continue the run in `out`, if there is one.
        **settings: Any setting, which overrides `source`. A group of settings may be given as a dictionary, as in
            `training={"batch_size": 8}`.

    Raises:
        InputError: A setting or a file is wrong.
        HedgerowError: The run cannot go on.

    Examples:
        >>> finished = run(strategy="median", attack="sign-flip", rounds=20, out="median")
        >>> finished.accuracy > 0.5
        True
        >>> len(finished.history)
        20
    """
    from hedgerow.engines.launch import run_experiment

    with _call("resume=True continues the run") as objects:
        stored = Path(out, CONFIG) if resume and out else None
        objects.check([config := config_for(source, objects.named(settings), stored)])
        directory = run_experiment(config, Path(out) if out else None, resume=resume).directory
        return Run(directory, objects.held.get("model", config.model))


def sweep(
    source: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    only: Sequence[str] = (),
    jobs: int | None = None,
    together: int | None = None,
    shard: str = "1/1",
    ray_address: str | None = None,
    **settings: Any,
) -> "DataFrame":
    """Run a grid as `hedgerow sweep` does, and return the table that `load` gives, with a row for each run.

    Settings take the classes and objects that `run` takes, and a list is an axis. A cell that fails is logged, and its
    row's `state` says why.

    Args:
        source: A sweep file, or the name of a preset.
        out: The sweep's directory, where the same call resumes it. The default is `runs/NAME` after `source`, or else
            a new one under `runs/`.
        only: Filters such as `"attack=alie"`.
        jobs: How many cells run at once. The default is one for each GPU or core.
        together: How many cells one job trains as a batch.
        shard: The part to run, such as `"2/16"`.
        ray_address: A Ray cluster to run the cells on.
        **settings: Any key of a sweep file, which overrides `source`.

    Raises:
        InputError: A setting or a file is wrong, or the code or the data has changed since a cell ran.
        HedgerowError: Every cell failed.

    Examples:
        >>> runs = sweep(strategy=["mean", "median"], rounds=5, out="two")
        >>> runs.strategy[runs.accuracy.idxmax()]
        'median'
    """
    from .sweep.running import run_sweep

    _require_counts(jobs=jobs, together=together)
    directory = Path(out or Path("runs", Path(source).stem if source else time.strftime("sweep-%Y%m%d-%H%M%S")))
    with _call("the same call continues the sweep") as objects:
        table, filters = objects.named(settings, axes=True), [only] if isinstance(only, str) else only
        base, overrides = (os.fspath(source), table) if source else ({"title": directory.name} | table, {})
        grid = replace(read_sweep(base, overrides, filters, history_of(directory)), shard=Shard.parse(shard))
        objects.check(grid.cells.values())
        ended = run_sweep(grid, directory, jobs, lambda *_: None, ray_address, together)
    failures = {name: reason for name, reason in ended.items() if not reason.startswith(CANNOT_HOLD)}
    if failures and len(failures) == len(grid.own_cells):
        raise HedgerowError(f"every cell failed, the last with: {failures.popitem()[1]}")
    for cell, reason in (*failures.items(), *grid.invalid):
        log.warning("%s failed: %s", cell, last_line(reason))
    return load(directory)


def audit(
    source: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    suite: str | None = None,
    budget: int | None = None,
    breaking_point: bool = False,
    jobs: int | None = None,
    ray_address: str | None = None,
    **settings: Any,
) -> Audit:
    """Search for a defence's worst case as `hedgerow audit` does.

    Args:
        source: A TOML file of settings, or the name of a preset.
        out: The audit's directory. The default is a new one under `runs/`.
        resume: Whether to continue the audit in `out`, if there is one.
        suite: The name of a fixed set of federations to audit the rule in, such as `"everyday"`.
        budget: How many full runs to spend beside the standard attacks.
        breaking_point: Whether to find how many attackers break the defence too.
        jobs: How many runs are made at once. The default is one for each GPU or core.
        ray_address: A Ray cluster to run the search on.
        **settings: Any setting, with the classes and objects that `run` takes. `attack` is tried beside the audit's.

    Raises:
        InputError: A setting or a file is wrong, or the code or the data has changed since a run was made.
        HedgerowError: The audit cannot go on.
    """
    _require_counts(jobs=jobs, budget=budget)
    directory = audit_directory(Path(out) if out else None, resume)
    options = {"suite": suite, "resume": resume, "budget": budget, "breaking_point": breaking_point, "jobs": jobs}
    with _call("resume=True continues the audit") as objects:
        table = objects.named(settings)
        finished = conduct_audit(source, table, directory, check=objects.check, ray_address=ray_address, **options)
    for spec, reason in finished.result["failures"].items():
        log.warning("The run under %s failed, and is left out: %s", spec, reason)
    return finished


@contextmanager
def _call(way_on: str) -> Iterator[Objects]:
    from hedgerow.server.stopping import Stopped

    try:
        yield Objects()
    except Stopped as stop:
        raise KeyboardInterrupt(f"stopped by {stop}; {way_on}") from None
    finally:
        vars(given).clear()


def _require_counts(**options: int | None) -> None:
    for name, count in options.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise InputError(f"{name} must be a whole number from 1, not {count!r}")
