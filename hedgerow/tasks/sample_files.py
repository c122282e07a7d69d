"""A picture folder, an NPZ file or a table as samples of a run's data set."""

import json
import logging
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.memory import within_free_memory
from hedgerow.common.spec import parse_spec
from hedgerow.models.convolutional import Planes

from .dataset import Dataset, Described, Samples
from .description import MAX_BYTES
from .devices.dataset import Devices, UnknownClassesError
from .devices.schema import class_places, label_text
from .own.arrays import labelled_arrays, read_npz
from .own.folders import Picture, files_in, pictures_in, warn_of_strays
from .own.images import Images
from .own.pixels import pictures_of, try_pictures
from .tables.options import names_a_table, options_of
from .tables.schema import Schema
from .tables.spelling import key

log = logging.getLogger(__name__)


class Read(NamedTuple):
    samples: Samples
    """As the data set stores its own, in memory. Without labels, those are zeros."""
    labelled: bool
    names: list[str] | None = None
    """Each picture's path within its folder."""


def read_samples(source: str | Path, dataset: Dataset, needs_labels: bool = True) -> Read:
    """For the caller's own file, since errors may quote it. Labels are read wherever there are some."""
    with within_free_memory(str(source)):
        if (path := Path(source).expanduser()).is_dir():
            return _of_folder(path, dataset, needs_labels)
        if names_a_table(source):
            return _of_table(source, dataset, needs_labels)
        # Trusted samples may be a table's features as arrays.
        if _is_tabular(dataset) and not needs_labels:
            raise InputError(f"the run was trained on a table, and {source} is not one")
        arrays = read_npz(path)
        inputs, labels = labelled_arrays(arrays, path, needs_labels=needs_labels or "y" in arrays)
        try:
            return Read(fitted_arrays(inputs, labels, dataset), labels is not None)
        except UnknownClassesError as error:
            raise unknown_classes(path, error.labels, dataset) from None


def fitted_arrays(inputs: np.ndarray, labels: np.ndarray | None, dataset: Dataset) -> Samples:
    """Errors quote no sample."""
    shape, wanted = tuple(inputs.shape[1:]), dataset.input_shape
    if resizes(dataset):
        _require_room(len(inputs), wanted)
        inputs = pictures_of(inputs, wanted)
    # Channels last holds the values in another order.
    elif (math.prod(shape),) != wanted and shape not in (wanted, (1, *wanted), (math.prod(wanted),)):
        raise InputError(f"the data file has samples of shape {shape}, not {wanted}")
    if labels is None:
        classes = dataset.description.classes if isinstance(dataset, Described) else None
        labels = np.full(len(inputs), classes[0] if classes else 0)
    return dataset.samples_of(inputs.reshape(-1, *wanted), labels)


def resizes(dataset: Dataset) -> bool:
    """Whether it takes pictures of any size."""
    return isinstance(dataset, Images) or (isinstance(dataset, Devices) and dataset.parsed.kind == "pictures")


def takes_pixels(dataset: Dataset) -> bool:
    stores_bytes = isinstance(dataset, Described) and dataset.description.stored_as == "uint8"
    return (dataset.stores_pixels or stores_bytes) and Planes.of(dataset.input_shape) is not None


def class_names(dataset: Dataset) -> list[str]:
    """In the order of the model's outputs. A regression has none."""
    classes = dataset.description.classes if isinstance(dataset, Described) else range(dataset.class_count)
    return [str(label_text(name)) for name in classes or ()]


def pictures_to_read(source: Path, dataset: Dataset) -> list[Path]:
    """Every picture in a folder, however deep, in order of its path."""
    if not takes_pixels(dataset):
        raise InputError(f"the run was not trained on pictures, so it cannot read {source}")
    if not source.is_dir():
        return [source]
    warn_of_strays(source, paths := set(files_in(source)))
    if not paths:
        raise InputError(f"{source} holds no pictures")
    return sorted(paths)


