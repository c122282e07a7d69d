"""Folders of memory-mapped arrays, which appear whole or not at all."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from hedgerow.common.errors import InputError
from hedgerow.common.files import partial_path, writing

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Store:
    """Raw little-endian arrays, whose types and shapes are in the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest = json.loads((folder / MANIFEST).read_bytes())
            version = self.manifest["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from error
        if version != FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, and this Hedgerow reads {FORMAT_VERSION}")

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["arrays"]

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape = self.manifest["arrays"][name]
        try:
            if np.dtype(dtype).hasobject:
                raise ValueError(f"{name} is not numbers or text")
            if 0 in shape:
                return np.empty(shape, dtype)
            # Copy-on-write, because PyTorch wants writable arrays.
            return np.asarray(np.memmap(self.folder / f"{name}.bin", dtype, "c", shape=tuple(shape)))
        except (OSError, ValueError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.folder} is damaged ({error}); remove it to prepare it again")


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, tuple[str, list[int]]] = {}

    def append(self, name: str, array: np.ndarray) -> None:
        dtype, shape = self.arrays.setdefault(name, (array.dtype.newbyteorder("<").str, [0, *array.shape[1:]]))
        shape[0] += len(array)
        with (self.folder / f"{name}.bin").open("ab") as file:
            file.write(array.astype(dtype, copy=False).tobytes())


def stored(parent: Path, kind: str, recipe: Mapping[str, Any], fill: Callable[[StoreWriter], None]) -> Store:
    """The folder for `recipe`, filled first if there is none. Its name is the recipe's hash, so none is ever stale."""
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
    folder = parent / f"{kind}-{digest}"
    if not folder.exists():
        with writing(folder):
            parent.mkdir(parents=True, exist_ok=True)
            # Clients and sweep cells may all ask at once.
            with FileLock(parent / f".{folder.name}.lock"):
                if not folder.exists():
                    _write(folder, recipe, fill)
    return Store(folder)


def _write(folder: Path, recipe: Mapping[str, Any], fill: Callable[[StoreWriter], None]) -> None:
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        fill(writer := StoreWriter(partial))
        manifest = {"format_version": FORMAT_VERSION, "recipe": recipe, "arrays": writer.arrays}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
