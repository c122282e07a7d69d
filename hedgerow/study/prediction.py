"""Predictions from a run, with exactly the preparation that it was trained with."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from pandas import DataFrame
from torch import nn

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.user_code import resolve
from hedgerow.experiment.shares import dataset_of
from hedgerow.models.building import REFERENCE_MODEL, build_model
from hedgerow.models.calling import PlainOutputs, outputs_hook
from hedgerow.runs.model_file import read_model
from hedgerow.runs.provenance import read_stages
from hedgerow.runs.records import DATA, MODEL, SCHEMA, read_config, read_notes
from hedgerow.tasks import DATASETS, Dataset, Digits, OnDevice, Sites
from hedgerow.tasks.devices.dataset import Devices
from hedgerow.tasks.own import NPZ, Images, Table
from hedgerow.tasks.own.arrays import read_npz
from hedgerow.tasks.sample_files import class_names
from hedgerow.tasks.tables import preparation, stored
from hedgerow.tasks.tables.file import TableFile
from hedgerow.tasks.tables.options import USUAL_LABELS, FileOptions, names_a_table, options_of
from hedgerow.tasks.tables.schema import MAX_SCHEMA_BYTES, Schema, read_schema
from hedgerow.tasks.tables.spelling import fold, key, loose, whole_number
from hedgerow.tasks.tables.text import read_text

from .sample_prediction import PREDICTION, of_arrays, of_pictures, with_probabilities

_BATCH = 4096
_NAMING = "with --model MODULE:FUNCTION or as Run.predict(model=...)"


class Predictor:
    """`model` stands in for the run's own setting: a module, a function that returns one, or its name.

    A run may come from anyone, so nothing that its files name is imported.
    """

    def __init__(self, run: Path, model: nn.Module | Callable[[], nn.Module] | str | None = None) -> None:
        self.run, self.config, self.notes, self._model = run, read_config(run), read_notes(run), model
        kind = DATASETS.get(name := self.config.dataset.partition(":")[0], Dataset)
        self.is_tabular = kind in (Table, Sites)
        is_public_pictures = kind.stores_pixels and not kind.is_private
        if not (self.is_tabular or is_public_pictures or kind in (Devices, OnDevice, NPZ, Images, Digits)):
            raise InputError(
                f"{run} was trained on {excerpt(name, 40)}, and only a run on a table, pictures or an NPZ file can "
                "predict. For any other, load `Run.state_dict()` into your model"
            )
        if self.config.algorithm in ("local", "mocha"):
            raise InputError(f"{self.config.algorithm} trains a model for each client, so {run} has no one model")
        if (lacks_notes := self.is_tabular and not self.notes) or not (run / MODEL).exists():
            raise InputError(f"{run} has no {DATA if lacks_notes else MODEL} yet")
        self.dataset: Any = dataset_of(self.config)
        if not self.is_tabular:
            return
        self.kept = read_schema(run / SCHEMA) if (run / SCHEMA).exists() or kind.is_schema else None
        listed = kind is Table and str(self.dataset.schema).endswith(DATA)
        if not (self.kept or listed) and any(stage.hedgerow != "0.1.0" for stage in read_stages(run)[:1]):
            raise InputError(f"{run} has lost its {SCHEMA}")

    @cached_property
    def task(self) -> Dataset:
        """Prepares samples as the run did, with no need of its data."""
        if self.is_tabular:
            task = Sites(hidden=min(self.dataset.hidden, 1024), schema=self.schema().text())
        elif not isinstance(self.dataset, NPZ | Images):
            return self.dataset
        elif (self.run / SCHEMA).exists():
            task = Devices(hidden=self.dataset.hidden, schema=read_text(self.run / SCHEMA, MAX_SCHEMA_BYTES))
        elif self.dataset.notes() == self.notes:
            # Up to 0.2.0, only the data itself told the samples' shape.
            return self.dataset
        else:
            raise InputError(f"{self.run} has no {SCHEMA}, and {self.dataset.origin} has changed since it was trained")
        task.reads_as_released = self.dataset.reads_as_released
        return task

    def network(self) -> nn.Module:
        """The trained model. It takes what `task` prepares, and returns logits."""
        if self.is_tabular:
            return self.model(self.schema())
        task, name = self.task, self.config.model
        # Neither runs any code of the run's choosing.
        if self._model in (None, name) and name.partition(":")[0] in (REFERENCE_MODEL, "torchvision"):
            return self._loaded(lambda: build_model(name, task, 0))
        model = self._loaded(lambda: self._new_model(task.model))
        return _returning_logits(model, task.batch(task.blank(2))[0], len(class_names(task)))

    def schema(self, table: TableFile | None = None) -> Schema:
        """A run that kept no schema kept its texts in lower case. Its training table, or this one, spells them."""
        if self.kept:
            return self.kept
        options, sources = self.dataset, [table] if table else []
        with suppress(InputError):
            sources.insert(0, TableFile.read(options, [options.label] if options.label else USUAL_LABELS, lenient=True))
        values = stored.from_features(self.notes, options, sources[0] if sources else None).values()
        for part, field in [(values["label"], "classes"), *((column, "categories") for column in values["columns"])]:
            columns = [source.columns[name] for source in sources if (name := key(part["name"])) in source.columns]
            if field in part:
                spelt = {fold(text): text for c in reversed(columns) for text in c.spellings(c.each(bool))}
                part[field] = [spelt.get(text, text) for text in part[field]]
            part["name"] = columns[0].name if columns else part["name"]
        return Schema.of(values, self.run / DATA)

    def model(self, schema: Schema) -> nn.Module:
        model = self._loaded(lambda: self._new_model(lambda: schema.describe().model(self.dataset.hidden)))
        return _returning_logits(model, torch.zeros(2, len(schema.features)), len(schema.label.classes or ()))

    def _loaded(self, new_model: Callable[[], nn.Module]) -> nn.Module:
        state = read_model(self.run)
        with torch.random.fork_rng(devices=[]):
            model = new_model()
        try:
            model.float().load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"{self.run / MODEL} does not fit the model: {excerpt(error, 300)}") from error
        return model.cpu().eval()

    def _new_model(self, reference: Callable[[], nn.Module]) -> nn.Module:
        if isinstance(self._model, nn.Module):
            return copy.deepcopy(self._model)
        if self._model is not None and self._model != REFERENCE_MODEL:
            return _built(self._model)
        if self.config.model == REFERENCE_MODEL:
            return reference()
        if self.config.model.endswith(":given.model"):
            raise InputError(f"the model of {self.run} was a Python object; pass it again, {_NAMING}")
        raise InputError(
            f"{self.run} names the model {excerpt(self.config.model)!r}, and importing that would run its code. "
            f"If you trust it, name it yourself, {_NAMING}"
        )

    def of_file(self, source: str | Path, keep: Sequence[str] = (), **given: Any) -> DataFrame:
        """Every cell as text or a number. The `keep` columns are copied to the front."""
        if not self.is_tabular:
            return self._of_samples(Path(source).expanduser(), [*keep, *given])
        options = self._with(options_of(source), given)
        if self.kept:
            table = TableFile.read(options, schema=self.kept, empty_rows=True)
        else:
            options.decimal = options.decimal or self.dataset.decimal
            table = TableFile.read(options, stored.possible_names(self.notes), empty_rows=True)
        kept = {column.name: column.texts[column.codes] for column in map(table.find, keep)}
        result = self._predict(table)
        for name in kept.keys() & set(result.columns):
            raise InputError(f"cannot keep the column {name!r}, since the predictions have one of that name")
        return pandas.concat([DataFrame(kept, index=result.index), result], axis=1)

    def _of_samples(self, source: Path, options: Sequence[str]) -> DataFrame:
        if names_a_table(source) or options:
            raise InputError(f"{self.run} was not trained on a table; give it pictures or an NPZ file, with no options")
        if not source.exists():
            raise InputError(f"cannot read {source}: no such file or folder")
        if source.suffix.lower() == ".npz" and not source.is_dir():
            return of_arrays(read_npz(source), source, self.task, self.network())
        return of_pictures(source, self.task, self.network())

    def of_frame(self, frame: DataFrame | np.ndarray, **options: Any) -> DataFrame:
        if not self.is_tabular:
            if not isinstance(frame, np.ndarray) or options:
                raise InputError(f"{self.run} was not trained on a table; give it an array or a path, with no options")
            return of_arrays({"x": frame}, Path("the array"), self.task, self.network())
        if not isinstance(frame, DataFrame):
            raise InputError(f"predict takes a DataFrame or the name of a file, not a {type(frame).__name__}")
        table = TableFile.of_frame(frame, self._with(FileOptions(path="the DataFrame"), options), self.kept)
        return self._predict(table, typed=True).set_axis(frame.index)

    def _with(self, options: FileOptions, given: dict[str, Any]) -> FileOptions:
        known = options.parameters().keys() - {"path"}
        for name in given.keys() - known:
            raise unknown("option", name, known)
        options = replace(options, **given)
        options.reads_as_released = self.dataset.reads_as_released
        return options

    def _predict(self, table: TableFile, typed: bool = False) -> DataFrame:
        schema = table.schema or self.schema(table)
        inputs, model, label = preparation.inputs(table, schema), self.model(schema), schema.label
        with torch.no_grad():
            outputs = torch.cat([model(batch) for batch in inputs.split(_BATCH)]).double()
        if not (finite := outputs.isfinite().all(dim=1).numpy()).all():
            raise InputError(
                f"{table.origin}: the model's output is not finite for the row at {table.lines[finite.argmin()]}"
            )
        if not label.classes:
            quantities = outputs[:, 0].numpy() * (label.scale or 1) + (label.shift or 0)
            return DataFrame({PREDICTION: quantities})
        return with_probabilities(outputs, label.classes, _as_pandas_reads(label.classes) if typed else None)


def _returning_logits(model: nn.Module, blank: torch.Tensor, classes: int) -> nn.Module:
    model.register_forward_hook(outputs_hook(model, blank, (classes,)) if classes else PlainOutputs((1,)))
    return model


def _built(factory: Callable[[], nn.Module] | str) -> nn.Module:
    function = resolve("model", factory) if isinstance(factory, str) else factory
    try:
        model = function()
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(f"cannot build the model {factory}: {type(error).__name__}: {excerpt(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"the model {factory} must return a torch.nn.Module, not a {type(model).__name__}")
    return model


def _as_pandas_reads(classes: list[str]) -> np.ndarray:
    """So that predictions compare equal to a DataFrame's own labels."""
    if None not in (numbers := list(map(whole_number, classes))):
        return np.array(numbers)
    if set(map(loose, classes)) == {"true", "false"}:
        return np.array([loose(text) == "true" for text in classes])
    return np.array(classes, object)
