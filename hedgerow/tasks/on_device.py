"""Data that stays in a file on each client."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream

from .dataset import DATASETS, ClientFile, Dataset, Described, Samples, Split
from .description import Description, one_label_each
from .own.arrays import people_array, read_npz
from .own.splitting import first_groups, groups_of
from .own.windows import split_in_time
from .tables.options import names_a_table
from .tables.schema import read_schema
from .tables.sites import Sites, SiteTable

Arrays = tuple[np.ndarray, np.ndarray]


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
        self.path = path
        arrays = read_npz(path)
        self.sides = [self._checked(arrays, "x", "y")]
        if arrays.keys() & {"x_test", "y_test"}:
            self.sides.append(self._checked(arrays, "x_test", "y_test"))
        self.splits = holds_out and len(self.sides) == 1
        self.people = arrays[name] if (name := people_array(arrays)) else None
        if self.splits and len(arrays["x"]) < 5:
            raise InputError(f"{path} needs five samples to hold one out, or arrays x_test and y_test")

    def _checked(self, arrays: dict[str, np.ndarray], inputs_name: str, labels_name: str) -> Arrays:
        for name in (inputs_name, labels_name):
            if name not in arrays:
                raise InputError(f"{self.path} has no array {name}; it holds {', '.join(arrays) or 'nothing'}")
            is_text = name == labels_name and arrays[name].dtype.kind == "U"
            if not is_text and (arrays[name].dtype.kind not in "fiub" or not np.isfinite(arrays[name]).all()):
                raise InputError(f"{self.path}: {name} must hold finite numbers")
        inputs, labels = arrays[inputs_name], arrays[labels_name]
        # A single row of labels is a list of them.
        labels = labels.ravel() if labels.size == len(np.atleast_1d(inputs)) else one_label_each(labels, self.path)
        if inputs.ndim < 2 or len(inputs) != len(labels) or not len(labels):
            raise InputError(f"{self.path}: {inputs_name} must have a row for each of {len(labels)} labels")
        return inputs, labels

    def fitted_to(self, dataset: Dataset) -> tuple[Samples, Samples]:
        fitted = []
        for inputs, labels in self.sides:
            shape = tuple(inputs.shape[1:])
            if (int(np.prod(shape)),) != dataset.input_shape and shape not in _spellings(dataset.input_shape):
                raise InputError(f"the data file has samples of shape {shape}, not {dataset.input_shape}")
            fitted.append(dataset.samples_of(inputs.reshape(-1, *dataset.input_shape), labels))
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
    """A client's own file. Opening a table without a `schema` reads no cell."""
    if names_a_table(source):
        return SiteTable(source, schema and read_schema(schema))
    if schema:
        raise InputError(f"--schema describes a table, and {source} is not one")
    return DataFile(Path(source))


def every_sample(source: str, dataset: Dataset) -> Samples:
    """Those in a file of the server's own, so errors may quote it."""
    if names_a_table(source) != isinstance(dataset, Sites):
        raise InputError("it must be a table under --schema, and otherwise an NPZ file with arrays x and y")
    if isinstance(dataset, Sites):
        return SiteTable(source).samples(dataset.parsed, dataset.reads_as_released)
    return DataFile(Path(source).expanduser(), holds_out=False).fitted_to(dataset)[0]


def _spellings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Shapes that hold the same values in the same order. Channels last is not among them."""
    return [shape, (1, *shape), (int(np.prod(shape)),)]
