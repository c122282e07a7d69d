"""A federation whose server has a schema alone, and whose clients each have a table."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import within_free_memory
from hedgerow.tasks.dataset import DATASETS, ClientFile, Dataset, Described, Samples, Split, UnfitError
from hedgerow.tasks.description import Description

from .options import options_of
from .schema import Schema
from .spelling import key
from .text import parse_json, require_size

log = logging.getLogger(__name__)

MAX_SENT_BYTES = 2**18
MAX_WEIGHTS = 2**24


@DATASETS.register("sites")
class Sites(Described):
    """Each client's own table, read by one schema. `hedgerow server --schema FILE` chooses it."""

    has_rows, is_schema = False, True

    hidden: Annotated[int, Field(ge=0, le=1024)] = 0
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

    def describe(self) -> Description:
        return self.parsed.describe()

    def check_file(self, file: ClientFile | None) -> None:
        if not isinstance(file, SiteTable):
            raise UnfitError("the server has a schema, so this client needs its own table, with --data FILE.csv")

    def load(self, split: Split) -> Samples:
        raise InputError(
            "a schema has no rows: it is for `hedgerow server`, with evaluation = clients, and with --trusted-data "
            "FILE if the rule needs samples. To simulate, use --dataset FILE.csv:schema=FILE"
        )

    def notes(self) -> dict[str, Any]:
        return self.description.model_dump(include={"features", "classes"}, exclude_none=True)

    def schema_text(self) -> str:
        return self.parsed.text()


def sites_spec(schema: Schema, parameters: str = "") -> str:
    # With no equals sign in it, no part of the JSON can be taken for another parameter.
    text = json.dumps(schema.values(), separators=(",", ":"), ensure_ascii=False).replace("=", "\\u003d")
    return f"sites:{parameters + ',' if parameters else ''}schema={text}"


class SiteTable(ClientFile):
    """A client's own table. What is wrong with it is told in full to its owner, and in outline to the server."""

    needs_schema = True

    def __init__(self, source: str | Path, agreed: Schema | None = None) -> None:
        """With an `agreed` schema, the table is checked now and is read by no other."""
        self.options, self.agreed = options_of(source), agreed
        self.path = Path(self.options.path)
        self._read: tuple[Schema, bool, Samples] | None = None
        if not self.path.is_file():
            raise InputError(f"cannot read {self.options.path}: no such file")
        if agreed:
            self._check(agreed)

    def _check(self, schema: Schema) -> None:
        """Only the server knows which reading its run has."""
        try:
            self.samples(schema)
        except InputError as refusal:
            try:
                self.samples(schema, as_released=True)
            except InputError:
                raise refusal from None
            log.warning("%s. As it is, this table can only rejoin a run that Hedgerow 0.2.0 began.", refusal)

    def samples(self, schema: Schema, as_released: bool = False) -> Samples:
        from . import preparation
        from .file import TableFile
        from .people import split_at_site

        if self._read is None or self._read[:2] != (schema, as_released):
            self.options.reads_as_released = as_released
            with within_free_memory(self.options.path):
                table = TableFile.read(self.options, schema=schema)
                labels = preparation.labels(table, schema.label)
                samples = Samples(preparation.inputs(table, schema), torch.from_numpy(labels))
                rows, self.held_out = split_at_site(table, labels)
                self._read = schema, as_released, samples.take(rows)
            log.info(
                "%s: %s rows agree with the schema, which predicts %r from %s",
                *(table.origin, f"{len(labels):,}", excerpt(schema.label.name, 60)),
                excerpt(", ".join(column.name for column in schema.columns), 500),
            )
        return self._read[2]

    def fitted_to(self, dataset: Dataset) -> tuple[Samples, Samples]:
        """Every row, and the fifth of them that is held out."""
        dataset.check_file(self)
        assert isinstance(dataset, Sites)
        if self.agreed not in (None, dataset.parsed):
            raise UnfitError("the server's schema is not the one that this client was given with --schema")
        try:
            samples = self.samples(dataset.parsed, dataset.reads_as_released)
        except Exception as error:  # A library's own message could quote a cell too.
            column = getattr(error, "column", None)
            named = [
                c.name for c in (dataset.parsed.label, *dataset.parsed.columns) if column and key(c.name) == key(column)
            ]
            where = f" in column {excerpt(named[0], 60)!r}" if named else ""
            raise UnfitError(f"its table disagrees with the schema{where}; its own log says how", error) from None
        assert self.held_out is not None
        return samples, samples.take(np.flatnonzero(self.held_out))
