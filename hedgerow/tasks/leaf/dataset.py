"""What LEAF's data sets share: finding the source, and preparing it once for each set of flags."""

import json
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from hedgerow.common.errors import InputError
from hedgerow.common.locking import is_unused
from hedgerow.tasks.dataset import Dataset, Samples, Split, data_root
from hedgerow.tasks.users import Users

from .corpus import SPLITS, Record, write_corpus
from .leaf_json import FOLDERS, read_json, write_json
from .selection import TRAIN, Flags
from .store import Store, StoreWriter, stored

log = logging.getLogger(__name__)

_USER_ARRAYS = ("ids", "starts", "stops", "rows")


class LeafDataset(Flags, Dataset):
    gap: ClassVar[int | None] = None
    """Where order matters, how many samples to leave out between the splits; None to split at random."""
    parser_version: ClassVar[int] = 1
    """Raised whenever the same source files come to give other samples."""

    source: Literal["auto", "split", "all_data", "raw"] = "auto"

    def raw_files(self) -> list[Path]:
        """The raw sources that are on disk; none unless they are complete."""
        return []

    def fetch_raw(self) -> None:
        raise NotImplementedError

    def read_raw(self) -> Iterator[Record]:
        raise NotImplementedError

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        """One user's samples from LEAF's JSON. Raises ValueError with the cause."""
        raise NotImplementedError

    def decode(self, rows: np.ndarray) -> tuple[list[Any], list[Any]]:
        """The inverse of `encode`."""
        lengths = self.corpus["original_lengths"][rows]
        texts = (self._originals[end - length : end] for end, length in zip(self._ends[rows], lengths, strict=True))
        return [json.loads(text.tobytes()) for text in texts], self.everything.labels[rows].tolist()

    @cached_property
    def _originals(self) -> np.ndarray:
        return self.corpus["originals"]

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.corpus["original_lengths"].cumsum(dtype=np.int64)

    @property
    def folder(self) -> Path:
        return data_root() / "leaf" / self.name

    def fetch(self) -> None:
        _ = self.prepared

    @cached_property
    def corpus(self) -> Store:
        return self.from_files({})

    def from_files(self, recipe: dict[str, Any]) -> Store:
        found = {
            "split": [path for folder in FOLDERS.values() for path in sorted((self.folder / folder).glob("*.json"))],
            "all_data": sorted((self.folder / "all_data").glob("*.json")),
            "raw": self.raw_files(),
        }
        source = next((name for name, files in found.items() if files), "raw") if self.source == "auto" else self.source
        if not found[source]:
            if self.source == "auto" and (copy := self._prepared_alone()):
                return copy
            if source != "raw":
                raise InputError(f"{self.folder} has no JSON files for source={source}")
            self.fetch_raw()
            found[source] = self.raw_files()
        from_json = (record for path in found[source] for record in read_json(path, self.encode))
        stamps = {path.relative_to(self.folder).as_posix(): _stamp(path) for path in found[source]}
        return self.converted(recipe | {"files": stamps}, self.read_raw() if source == "raw" else from_json)

    def _prepared_alone(self) -> Store | None:
        """A device may have been given the prepared form without the source files."""
        copies = [Store(folder) for folder in (self.folder / "prepared").glob("corpus-*")]
        current = [copy for copy in copies if copy.manifest["recipe"].get("parser", 1) == self.parser_version]
        if len(usable := current or copies) != 1:
            return None
        if not current:
            self.refuse_unless_resumed(
                f"{usable[0].folder} was prepared by another version of the {self.name} parser, whose samples differ "
                "from LEAF's and may repeat between the splits",
                f"To prepare it again, put the source files in {self.folder} or give source=raw",
            )
        return usable[0]

    def refuse_unless_resumed(self, leak: str, way_out: str) -> None:
        if not self.reads_as_released:
            raise InputError(f"{leak}. {way_out}")
        log.warning("%s. This run began on them, so it keeps them.", leak)

    def converted(self, recipe: dict[str, Any], records: Iterator[Record]) -> Store:
        if self.parser_version > 1:
            recipe = recipe | {"parser": self.parser_version}

        def fill(store: StoreWriter) -> None:
            log.info("converting %s; this happens once", self.name)
            self.write_corpus(store, records)

        return stored(self.folder / "prepared", "corpus", recipe, fill)

    def write_corpus(self, store: StoreWriter, records: Iterator[Record]) -> None:
        write_corpus(store, records)

    @cached_property
    def prepared(self) -> Store:
        flags = {key: getattr(self, key) for key in Flags.parameters()}
        return stored(self.corpus.folder, "selection", flags, self._write_selection)

    def _write_selection(self, store: StoreWriter) -> None:
        selection = self.select(self.corpus, self.gap)
        names, groups = self.corpus["names"], self.corpus["groups"]
        if self.s == "iid":
            names = np.arange(selection.owners.max() + 1).astype(str)
            store.append("names", names)
            store.append("groups", np.full(len(names), ""))
        for number, split in enumerate(SPLITS):
            rows, owners, _ = (array[selection.splits == number] for array in selection)
            users = Users.grouped(rows, owners, names, groups)
            for name in _USER_ARRAYS:
                store.append(f"{split}_{name}", getattr(users, name))
        self.learn_from(store, selection.rows[selection.splits == TRAIN])

    def learn_from(self, store: StoreWriter, training_rows: np.ndarray) -> None:
        """Store what must depend on the training set alone, such as a vocabulary."""

    @cached_property
    def everything(self) -> Samples:
        return Samples(torch.from_numpy(self.corpus["x"]), torch.from_numpy(self.corpus["y"]))

    def blank(self, count: int) -> Samples:
        return Samples(*(torch.zeros(count, *side.shape[1:], dtype=side.dtype) for side in self.everything))

    def users(self, split: Split) -> tuple[Samples, Users]:
        labels = self.prepared if "names" in self.prepared else self.corpus
        arrays = (self.prepared[f"{split}_{name}"] for name in _USER_ARRAYS)
        return self.everything, Users(*arrays, labels["names"], labels["groups"])  # pyright: ignore[reportCallIssue]

    def load(self, split: Split) -> Samples:
        samples, users = self.users(split)
        return samples.take(users.pooled())

    def notes(self) -> dict[str, Any]:
        return {"samples": {split: int(self.users(split)[1].counts.sum()) for split in SPLITS}}

    def export(self, folder: Path) -> None:
        """Write the splits as LEAF's JSON."""
        if not is_unused(folder):
            raise InputError(f"{folder} holds other files; choose a new or empty directory")
        for split in SPLITS:
            if len(users := self.users(split)[1]):
                write_json(folder / FOLDERS[split], users, self.decode)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
