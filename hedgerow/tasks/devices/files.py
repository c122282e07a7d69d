"""A device's own pictures or arrays, which may grow and shrink between rounds."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import torch

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import within_free_memory
from hedgerow.tasks.dataset import ClientFile, Dataset, Samples, UnfitError
from hedgerow.tasks.own.arrays import labelled_arrays, people_array, read_npz, suffixes_of
from hedgerow.tasks.own.folders import Picture, files_in, warn_of_strays
from hedgerow.tasks.own.pixels import try_pictures
from hedgerow.tasks.own.windows import split_in_time
from hedgerow.tasks.sample_files import classed_pictures, fitted_arrays, unknown_classes

from .dataset import Devices, UnknownClassesError, devices_spec
from .holding import a_fifth, key_of, keys_of
from .schema import SampleSchema
from .spool import Spool

log = logging.getLogger(__name__)

Version = tuple[int, int, int] | None


class Reading(NamedTuple):
    samples: Samples
    keys: list[bytes]
    people: Sequence[str | None]
    tested: np.ndarray
    """The samples that their owner has set apart, which are never trained on."""


class DeviceFile(ClientFile):
    """What is wrong with it is told in full to its owner, and in outline to the server."""

    needs_schema = True

    def __init__(self, path: Path, agreed: SampleSchema | None = None, *, finds_people: bool = True) -> None:
        """With an `agreed` schema, the data is checked now and is read by no other."""
        self.path, self.agreed, self.finds_people = path, agreed, finds_people
        self._schema: SampleSchema | None = None
        self._version: object = None
        self._trained: set[bytes] = set()
        if agreed:
            self.fitted_to(Devices(schema=devices_spec(agreed).partition("=")[2]), quietly=False)

    def fitted_to(self, dataset: Dataset, quietly: bool = True) -> tuple[Samples, Samples]:
        """The samples that may be trained on, and those to score."""
        dataset.check_file(self)
        assert isinstance(dataset, Devices)
        if self.agreed not in (None, dataset.parsed):
            raise UnfitError("the server's schema is not the one that this client was given with --schema")
        if self._schema != dataset.parsed:
            self._schema = None
            try:
                self._take(dataset, self._look())
            except InputError as error:
                if not quietly:
                    raise
                raise UnfitError("its data disagrees with the schema; its own log says how", error) from None
            self._schema = dataset.parsed
        return self._sides

    def refresh(self, dataset: Dataset) -> bool:
        assert isinstance(dataset, Devices)
        if (version := self._look()) == self._version:
            return False
        try:
            self._take(dataset, version)
        except InputError as error:
            self._cannot_refresh(error, version)
            return False
        return True

    def _look(self) -> object:
        """Changes whenever the data does. It is taken before a reading, so a write during that is noticed later."""
        raise NotImplementedError

    def _read(self, dataset: Devices) -> Reading:
        raise NotImplementedError

    def _cannot_refresh(self, error: InputError, version: object) -> None:
        raise NotImplementedError

    def _chosen(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Which samples to hold out where none are set apart, and which to use at all."""
        return a_fifth(reading.keys, reading.people, reading.samples.labels.numpy()), ~reading.tested

    def _take(self, dataset: Devices, version: object) -> None:
        reading = self._read(dataset)
        if (~reading.tested).sum() < 2:
            raise InputError(f"{self.path} needs at least two samples that can be read and trained on")
        held_out, usable = (reading.tested, ~reading.tested) if reading.tested.any() else self._chosen(reading)
        self._trained.update(key for key, trains in zip(reading.keys, usable & ~held_out, strict=True) if trains)
        # However the data has changed, no sample that was trained on is ever scored.
        held_out = held_out & np.array([key not in self._trained for key in reading.keys])
        self._sides = reading.samples.take(np.flatnonzero(usable)), reading.samples.take(np.flatnonzero(held_out))
        self.held_out, self._version = held_out[usable], version
        log.info("%s: %d samples to train on, and %d held out.", self.path, (usable & ~held_out).sum(), held_out.sum())


