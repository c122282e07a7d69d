from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.description import MAX_BYTES
from hedgerow.tasks.devices.schema import SampleSchema

from .dataset import Contents, OwnDataset
from .folders import Level, pictures_as_released, pictures_in
from .pixels import read_picture


@DATASETS.register("images")
class Images(OwnDataset):
    """Your images, in a folder for each class; optionally under train/ and test/. Each becomes RGB of size x size."""

    holds_arrays = True

    path: str = ""
    size: Annotated[int, Field(ge=1, le=1024)] = 32
    label: Level | None = None
    """Which folders are the classes, where there are two levels of them."""
    person: Literal["auto", "none"] = "auto"  # pyright: ignore[reportIncompatibleVariableOverride]
    """Whether the paths may say whose each picture is."""

    def read(self) -> Contents:
        root = Path(self.path)
        if not root.is_dir():
            raise InputError(f"cannot read {root}: no such folder")
        if not (files := pictures_as_released(root) if self.reads_as_released else pictures_in(root, self.label)):
            raise InputError(f"{root} must hold a folder of images for each class")
        if 3 * self.size**2 * len(files) > MAX_BYTES:
            raise InputError(f"{len(files):,} images at size={self.size} pass the limit of {MAX_BYTES // 2**30} GiB")
        pixels = np.empty((len(files), 3, self.size, self.size), np.uint8)
        labels, paths, held_out, people, _ = zip(*files, strict=True)
        for row, path in zip(pixels, paths, strict=True):
            row[:] = read_picture(path, row.shape, self.reads_as_released)
        given = np.array(held_out) if any(held_out) else None
        whose = np.array(people) if self.person == "auto" and any("/" not in name for name in people) else None
        return Contents(pixels, np.array(labels), held_out=given, people=whose)

    def schema_text(self) -> str:
        return SampleSchema.describing("pictures", self.description).text()
