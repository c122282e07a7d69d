import hashlib
import io
import re
import string
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.models.leaf import femnist_cnn
from hedgerow.models.perceptron import perceptron
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.download import Remote, download

from .corpus import Record
from .dataset import LeafDataset
from .leaf_json import labels_of, vectors_of

_NIST = "https://s3.amazonaws.com/nist-srd/SD19"
FILES = [
    Remote(f"{_NIST}/by_class.zip", "79572b1694a8506f2b722c7be54130c4"),
    Remote(f"{_NIST}/by_write.zip", "a29f21babf83db0bb28a2f77b2b456cb"),
]
CHARACTERS = string.digits + string.ascii_uppercase + string.ascii_lowercase
# The train_XX folders beside these repeat some of the same images.
_BY_CLASS = re.compile(r"by_class/([0-9a-f]{2})/hsf_\d+/[^/]+\.png")
_BY_WRITER = re.compile(r"by_write/hsf_\d+/([^/]+)/[^/]+/[^/]+\.png")


@DATASETS.register("femnist")
class FEMNIST(LeafDataset):
    """LEAF: handwritten digits and letters from NIST's Special Database 19, by writer."""

    invert: bool = True
    network: Literal["cnn", "perceptron"] = "cnn"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, 28, 28)

    @property
    def class_count(self) -> int:
        return len(CHARACTERS)

    def prepare(self, inputs: Tensor) -> Tensor:
        # LEAF's background is 1. As 0 it leaves the same model far better conditioned.
        return (255 - inputs if self.invert else inputs) / 255

    def model(self) -> nn.Module:
        return femnist_cnn() if self.network == "cnn" else perceptron(784, 128, self.class_count)

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        pixels = vectors_of(x, 784)
        if pixels.min() < 0 or pixels.max() > 1:
            raise ValueError("pixels must lie between 0 and 1")
        images = np.rint(255 * pixels).astype(np.uint8).reshape(-1, *self.input_shape)
        return [Record(user, images, labels_of(y, self.class_count))]

    def decode(self, rows: np.ndarray) -> tuple[list[Any], list[Any]]:
        images, labels = self.everything.take(rows)
        return (images.flatten(1).double() / 255).tolist(), labels.tolist()

    def raw_files(self) -> list[Path]:
        paths = [self.folder / "raw" / file.name for file in FILES]
        return paths if all(path.exists() for path in paths) else []

    def fetch_raw(self) -> None:
        download(FILES, self.folder / "raw")

    def read_raw(self) -> Iterator[Record]:
        """One archive knows each image's class and the other its writer; they are joined by the image's bytes."""
        from PIL import Image

        by_class, by_writer = self.raw_files()
        codes = {f"{ord(character):x}": label for label, character in enumerate(CHARACTERS)}
        labels = {hashlib.sha1(image).digest(): codes.get(code) for code, _, image in _members(by_class, _BY_CLASS)}
        for writer, members in groupby(_members(by_writer, _BY_WRITER), lambda member: member[0]):
            images, own = [], []
            for _, name, image in members:
                own.append(labels.get(hashlib.sha1(image).digest()))
                try:
                    if own[-1] is None:
                        raise OSError(f"it has no class in {by_class.name}")
                    grey = Image.open(io.BytesIO(image)).convert("L")
                except OSError as error:
                    raise InputError(f"{by_writer}, user {writer!r}: cannot use {name}: {error}") from error
                images.append(np.asarray(grey.resize((28, 28), Image.Resampling.LANCZOS)))
            yield Record(writer, np.stack(images)[:, None], np.array(own, np.int16))


def _members(path: Path, pattern: re.Pattern[str]) -> Iterator[tuple[str, str, bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            for name in sorted(archive.namelist()):
                if match := pattern.fullmatch(name):
                    yield match[1], name, archive.read(name)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); remove it to fetch it again") from error