class DeviceFolder(DeviceFile):
    """A folder for each class. Stored inputs are the pictures' places in a spool."""

    may_hold = ("pictures",)
    _spool: Spool

    def fitted_to(self, dataset: Dataset, quietly: bool = True) -> tuple[Samples, Samples]:
        sides = super().fitted_to(dataset, quietly)
        assert isinstance(dataset, Devices)
        dataset.spool = self._spool
        return sides

    def _look(self) -> dict[Path, Version]:
        self._listed = {path: _version_of(path) for path in files_in(self.path)}
        return self._listed

    def _read(self, dataset: Devices) -> Reading:
        pictures, places = classed_pictures(self.path, dataset.parsed.classes or [], list(self._listed))
        if (places < 0).any():
            error = unknown_classes(
                self.path, [p.name for p, n in zip(pictures, places, strict=True) if n < 0], dataset
            )
            if self._schema is None:
                raise error
            log.warning("%s. Their pictures are left out.", error)
        if self._schema is None:
            warn_of_strays(self.path, {picture.path for picture in pictures})
            self._spool = Spool(dataset.input_shape, platformdirs.user_cache_path("hedgerow"))
            self._decoded: dict[tuple[Path, Version], tuple[int, bytes] | None] = {}
        known = {
            (p.path, self._listed[p.path]): (p, n) for p, n in zip(pictures, places.tolist(), strict=True) if n >= 0
        }
        self._decode(list(known), dataset.input_shape)
        found: list[tuple[Picture, int, int, bytes]] = [(*known[f], *own) for f in known if (own := self._decoded[f])]
        return Reading(
            Samples(*(torch.tensor([each[side] for each in found], dtype=torch.int64) for side in (2, 1))),
            [key for *_, key in found],
            [picture.person if self.finds_people and "/" not in picture.person else None for picture, *_ in found],
            np.array([picture.held_out for picture, *_ in found], bool),
        )

    def _decode(self, files: list[tuple[Path, Version]], shape: tuple[int, ...]) -> None:
        """A file that is damaged or half written is left out until it changes."""
        self._decoded = {file: self._decoded[file] for file in files if file in self._decoded}
        in_use = torch.cat([side.inputs for side in self._sides]).tolist() if self._schema else []
        self._spool.keep_only([*in_use, *(own[0] for own in self._decoded.values() if own)])
        failures, new = [], [file for file in files if file not in self._decoded]
        for file, pixels in try_pictures(new, shape, lambda file: file[0]):
            if isinstance(pixels, InputError):
                failures.append(pixels)
                self._decoded[file] = None
                continue
            try:
                self._decoded[file] = self._spool.add(pixels), key_of(pixels.tobytes())
            except OSError as error:
                raise InputError(f"cannot keep the decoded pictures on disk: {error.strerror}") from error
        for failure in failures[:5]:
            log.warning("%s. It is left out until it changes.", excerpt(failure, 400))
        if failures[5:]:
            log.warning("So are %d more pictures.", len(failures[5:]))

    def _cannot_refresh(self, error: InputError, version: object) -> None:
        """Pictures that their owner has taken away are not trained on, so the device sits the round out."""
        log.error("%s", error)
        self._version = None
        raise InputError("this client's folder cannot be used as it is now; its own log says why")


class DeviceArrays(DeviceFile):
    """An NPZ file with arrays x and y, and optionally x_test and y_test."""

    may_hold = ("pictures", "arrays")

    def _look(self) -> Version:
        return _version_of(self.path)

    def _read(self, dataset: Devices) -> Reading:
        with within_free_memory(str(self.path)):
            arrays = read_npz(self.path)
            sides = [labelled_arrays(arrays, self.path, suffix) for suffix in suffixes_of(arrays)]
            try:
                fitted = [fitted_arrays(inputs, labels, dataset) for inputs, labels in sides]
            except UnknownClassesError as error:
                raise unknown_classes(self.path, error.labels, dataset) from None
            samples = Samples(*map(torch.cat, zip(*fitted, strict=True))) if fitted[1:] else fitted[0]
        name = people_array(arrays) if self.finds_people else None
        people = [*map(str, arrays[name].tolist())] if name else [None] * len(sides[0][0])
        tested = np.arange(len(samples.labels)) >= len(people)
        may_be_series = self.finds_people and len(set(people)) == 1 and not tested.any()
        self._in_time = split_in_time(sides[0][0], self.path) if may_be_series else None
        return Reading(samples, keys_of(samples.inputs.numpy()), people, tested)

    def _chosen(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Overlapping windows are scored on the latest fifth of their series, which moves on as that grows."""
        return self._in_time[:2] if self._in_time else super()._chosen(reading)

    def _cannot_refresh(self, error: InputError, version: object) -> None:
        """A file that is being rewritten cannot be read at all."""
        log.warning("%s. The samples that it had before are used until it changes.", error)
        self._version = version


def _version_of(path: Path) -> Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
