from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.description import MAX_CLASSES, Description, magnitude_of
from hedgerow.tasks.tables.options import TableOptions
from hedgerow.tasks.tables.schema import Schema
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

    def read(self) -> Contents:
        return self._reading.contents

    @cached_property
    def _reading(self) -> _Reading:
        from hedgerow.tasks.tables import inference, people, preparation, stored

        if self.schema:
            table, schema, is_complete = stored.open_by(Path(self.schema), self)
            # Rows without a label leave before the split.
            preparation.labels(table, schema.label)
            everyone, held_out = people.split(table, (schema.label.name, self.client), self._owners(table))
        else:
            table, label = inference.open_table(self)
            everyone, held_out = people.split(table, (label.name, self.client), self._owners(table))
            schema, is_complete = (
                inference.infer(table, table.find(label.name, parsed=True), self, everyone, ~held_out),
                True,
            )
            schema = _counted_from_zero(schema) if self.reads_as_released else schema
        labels, owners = preparation.labels(table, schema.label), self._owners(table)
        contents = Contents(preparation.features(table, schema), labels, owners, held_out)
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
        texts = self._reading.schema.label.classes or []
        numbers = list(map(whole_number, texts))
        return np.array(list(map(fold, texts)) if None in numbers else numbers, object)

    def outcomes(self) -> np.ndarray:
        return self.contents.labels

    def describe(self) -> Description:
        magnitude, schema = magnitude_of(self.contents.inputs), self._reading.schema
        found = {"classes": self.classes.tolist() or None, "magnitude": magnitude}
        if not self.schema:
            shift, scale = (np.full(len(schema.features), each) for each in self._scaling())
            # Rounding gives a constant column a spread, which would magnify any other value beyond all bounds.
            found["scaling"] = [shift.tolist(), np.where(scale > 1e-12 * np.abs(shift), scale, 1).tolist()]
            found |= {} if schema.label.classes else {"target": self._target()}
        return schema.describe().model_copy(update=found)

    def notes(self) -> dict[str, Any]:
        unscaled = not self.standardise and (np.transpose(self.description.scaling) == [0, 1]).all()
        return super().notes() | ({"input_shift": 0.0, "input_scale": 1.0} if unscaled else {})

    def schema_text(self) -> str | None:
        (shift, scale), (_, schema, is_complete) = self.description.target, self._reading
        if not schema.label.classes:
            label = schema.label.model_copy(update={"shift": shift, "scale": scale})
            schema = schema.model_copy(update={"label": label})
        return schema.scaled(np.array(self.description.scaling)).text() if is_complete else None


def _counted_from_zero(schema: Schema) -> Schema:
    """Up to 0.2.0, whole numbers from 0 keep their own places among the outputs, even if some never occur."""
    texts = {whole_number(text): text for text in schema.label.classes or []}
    numbers = [number for number in texts if number is not None and 0 <= number < min(2 * len(texts), MAX_CLASSES)]
    if not texts or len(numbers) < len(texts):
        return schema
    classes = [texts.get(number, str(number)) for number in range(max(numbers) + 1)]
    return schema.model_copy(update={"label": schema.label.model_copy(update={"classes": classes})})