def classed_pictures(
    root: Path, classes: Sequence[str], paths: Sequence[Path] | None = None
) -> tuple[list[Picture], np.ndarray]:
    """The pictures that are in a class's folder, and the place of each one's class or -1."""
    pictures = pictures_in(root, None, classes, paths)
    return pictures, class_places((picture.name for picture in pictures), classes)


def unknown_classes(origin: object, labels: Sequence[Any], dataset: Dataset) -> InputError:
    theirs, ours = (", ".join(map(str, names)) for names in (sorted(set(labels)), class_names(dataset)))
    return InputError(f"{origin} has {excerpt(theirs, 100)}, and the run's classes are only {excerpt(ours, 200)}")


def split_options(source: str | Path, allowed: Collection[str] | None = None) -> tuple[Path, dict[str, str]]:
    """The two halves of PATH:key=value."""
    found = None if Path(source).exists() else re.fullmatch(r"(.+):(\w+=.*)", str(source))
    path, options = (found[1], parse_spec(f":{found[2]}")[1]) if found else (source, {})
    for name in options.keys() - allowed if allowed is not None else ():
        raise unknown("option", name, allowed or ())
    return Path(path).expanduser(), options


def _of_folder(root: Path, dataset: Dataset, needs_labels: bool) -> Read:
    paths, shape = pictures_to_read(root, dataset), dataset.input_shape
    try:
        labels = _labels_in(root, paths, dataset)
    except InputError:
        if needs_labels:
            raise
        labels = {}
    _require_room(len(paths), shape)
    pixels, kept = np.empty((len(paths), *shape), np.uint8), list[Path]()
    for path, picture in try_pictures(paths, shape, as_released=dataset.reads_as_released):
        if isinstance(picture, InputError):
            log.warning("%s. It is left out.", excerpt(picture, 400))
        else:
            pixels[len(kept)] = picture
            kept.append(path)
    if not kept:
        raise InputError(f"none of the pictures in {root} can be read")
    samples = Samples(torch.from_numpy(pixels[: len(kept)]), torch.tensor([labels.get(path, 0) for path in kept]))
    return Read(samples, bool(labels), [path.relative_to(root).as_posix() for path in kept])


def _labels_in(root: Path, paths: Sequence[Path], dataset: Dataset) -> dict[Path, int]:
    """Each picture's class is the innermost of its folders that is named after one."""
    classes, labels = class_names(dataset), {}
    for folder in {path.parent for path in paths}:
        names = folder.relative_to(root).parts
        if not names:
            raise InputError(f"{root} must hold a folder for each class, and no pictures beside those")
        if not (places := [place for place in class_places(names, classes).tolist() if place >= 0]):
            raise unknown_classes(root, ["/".join(names)], dataset)
        labels[folder] = places[-1]
    return {path: labels[path.parent] for path in paths}


def _is_tabular(dataset: Dataset) -> bool:
    return isinstance(dataset, Described) and bool(dataset.description.features)


def _of_table(source: str | Path, dataset: Dataset, needs_labels: bool) -> Read:
    from .tables import preparation
    from .tables.file import TableFile

    if not (_is_tabular(dataset) and (text := dataset.schema_text())):
        raise InputError(f"the run has no schema of a table, so it cannot read {source}")
    schema, options = Schema.of(json.loads(text), "the run's schema"), options_of(source)
    options.reads_as_released = dataset.reads_as_released
    table = TableFile.read(options, schema=schema)
    labelled = needs_labels or key(schema.label.name) in table.columns
    labels = preparation.labels(table, schema.label) if labelled else np.zeros(len(table.lines), np.int64)
    return Read(Samples(preparation.inputs(table, schema), torch.from_numpy(labels)), labelled)


def _require_room(count: int, shape: tuple[int, ...]) -> None:
    if count * math.prod(shape) > MAX_BYTES:
        raise InputError(f"{count:,} pictures of shape {shape} pass the limit of {MAX_BYTES // 2**30} GiB")
