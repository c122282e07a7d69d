import json
import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.models.leaf import celeba_cnn
from hedgerow.tasks.dataset import DATASETS

from .corpus import Record
from .dataset import LeafDataset
from .leaf_json import labels_of

_IDENTITIES, _ATTRIBUTES, _IMAGES = "identity_CelebA.txt", "list_attr_celeba.txt", "img_align_celeba"
_SIDE, _FEWEST_IMAGES = 84, 5


@DATASETS.register("celeba")
class CelebA(LeafDataset):
    """LEAF: whether a face is smiling (Liu, Luo, Wang and Tang), by celebrity."""

    # The model normalises by the batch even when it is tested.
    scores_users_apart = True

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (3, _SIDE, _SIDE)

    @property
    def class_count(self) -> int:
        return 2

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.float()

    def model(self) -> nn.Module:
        return celeba_cnn()

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        images = np.stack([self._image(name) for name in x])
        return [Record(user, images, labels_of(y, 2), originals=[json.dumps(name) for name in x])]

    def _image(self, name: str) -> np.ndarray:
        from PIL import Image

        if Path(name).name != name:
            raise ValueError(f"{excerpt(name, 60)!r} is not a file name")
        with (self._pictures / name).open("rb") as file:
            return np.asarray(Image.open(file).convert("RGB").resize((_SIDE, _SIDE))).transpose(2, 0, 1)

    @cached_property
    def _pictures(self) -> Path | zipfile.Path:
        folder = self.folder / "raw" / _IMAGES
        if folder.is_dir() or not folder.with_suffix(".zip").exists():
            return folder
        if not zipfile.is_zipfile(folder.with_suffix(".zip")):
            raise ValueError(f"{folder}.zip is damaged")
        return zipfile.Path(folder.with_suffix(".zip"), f"{_IMAGES}/")

    def raw_files(self) -> list[Path]:
        lists = [self.folder / "raw" / name for name in (_IDENTITIES, _ATTRIBUTES)]
        pictures = sorted((self.folder / "raw").glob(f"{_IMAGES}*"))
        return lists + pictures if pictures and all(path.exists() for path in lists) else []

    def fetch_raw(self) -> None:
        raise InputError(
            f"CelebA may not be redistributed. Fetch {_IDENTITIES}, {_ATTRIBUTES} and {_IMAGES}.zip from "
            f"https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html and put them in {self.folder / 'raw'}"
        )

    def read_raw(self) -> Iterator[Record]:
        identities, attributes, *_ = self.raw_files()
        try:
            _, header, *rows = _table(attributes)
            column = 1 + header.index("Smiling")
            smiling = {row[0]: ("-1", "1").index(row[column]) for row in rows}
        except (ValueError, IndexError) as error:
            raise InputError(f"{attributes} needs a count, a header with Smiling, and rows of -1 or 1") from error
        images: dict[str, list[str]] = {}
        for row in _table(identities):
            if len(row) != 2 or row[0] not in smiling:
                raise InputError(f"{identities}: {excerpt(' '.join(row), 60)!r} is not a listed image and its user")
            images.setdefault(row[1], []).append(row[0])
        for user, names in images.items():
            try:
                if len(names) >= _FEWEST_IMAGES:
                    yield from self.encode(user, names, [smiling[name] for name in names])
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                raise InputError(f"{identities}, user {excerpt(user, 60)!r}: {error}") from error


def _table(path: Path) -> list[list[str]]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.split() for line in lines if line.strip()]
