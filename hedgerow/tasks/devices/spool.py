"""Decoded pictures on disk, so that a device decodes each once and holds only a batch in memory."""

import math
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor


class Spool:
    """Numbered slots in a file that has no name, and so ends with the process."""

    def __init__(self, shape: tuple[int, ...], folder: Path) -> None:
        self.shape, self._bytes, self._slots, self._free = shape, math.prod(shape), 0, list[int]()
        self._file = _nameless_file(folder)
        weakref.finalize(self, self._file.close)

    def add(self, pixels: np.ndarray) -> int:
        slot = self._free.pop() if self._free else self._slots
        self._slots = max(self._slots, slot + 1)
        self._file.seek(slot * self._bytes)
        self._file.write(pixels.tobytes())
        self._file.flush()
        return slot

    def keep_only(self, slots: Iterable[int]) -> None:
        """The others may be written over."""
        self._free = sorted({*range(self._slots)}.difference(slots), reverse=True)

    def read(self, slots: Tensor) -> Tensor:
        batch = np.empty((len(slots), *self.shape), np.uint8)
        for picture, slot in zip(batch, slots.tolist(), strict=True):
            self._file.seek(slot * self._bytes)
            picture[:] = np.frombuffer(self._file.read(self._bytes), np.uint8).reshape(self.shape)
        return torch.from_numpy(batch).to(slots.device)


def _nameless_file(folder: Path) -> IO[bytes]:
    """The system's temporary folder comes second, since a small device often keeps that in memory."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError:
        return tempfile.TemporaryFile()
