"""A federation whose server has a schema alone, and whose clients each have a table."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import within_free_memory
from hedgerow.models.objectives import Objective, Regression
from hedgerow.models.perceptron import perceptron
from hedgerow.tasks.dataset import DATASETS, Dataset, Samples, Split

from .options import options_of
from .schema import Schema
from .spelling import key
from .text import parse_json, require_size

log = logging.getLogger(__name__)

MAX_SENT_BYTES = 2**18
MAX_WEIGHTS = 2**24


@DATASETS.register("sites")
class Sites(Dataset):
    """Each client's own table, read by one schema. `hedgerow server --schema FILE` chooses it."""

    hidden: Annotated[int, Field(ge=0, le=1024)] = 0
    """The width of a hidden layer. With none, the model is a logistic or linear regression."""
    schema: str = ""
    """The schema itself and never a path, since clients are sent it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.schema.startswith("{"):
            raise InputError("to train on the sites' own tables, run `hedgerow server --schema FILE`")
        require_size("the schema", len(self.schema.encode()), MAX_SENT_BYTES)
        self.parsed = Schema.of(parse_json(self.schema, "the schema"), "the schema")
        if (self.input_shape[0] + self.hidden) * (self.hidden or self.class_count) > MAX_WEIGHTS:
            raise InputError(f"the schema's model would have more than {MAX_WEIGHTS:,} weights")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.parsed.scaling.shape[1:]

    @property
    def class_count(self) -> int:
        return len(self.parsed.label.classes or [None])

    @cached_property
    def objective(self) -> Objective:
        label = self.parsed.label
        return Objective() if label.classes else Regression(label.shift or 0.0, label.scale or 1.0)

    def load(self, split: Split) -> Samples:
        raise InputError(
            "a schema has no rows: it is for `hedgerow server`, with evaluation = clients, and with --trusted-data "
            "FILE if the rule needs samples. To simulate, use --dataset FILE.csv:schema=FILE"
        )

    def model(self) -> nn.Module:
        return perceptron(self.input_shape[0], *[self.hidden] * bool(self.hidden), self.class_count)

    def notes(self) -> dict[str, Any]:
        return {"features": self.parsed.features} | (
            {"classes": classes} if (classes := self.parsed.label.classes) else {}
        )

    def schema_text(self) -> str:
        return self.parsed.text()


def sites_spec(schema: Schema, parameters: str = "") -> str:
    # With no equals sign in it, no part of the JSON can be taken for another parameter.
    text = json.dumps(schema.values(), separators=(",", ":"), ensure_ascii=False).replace("=", "\\u003d")
    return f"sites:{parameters + ',' if parameters else ''}schema={text}"


class SiteTable:
    """A client's own table. What is wrong with it is told in full to its owner, and in outline to the server."""

    def __init__(self, source: str | Path, agreed: Schema | None = None) -> None:
        """With an `agreed` schema, the table is checked now and is read by no other."""
        self.options, self.agreed = options_of(source), agreed
        self._read: tuple[Schema, Samples] | None = None
        self.held_out = np.zeros(0, bool)
        """Which rows are kept out of training, under the schema last read by."""
        if not Path(self.options.path).is_file():
            raise InputError(f"cannot read {self.options.path}: no such file")
        if agreed:
            self.samples(agreed)

    def samples(self, schema: Schema) -> Samples:
        from . import preparation
        from .file import TableFile
        from .people import held_out_at_site

        if self._read is None or self._read[0] != schema:
            with within_free_memory(self.options.path):
                table = TableFile.read(self.options, schema=schema)
                labels = preparation.labels(table, schema.label)
                self._read = schema, Samples(*map(torch.from_numpy, (preparation.inputs(table, schema), labels)))
                self.held_out = held_out_at_site(table, labels)
            log.info(
                "%s: %s rows agree with the schema, which predicts %r from %s",
                *(table.origin, f"{len(labels):,}", excerpt(schema.label.name, 60)),
                excerpt(", ".join(column.name for column in schema.columns), 500),
            )
        return self._read[1]

    def fitted_to(self, dataset: Dataset) -> tuple[Samples, Samples]:
        """Every row, and the fifth of them that is held out."""
        if not isinstance(dataset, Sites):
            raise UnfitError("this client has a table, so the server needs --schema FILE, from `hedgerow schema`")
        if self.agreed not in (None, dataset.parsed):
            raise UnfitError("the server's schema is not the one that this client was given with --schema")
        try:
            samples = self.samples(dataset.parsed)
        except Exception as error:  # A library's own message could quote a cell too.
            column = getattr(error, "column", None)
            named = [
                c.name for c in (dataset.parsed.label, *dataset.parsed.columns) if column and key(c.name) == key(column)
            ]
            where = f" in column {excerpt(named[0], 60)!r}" if named else ""
            raise UnfitError(f"its table disagrees with the schema{where}; its own log says how", error) from None
        return samples, samples.take(np.flatnonzero(self.held_out))


class UnfitError(InputError):
    """This client cannot take part in this run. The message may go to the server, and `detail` may not."""

    def __init__(self, message: str, detail: object = None) -> None:
        super().__init__(message)
        self.detail = str(detail or message)
