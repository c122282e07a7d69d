"""torchvision's classification data sets. The library is imported only when a run asks for one.

A name selects a row of a table, and never a module or a file.
"""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.models.cct import CCT
from hedgerow.models.perceptron import perceptron
from hedgerow.models.torchvision_models import torchvision

from .augment import crop_flip_erase
from .dataset import DATASETS, Dataset, Samples, Split, data_root
from .description import MAX_BYTES


class Source(NamedTuple):
    reader: str
    """The class in `torchvision.datasets`."""
    classes: int
    channels: int
    size: int
    train: Mapping[str, Any]
    """The reader's arguments for each split."""
    test: Mapping[str, Any]
    augments: bool = False
    """Whether a mirrored crop keeps its label, which a digit or a road sign does not."""
    first_label: int = 0


def _grey(reader: str, classes: int = 10, size: int = 28, **arguments: str) -> Source:
    return Source(reader, classes, 1, size, {"train": True, **arguments}, {"train": False, **arguments})


def _colour(reader: str, classes: int, train: str = "train", test: str = "test", **arguments: str) -> Source:
    return Source(reader, classes, 3, 32, {"split": train, **arguments}, {"split": test, **arguments}, augments=True)


# Only readers that unpickle nothing belong here, which rules out CIFAR's and LSUN's.
SOURCES = {
    "mnist": _grey("MNIST"),
    "fashionmnist": _grey("FashionMNIST"),
    "kmnist": _grey("KMNIST"),
    "qmnist": _grey("QMNIST"),
    "emnist": _grey("EMNIST", 62, split="byclass"),
    "emnistbalanced": _grey("EMNIST", 47, split="balanced"),
    "emnistdigits": _grey("EMNIST", 10, split="digits"),
    "emnistletters": _grey("EMNIST", 26, split="letters")._replace(first_label=1),
    "usps": _grey("USPS", size=16),
    "svhn": _colour("SVHN", 10)._replace(augments=False),
    "gtsrb": _colour("GTSRB", 43)._replace(augments=False),
    "stl10": _colour("STL10", 10),
    "imagenette": _colour("Imagenette", 10, test="val", size="160px"),
    "oxfordiiitpet": _colour("OxfordIIITPet", 37, train="trainval"),
    "dtd": _colour("DTD", 47),
    "flowers102": _colour("Flowers102", 102),
}


@DATASETS.register("torchvision")
class Torchvision(Dataset):
    """One of torchvision's classification data sets, as in torchvision:FashionMNIST or torchvision:STL10,size=64."""

    stores_pixels = True

    name_: str = ""
    size: Annotated[int | None, Field(ge=8, le=224)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.key = self.name_.lower().replace("-", "").replace("_", "")
        if self.key in ("cifar10", "cifar100"):
            raise InputError(f"torchvision unpickles its {self.name_} files; dataset = {self.key} has the same images")
        if self.key not in SOURCES:
            raise unknown("torchvision data set", self.name_, SOURCES)
        self.source = SOURCES[self.key]

    @property
    def input_shape(self) -> tuple[int, ...]:
        side = self.size or self.source.size
        return (self.source.channels, side, side)

    @property
    def class_count(self) -> int:
        return self.source.classes

    def fetch(self) -> None:
        for split in ("train", "test"):
            self.load(split)

    def load(self, split: Split) -> Samples:
        return _samples(self.key, split, self.input_shape, data_root(), self.reads_as_released)

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.to(torch.float32, copy=True).mul_(2 / 255).sub_(1)

    def augment(self, inputs: Tensor, randoms: list[np.random.Generator]) -> Tensor:
        return crop_flip_erase(inputs, randoms) if self.source.augments else inputs

    def model(self) -> nn.Module:
        channels, side, _ = self.input_shape
        if channels == 1:
            return perceptron(side**2, 128, 256, self.class_count, dropout=0.2)
        if side != 32:
            raise InputError("the reference model takes size=32; choose another, such as model = torchvision:resnet18")
        return CCT(self.class_count)


# A sweep builds its data set again for each cell, and decoding photographs is slow.
@lru_cache(maxsize=2)
def _samples(key: str, split: Split, shape: tuple[int, ...], root: Path, as_released: bool) -> Samples:
    source, datasets = SOURCES[key], torchvision().datasets
    arguments = {"train": source.train, "test": source.test}[split]
    # MNIST's readers would prefer the pickles that torchvision once kept in processed/ to the raw files.
    reader = type(source.reader, (getattr(datasets, source.reader),), {"_check_legacy_exist": lambda _: False})
    try:
        inputs, labels = _decoded(reader(root, download=True, **arguments), shape)
    except InputError:
        raise
    except Exception as error:  # Each reader has its own ways to fail.
        raise InputError(
            f"torchvision cannot fetch or read {source.reader} in {root} ({excerpt(error, 400) or repr(error)}). "
            "Remove any damaged files, or copy in the folder that torchvision made on another machine."
        ) from error
    labels -= source.first_label
    if not len(labels) or labels.min() < 0 or labels.max() >= source.classes:
        raise InputError(f"the {split} labels of {source.reader} in {root} are not its {source.classes} classes")
    # The grey sets are single files, which cannot be read in part. Folders of photographs can.
    if (missing := source.classes - len(np.unique(labels))) and source.channels == 3 and not as_released:
        raise InputError(
            f"{source.reader} in {root} is incomplete: {missing} classes have no {split} sample. "
            "Remove it to fetch it again, or give a folder of your own choice of pictures as the data set."
        )
    if source.reader == "EMNIST" and not as_released:
        # Its files hold each character column by column, and torchvision leaves it so.
        inputs = np.ascontiguousarray(inputs.swapaxes(2, 3))
    return Samples(torch.from_numpy(inputs), torch.from_numpy(labels))


def _decoded(items: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    channels, side, _ = shape
    if len(items) * channels * side**2 > MAX_BYTES:
        raise InputError(f"{len(items):,} images at size={side} pass the limit of {MAX_BYTES // 2**30} GiB")
    if len(getattr(items, "targets", items)) != len(items):
        raise ValueError("there is not one label for each image")
    inputs, labels = np.empty((len(items), *shape), np.uint8), np.empty(len(items), np.int64)
    for row in range(len(items)):
        image, labels[row] = items[row]
        pixels = np.asarray(image.convert("L" if channels == 1 else "RGB").resize((side, side)))
        inputs[row] = pixels.reshape(side, side, channels).transpose(2, 0, 1)
    return inputs, labels
