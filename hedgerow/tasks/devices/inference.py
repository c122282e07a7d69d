"""Finding the schema of a picture folder or an NPZ file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from hedgerow.common.errors import InputError
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.description import Description
from hedgerow.tasks.own.arrays import NPZ
from hedgerow.tasks.own.folders import Picture, pictures_in, warn_of_strays
from hedgerow.tasks.own.images import Images
from hedgerow.tasks.own.pixels import FORMATS
from hedgerow.tasks.sample_files import split_options
from hedgerow.tasks.tables.spelling import whole_number

from .schema import SampleSchema, class_places, label_text

# ImageNet's means and spreads, which most pretrained models expect. They say nothing about the device's pictures.
_COLOURS = [[[[123.675]], [[116.28]], [[103.53]]], [[[58.395]], [[57.12]], [[57.375]]]]
# A pretrained backbone sees little in fewer pixels, and more are slow on a small device.
_SIDES = 64, 128
_MEASURED, _MANY_FEATURES = 100, 64


def infer_schema(source: str, classes: Sequence[str] = ()) -> SampleSchema:
    """`classes` come first, and any others that the data has follow."""
    is_folder = split_options(source)[0].is_dir()
    path, options = split_options(source, ("size", "label") if is_folder else ("task", "standardise", "person"))
    spec = ("images:" if is_folder else "npz:") + ",".join(map("=".join, options.items()))
    if isinstance(dataset := DATASETS.build(spec, path=str(path)), Images):
        return _of_pictures(dataset, classes, "size" in options)
    assert isinstance(dataset, NPZ)
    return _of_arrays(dataset, classes)


def _of_pictures(images: Images, given: Sequence[str], has_size: bool) -> SampleSchema:
    if not (pictures := pictures_in(root := Path(images.path), images.label, given)):
        raise InputError(f"{root} must hold a folder of pictures for each class")
    warn_of_strays(root, {picture.path for picture in pictures})
    # An empty folder beside the others names a class that this device lacks.
    homes = {picture.path.parent.parent for picture in pictures if picture.path.parent.name == picture.name}
    beside = [path for home in homes for path in home.iterdir() if path.is_dir() and not path.name.startswith(".")]
    names = [*(picture.name for picture in pictures), *(path.name for path in beside if not any(path.iterdir()))]
    side, classes = images.size if has_size else _side(pictures, root), _classes(names, given, root)
    description = Description(shape=(3, side, side), classes=classes, scaling=_COLOURS, stored_as="uint8")
    return SampleSchema.describing("pictures", description)


def _side(pictures: Sequence[Picture], root: Path) -> int:
    from PIL import Image

    sides = []
    for picture in pictures[:: len(pictures) // _MEASURED + 1]:
        if picture.path.is_file():
            with suppress(Exception), Image.open(picture.path, formats=FORMATS) as image:
                sides.append(min(image.size))
    if not sides:
        raise InputError(f"none of the pictures in {root} can be read")
    return _SIDES[int(np.median(sides) >= _SIDES[1])]


def _of_arrays(arrays: NPZ, given: Sequence[str]) -> SampleSchema:
    if given and arrays.task == "regression":
        raise InputError("a quantity has no classes; leave out --classes or task=regression")
    if arrays.task == "classification":
        labels = np.unique(arrays.contents.labels)
        # Asking for the data set's classes refuses labels that look like a quantity.
        found = arrays.classes if len(labels) > 1 and not given else labels
        arrays.classes = np.array(_classes([str(label_text(label)) for label in found.tolist()], given, arrays.path))
    description, inputs = arrays.description, arrays.contents.inputs
    shift, scale = np.array(description.scaling)
    if arrays.standardise and _share_a_unit(inputs):
        shift, scale = inputs.mean(dtype=np.float64), inputs.std(dtype=np.float64)
    # More digits would only say more about the samples, and travel with every request.
    digits = 3 - np.floor(np.log10(scale)).astype(int)
    scaling = np.vectorize(lambda value, places: round(float(value), int(places)))([shift, scale], digits).tolist()
    are_pixels = description.stored_as == "uint8" and inputs.ndim > 2
    magnitude = None if are_pixels else float(f"{description.magnitude:.2g}")
    return SampleSchema.describing(
        "arrays", description.model_copy(update={"scaling": scaling, "magnitude": magnitude})
    )


def _share_a_unit(inputs: np.ndarray) -> bool:
    """As the pixels of flattened pictures do. One that hardly varies on this device may vary widely on another."""
    if inputs.ndim != 2 or inputs.shape[1] < _MANY_FEATURES:
        return False
    ranges = inputs.max(axis=0).astype(float) - inputs.min(axis=0)
    return bool(np.median(ranges) > (float(inputs.max()) - float(inputs.min())) / 2)


def _classes(found: Sequence[str], given: Sequence[str], origin: object) -> list[str]:
    names = sorted(set(found), key=lambda name: (whole_number(name) or 0, name.casefold(), name))
    classes = [*given, *(name for name, place in zip(names, class_places(names, given), strict=True) if place < 0)]
    if len(classes) < 2:
        raise InputError(f"{origin} has only one class; name every class with --classes A,B")
    return classes
