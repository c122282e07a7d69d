"""Predictions from a run on a table, with exactly the preparation that it was trained with."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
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
from hedgerow.models.building import REFERENCE_MODEL
from hedgerow.models.calling import PlainOutputs, outputs_hook
from hedgerow.runs.model_file import read_model
from hedgerow.runs.provenance import read_stages
from hedgerow.runs.records import DATA, MODEL, SCHEMA, read_config, read_notes
from hedgerow.tasks import DATASETS, Dataset
from hedgerow.tasks.own import Table
from hedgerow.tasks.tables import preparation, stored
from hedgerow.tasks.tables.file import TableFile
from hedgerow.tasks.tables.options import USUAL_LABELS, FileOptions, options_of
from hedgerow.tasks.tables.schema import Schema, read_schema
from hedgerow.tasks.tables.spelling import fold, key, loose, whole_number

PREDICTION = "prediction"
_BATCH = 4096
_NAMING = "with --model MODULE:FUNCTION or as Run.predict(model=...)"


class Predictor:
    """`model` stands in for the run's own setting: a module, a function that returns one, or its name.

    A run may come from anyone, so nothing that its files name is imported.
    """

    def __init__(self, run: Path, model: nn.Module | Callable[[], nn.Module] | str | None = None) -> None:
        self.run, self.config, self.notes, self._model = run, read_config(run), read_notes(run), model
        kind = DATASETS.get(name := self.config.dataset.partition(":")[0], Dataset)
        if not (kind is Table or kind.is_schema):
            raise InputError(
                f"{run} was trained on {excerpt(name, 40)}, and only a run on a table can predict from one"
            )
        if self.config.algorithm in ("local", "mocha"):
            raise InputError(f"{self.config.algorithm} trains a model for each client, so {run} has no one model")
        if not (self.notes and (run / MODEL).exists()):
            raise InputError(f"{run} has no {MODEL if self.notes else DATA} yet")
        self.dataset: Any = dataset_of(self.config)
        self.kept = read_schema(run / SCHEMA) if (run / SCHEMA).exists() or kind.is_schema else None
        listed = kind is Table and str(self.dataset.schema).endswith(DATA)
        if not (self.kept or listed) and any(stage.hedgerow != "0.1.0" for stage in read_stages(run)[:1]):
            raise InputError(f"{run} has lost its {SCHEMA}")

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
        state = read_model(self.run)
        with torch.random.fork_rng(devices=[]):
            model = self._new_model(schema)
        try:
            model.float().load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"{self.run / MODEL} does not fit the model: {excerpt(error, 300)}") from error
        model, classes, blank = model.cpu().eval(), schema.label.classes, torch.zeros(2, len(schema.features))
        model.register_forward_hook(outputs_hook(model, blank, (len(classes),)) if classes else PlainOutputs((1,)))
        return model

    def _new_model(self, schema: Schema) -> nn.Module:
        if isinstance(self._model, nn.Module):
            return copy.deepcopy(self._model)
        if self._model is not None and self._model != REFERENCE_MODEL:
            return _built(self._model)
        if self.config.model == REFERENCE_MODEL:
            return schema.describe().model(self.dataset.hidden)
        if self.config.model.endswith(":given.model"):
            raise InputError(f"the model of {self.run} was a Python object; pass it again, {_NAMING}")
        raise InputError(
            f"{self.run} names the model {excerpt(self.config.model)!r}, and importing that would run its code. "
            f"If you trust it, name it yourself, {_NAMING}"
        )

    def of_file(self, source: str | Path, keep: Sequence[str] = (), **given: Any) -> DataFrame:
        """Every cell as text or a number. The `keep` columns are copied to the front."""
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

    def of_frame(self, frame: DataFrame, **options: Any) -> DataFrame:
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
        classes = _as_pandas_reads(label.classes) if typed else np.array(label.classes, object)
        shares = DataFrame(outputs.softmax(dim=1).numpy(), columns=[f"probability_{text}" for text in label.classes])
        shares.insert(0, PREDICTION, classes[outputs.argmax(dim=1).numpy()])
        return shares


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
