"""Data that stays in a file on each client."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream

from .dataset import DATASETS, ClientFile, Dataset, Described, Samples, Split
from .description import Description
from .devices.dataset import Devices
from .devices.files import DeviceArrays, DeviceFolder
from .devices.schema import SampleSchema, read_any_schema
from .own.arrays import labelled_arrays, people_array, read_npz, suffixes_of
from .own.splitting import first_groups, groups_of
from .own.windows import split_in_time
from .sample_files import fitted_arrays, read_samples, split_options
from .tables.options import names_a_table
from .tables.schema import Schema
from .tables.sites import Sites, SiteTable


@DATASETS.register("on-device")
class OnDevice(Described):
    """Feature vectors that each client reads from its own file, with a perceptron of one hidden layer."""

    has_rows = False

    features: Annotated[int, Field(ge=1, le=65_536)] = 64
    classes: Annotated[int, Field(ge=2, le=65_536)] = 10
    hidden: Annotated[int, Field(ge=1, le=1024)] = 64

    def describe(self) -> Description:
        return Description(shape=(self.features,), classes=list(range(self.classes)))

    def load(self, split: Split) -> Samples:
        raise InputError(
            "on-device data is in the clients' own files: start each `hedgerow client` with --data FILE.npz, "
            "and `hedgerow server` with --set evaluation=clients"
        )


class DataFile(ClientFile):
    """An NPZ file with arrays x and y. Without x_test and y_test, a fixed fifth of it is held out."""

    def __init__(self, path: Path, *, holds_out: bool = True) -> None:
        self.path, self._holds_out, self._by_schema = path, holds_out, DeviceArrays(path)
        self._load()

    def _load(self) -> None:
        arrays = read_npz(self.path)
        self.sides = [labelled_arrays(arrays, self.path, suffix) for suffix in suffixes_of(arrays)]
        self.splits = self._holds_out and len(self.sides) == 1
        self.people = arrays[name] if (name := people_array(arrays)) else None
        if self.splits and len(arrays["x"]) < 5:
            raise InputError(f"{self.path} needs five samples to hold one out, or arrays x_test and y_test")

    def reader_for(self, dataset: Dataset) -> ClientFile:
        if isinstance(dataset, Devices):
            self.sides = []
            return self._by_schema
        if not self.sides:
            self._load()
        return self

    def fitted_to(self, dataset: Dataset) -> tuple[Samples, Samples]:
        fitted = [fitted_arrays(inputs, labels, dataset) for inputs, labels in self.sides]
        if not self.splits:
            return fitted[0], fitted[-1]
        order = stream(0, Purpose.PARTITION).permutation(len(fitted[0].labels))
        held_out = np.arange(len(order)) < len(order) // 5
        if not dataset.reads_as_released:
            # A device that holds one person is scored on that person.
            people = self.people if self.people is not None and len(np.unique(self.people)) > 1 else None
            if people is None and (split := split_in_time(self.sides[0][0], "the data file")):
                order = order[split.kept[order]]
                held_out = split.held_out[order]
            else:
                held_out = first_groups(groups_of(self.sides[0][0], people)[order], len(order) // 5)
        return fitted[0].take(order[~held_out]), fitted[0].take(order[held_out])


def open_data(source: str | Path, schema: Path | None = None) -> ClientFile:
    """A client's own file or folder. Opening a table or a folder without a `schema` reads no sample."""
    agreed = schema and read_any_schema(schema)
    if names_a_table(source):
        if isinstance(agreed, SampleSchema):
            raise InputError(f"--schema describes {agreed.kind}, and {source} is a table")
        return SiteTable(source, agreed)
    if isinstance(agreed, Schema):
        raise InputError(f"--schema describes a table, and {source} is not one")
    path, options = split_options(source, ["person"])
    if options.get("person", "none") != "none":
        raise InputError("the only option of a folder or an NPZ file is person=none")
    if path.is_dir() or agreed or options:
        return (DeviceFolder if path.is_dir() else DeviceArrays)(path, agreed, finds_people=not options)
    if not path.exists():
        raise InputError(f"cannot read {path}: no such file or folder")
    return DataFile(path)


def every_sample(source: str, dataset: Dataset) -> Samples:
    """Those in a file or folder of the server's own, so errors may quote it."""
    if names_a_table(source) != isinstance(dataset, Sites):
        raise InputError("it must be a table under --schema, and otherwise an NPZ file with arrays x and y")
    if isinstance(dataset, Sites):
        return SiteTable(source).samples(dataset.parsed, dataset.reads_as_released)
    return read_samples(source, dataset).samples
