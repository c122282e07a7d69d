"""A data set's samples, converted once. Every sampling and split of it is a list of its rows."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from hedgerow.common.errors import InputError, excerpt
from hedgerow.tasks.dataset import Split
from hedgerow.tasks.users import spans

from .store import StoreWriter

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
MAX_NAME_LENGTH = 128
_RECORDS_AT_ONCE = 64


class Record(NamedTuple):
    """Some of one user's samples."""

    user: str
    x: np.ndarray
    y: np.ndarray
    group: str = ""
    originals: Sequence[str] = ()
    """Each sample's x as JSON, where it cannot be recovered from the numbers."""
    spare: int = 0
    """How many rows at the end only complete the windows before them."""
    split: Split = "train"


def write_corpus(store: StoreWriter, records: Iterable[Record]) -> None:
    """Stream the samples to disk, then index them by user, in order of name."""
    groups: dict[str, tuple[int, str]] = {}
    owners, lengths, spares, splits = array("q"), array("q"), array("q"), array("b")
    remaining = iter(records)
    while some := list(islice(remaining, _RECORDS_AT_ONCE)):
        for record in some:
            if max(len(record.user), len(record.group)) > MAX_NAME_LENGTH:
                raise InputError(f"user {excerpt(record.user, 40)!r} has a name over {MAX_NAME_LENGTH} characters")
            owners.append(groups.setdefault(record.user, (len(groups), record.group))[0])
            lengths.append(len(record.y))
            spares.append(record.spare)
            splits.append(SPLITS.index(record.split))
        store.append("x", np.concatenate([record.x for record in some]))
        store.append("y", np.concatenate([record.y for record in some]))
        if originals := [text.encode() for record in some for text in record.originals]:
            store.append("originals", np.frombuffer(b"".join(originals), np.uint8))
            store.append("original_lengths", np.array([len(text) for text in originals], np.uint32))
    if not groups:
        raise InputError("the source files hold no samples")
    names = np.array(list(groups))
    by_name = names.argsort()
    owner, length = by_name.argsort()[owners], np.array(lengths)
    order = np.lexsort((np.array(splits), owner))
    counts = (length - spares)[order].astype(np.int64)
    store.append("names", names[by_name])
    store.append("groups", np.array([group for _, group in groups.values()])[by_name])
    store.append("rows", spans((length.cumsum() - length)[order], counts).astype(np.uint32))
    store.append("splits", np.repeat(np.array(splits, np.int8)[order], counts))
    store.append("counts", np.bincount(owner[order], counts, len(names)).astype(np.int64))
