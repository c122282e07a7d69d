import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.description import MAX_BYTES, one_label_each
from hedgerow.tasks.devices.schema import SampleSchema

from .dataset import NOBODY, Contents, OwnDataset
from .splitting import names_people


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays, by their names in lower case. x_train is x."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as file:
            return {name.lower().removesuffix("_train"): np.asarray(file[name]) for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an NPZ file: {error}") from error


def suffixes_of(arrays: Mapping[str, np.ndarray]) -> list[str]:
    return ["", "_test"] if arrays.keys() & {"x_test", "y_test"} else [""]


def labelled_arrays(
    arrays: Mapping[str, np.ndarray], path: Path, suffix: str = "", needs_labels: bool = True
) -> tuple[np.ndarray, Any]:
    """x and y, or x_test and y_test, with one label for each sample. Labels that are not needed are None."""
    names = [name + suffix for name in "xy"[: 1 + needs_labels]]
    for name in names:
        if name not in arrays:
            raise InputError(f"{path} has no array {name}; it holds {', '.join(arrays) or 'nothing'}")
        is_text = name != names[0] and arrays[name].dtype.kind == "U"
        if not is_text and (arrays[name].dtype.kind not in "fiub" or not np.isfinite(arrays[name]).all()):
            raise InputError(f"{path}: {name} must hold finite numbers")
    inputs = arrays[names[0]]
    if not needs_labels:
        if inputs.ndim < 2 or not inputs.size:
            raise InputError(f"{path}: {names[0]} must have a row for each sample")
        return inputs, None
    labels = arrays[names[1]]
    # A single row of labels is a list of them.
    labels = labels.ravel() if labels.size == len(np.atleast_1d(inputs)) else one_label_each(labels, path)
    if inputs.ndim < 2 or len(inputs) != len(labels) or not len(labels):
        raise InputError(f"{path}: {names[0]} must have a row for each of {len(labels)} labels")
    return inputs, labels


def people_array(arrays: Mapping[str, np.ndarray]) -> str | None:
    """The name of the array that says whose each sample of x is, if one does."""
    return next((name for name in arrays if names_people(name) and arrays[name].shape == arrays["x"].shape[:1]), None)


@DATASETS.register("npz")
class NPZ(OwnDataset):
    """Your NPZ file, with arrays x and y; optionally x_test and y_test, and each row's client in `client`."""

    holds_arrays = True

    path: str = ""
    client: str | None = None

    def read(self) -> Contents:
        arrays = read_npz(Path(self.path))
        suffixes = suffixes_of(arrays)

        def joined(name: str) -> np.ndarray:
            for key in (name + suffix for suffix in suffixes):
                if key not in arrays:
                    raise InputError(f"{self.path} has no array {key}; it holds {', '.join(arrays) or 'nothing'}")
                if arrays[key].ndim == 0 or len(arrays[key]) != len(arrays[key.replace(name, "x", 1)]):
                    raise InputError(f"{self.path}: {key} must have a row for each sample")
                if arrays[key].shape[1:] != arrays[name].shape[1:]:
                    raise InputError(f"{self.path}: the rows of {key} and {name} differ in shape")
            return np.concatenate([arrays[name + suffix] for suffix in suffixes])

        if self.client and len(suffixes) > 1 and (client := self.client.lower()) in arrays:
            arrays.setdefault(f"{client}_test", np.full(arrays.get("x_test", np.zeros(0)).shape[:1], NOBODY))
        inputs, labels = joined("x"), joined("y")
        person = self.person.lower() if self.person else people_array(arrays)
        if person == "none" or (not self.person and any(f"{person}{suffix}" not in arrays for suffix in suffixes)):
            person = None
        return Contents(
            inputs,
            labels,
            joined(self.client.lower()) if self.client else None,
            np.arange(len(labels)) >= len(arrays["y"]) if len(suffixes) > 1 else None,
            people=joined(person) if person else None,
        )

    def schema_text(self) -> str | None:
        # Samples past a schema's limits can still be trained on.
        with suppress(InputError):
            return SampleSchema.describing("arrays", self.description).text()
