import hashlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hedgerow.common.memory import within_free_memory
from hedgerow.models.objectives import Objective, Regression
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.tables.options import TableOptions
from hedgerow.tasks.tables.schema import MAX_CLASSES, Schema
from hedgerow.tasks.tables.spelling import fold, whole_number

from .dataset import Contents, OwnDataset

if TYPE_CHECKING:
    from hedgerow.tasks.tables.file import TableFile

_LONGEST_NAME = 200


class _Reading(NamedTuple):
    contents: Contents
    schema: Schema
    is_complete: bool
    """False for one made from a run's list of features, which has lost the spelling of its texts."""


@DATASETS.register("csv")
class Table(OwnDataset, TableOptions):
    """Your table, with a label column and optionally a client column. ignore=a/b leaves columns out."""

    schema: str | None = None
    """A schema file, or the data.json of a run that has none, in place of what would be worked out from the table."""

    @property
    def origin(self) -> str:
        return self.path

    @property
    def is_first_reading(self) -> bool:
        return self.reads_as_released or super().is_first_reading

    def read(self) -> Contents:
        return self._reading.contents

    @cached_property
    def _reading(self) -> _Reading:
        with within_free_memory(self.path):
            return self._read()

    def _read(self) -> _Reading:
        from hedgerow.tasks.tables import inference, people, preparation, stored

        if self.schema:
            table, schema, is_complete = stored.open_by(Path(self.schema), self)
            labels = preparation.labels(table, schema.label)
            owners, everyone = self._owners(table), people.people_in(table, (schema.label.name, self.client))
            held_out = people.held_out(table, everyone, owners)
        else:
            table, label = inference.open_table(self)
            owners, everyone = self._owners(table), people.people_in(table, (label.name, self.client))
            held_out = people.held_out(table, everyone, owners)
            schema, is_complete = inference.infer(table, label, self, everyone, ~held_out), True
            schema = _counted_from_zero(schema) if self.is_first_reading else schema
            labels = preparation.labels(table, schema.label)
        contents = Contents(
            preparation.features(table, schema), labels, owners, held_out, {"features": schema.features}
        )
        contents.people = everyone.numbers if everyone.repeat else None
        return _Reading(contents, schema, is_complete)

    def _owners(self, table: "TableFile") -> np.ndarray | None:
        if not self.client:
            return None
        column = table.find(self.client)
        column.refuse(~column.each(bool), "is empty")
        column.refuse(column.each(len, int) > _LONGEST_NAME, "is too long for a client's name")
        return column.each(fold, object).astype(str)[column.codes]

    @cached_property
    def classes(self) -> np.ndarray:
        """In the order of the model's outputs: whole numbers, or texts in lower case."""
        _ = self.contents
        texts = self._reading.schema.label.classes or []
        numbers = list(map(whole_number, texts))
        return np.array(list(map(fold, texts)) if None in numbers else numbers, object)

    @property
    def class_count(self) -> int:
        return len(self.classes) or 1

    def outcomes(self) -> np.ndarray:
        return self.contents.labels

    @cached_property
    def objective(self) -> Objective:
        label = self._reading.schema.label
        if label.classes:
            return Objective()
        return Regression(label.shift or 0.0, label.scale or 1.0) if self.schema else super().objective

    @cached_property
    def scaling(self) -> np.ndarray:
        if self.schema:
            return self._reading.schema.scaling
        shift, scale = (np.full(self.input_shape, each) for each in super().scaling)
        # Rounding gives a constant column a spread, which would magnify any other value beyond all bounds.
        return np.stack([shift, np.where(scale > 1e-12 * np.abs(shift), scale, 1)])

    def notes(self) -> dict[str, Any]:
        unscaled = not self.standardise and (self.scaling.T == [0, 1]).all()
        return super().notes() | ({"input_shift": 0.0, "input_scale": 1.0} if unscaled else {})

    @cached_property
    def preparation(self) -> str:
        shift, scale = self.scaling
        if isinstance(objective := self.objective, Regression):
            shift, scale = np.append(shift, objective.mean), np.append(scale, objective.scale)
        # Rounded, since two machines may sum in different orders.
        numbers = np.round([shift / scale, np.log(scale)], 3) + 0.0
        names = repr((self.contents.notes["features"], self.classes.tolist()))
        return hashlib.sha256(names.encode() + numbers.astype("<f8").tobytes()).hexdigest()

    def schema_text(self) -> str | None:
        _, schema, is_complete = self._reading
        if isinstance(objective := self.objective, Regression):
            label = schema.label.model_copy(update={"shift": objective.mean, "scale": objective.scale})
            schema = schema.model_copy(update={"label": label})
        return schema.scaled(self.scaling).text() if is_complete else None


def _counted_from_zero(schema: Schema) -> Schema:
    """In the first reading, whole numbers from 0 keep their own places among the outputs, even if some never occur."""
    texts = {whole_number(text): text for text in schema.label.classes or []}
    numbers = [number for number in texts if number is not None and 0 <= number < min(2 * len(texts), MAX_CLASSES)]
    if not texts or len(numbers) < len(texts):
        return schema
    classes = [texts.get(number, str(number)) for number in range(max(numbers) + 1)]
    return schema.model_copy(update={"label": schema.label.model_copy(update={"classes": classes})})
