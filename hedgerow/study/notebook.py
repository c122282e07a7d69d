"""Experiments from Python: `hedgerow.run` and `hedgerow.load`."""

import copy
import os
from dataclasses import dataclass, field
from functools import partial
from inspect import isfunction
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import continuing, normalise_keys, read_source
from hedgerow.runs.model_file import read_model
from hedgerow.runs.provenance import read_stages
from hedgerow.runs.records import CONFIG, read_config, read_metrics, read_notes, read_summary

from .sweep.manifest import MANIFEST

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# Settings hold text alone, so objects from the caller are reached by a name in here.
given = SimpleNamespace()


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

    def predict(self, table: "DataFrame | str | os.PathLike[str]", *, model: Any = None, **options: Any) -> "DataFrame":
        """For each row of a table, a `prediction` and a `probability_CLASS` for each class.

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
    if not Path(directory, CONFIG).exists():
        raise InputError(f"{directory} is not a run: it has no {CONFIG}")
    return Run(Path(directory))


def run(
    source: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Train as `hedgerow run` does, and return the finished run.

    On the local engine, `model` may also be a module or a function that returns one, `dataset` a PyTorch Dataset or a
    (train, test) pair, and `loss` a function. The list of `metrics` may hold functions that have names.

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
    from hedgerow.server.stopping import Stopped

    stored = Path(out, CONFIG) if resume and out and Path(out, CONFIG).exists() else None
    source = source or stored
    settings = normalise_keys(settings.items())
    settings = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    objects = {key: settings[key] for key in ("model", "dataset", "loss") if not isinstance(settings.get(key, ""), str)}
    names = {key: f"{__name__}:given.{key}" for key in objects} | {"dataset": f"torch:factory={__name__}:given.dataset"}
    if isinstance(metrics := settings.get("metrics"), list | tuple):
        # A metric is recorded under its name, so it needs one.
        settings["metrics"] = [f"{m.__module__}:{m.__qualname__}" if isfunction(m) else m for m in metrics]
    base = read_source(os.fspath(source)) if source else {}
    config = Config.of(continuing(base | settings | {key: names[key] for key in objects}, stored))
    if objects and config.engine != "local":
        raise InputError(f"other processes cannot see this {next(iter(objects))}; name it as module:function")
    if isinstance(module := objects.get("model"), nn.Module):
        objects["model"] = partial(copy.deepcopy, module)
    vars(given).update(objects)
    try:
        directory = run_experiment(config, Path(out) if out else None, resume=resume).directory
        return Run(directory, objects.get("model", config.model))
    except Stopped as stop:
        raise KeyboardInterrupt(f"stopped by {stop}; resume=True continues the run") from None
    finally:
        vars(given).clear()
