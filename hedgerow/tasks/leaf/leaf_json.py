"""LEAF's own JSON files, in and out."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.files import write_atomically, writing
from hedgerow.tasks.users import Users

from .corpus import Record

FOLDERS = {"train": "train", "validation": "val", "test": "test"}
MAX_FILE_BYTES = 2 * 2**30
_SAMPLES_IN_A_FILE = 25_000

Encoder = Callable[[str, list[Any], list[Any]], Iterable[Record]]
Decoder = Callable[[np.ndarray], tuple[list[Any], list[Any]]]


def read_json(path: Path, encode: Encoder) -> Iterator[Record]:
    """`num_samples` is not read: LEAF overstates it in Shakespeare's test files."""
    split = next((split for split, folder in FOLDERS.items() if folder == path.parent.name), "train")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB; split it by user")
    try:
        content = json.loads(path.read_bytes())
        users, held = content["users"], dict(content["user_data"])
        groups = content.get("hierarchies") or [""] * len(users)
        if not isinstance(users, list) or len(groups) != len(users):
            raise ValueError("users must be a list, and as long as hierarchies")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not LEAF's JSON: {_cause(error)}") from error
    for user, group in zip(map(str, users), groups, strict=True):
        try:
            if user not in held:
                raise ValueError("it is listed twice, or is not in user_data")
            own = held.pop(user)
            if not (isinstance(own["x"], list) and isinstance(own["y"], list) and len(own["x"]) == len(own["y"])):
                raise ValueError("x and y must be lists of the same length")
            records = list(encode(user, own["x"], own["y"])) if own["y"] else []
        except (ValueError, KeyError, TypeError, IndexError, OverflowError, OSError) as error:
            raise InputError(f"{path}, user {excerpt(user, 60)!r}: {_cause(error)}") from error
        yield from (record._replace(group=str(group or ""), split=split) for record in records)
    if held:
        raise InputError(f"{path}, user {excerpt(next(iter(held)), 60)!r}: it is in user_data but not in users")


def _cause(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else excerpt(error)


def labels_of(values: list[Any], classes: int) -> np.ndarray:
    labels = np.array(values, float)
    if labels.ndim != 1 or not np.isin(labels, np.arange(classes)).all():
        raise ValueError(f"y must hold whole numbers from 0 to {classes - 1}")
    return labels.astype(np.int16)


def vectors_of(values: list[Any], width: int) -> np.ndarray:
    if any(len(row) != width for row in values) or (vectors := np.array(values, np.float32)).ndim != 2:
        raise ValueError(f"each x must hold {width} numbers")
    if not np.isfinite(vectors).all():
        raise ValueError("x holds a value that is not finite")
    return vectors


def write_json(folder: Path, users: Users, decode: Decoder) -> None:
    with writing(folder):
        folder.mkdir(parents=True)
    files = (users.counts.cumsum() - users.counts) // _SAMPLES_IN_A_FILE
    for number, file in enumerate(np.unique(files)):
        some = users.take(files == file)
        names = some.names.tolist()
        content: dict[str, Any] = {"users": names, "num_samples": some.counts.tolist()}
        if any(groups := some.groups.tolist()):
            content["hierarchies"] = groups
        content["user_data"] = {name: dict(zip("xy", decode(some[k]), strict=True)) for k, name in enumerate(names)}
        write_atomically(folder / f"data_{number}.json", json.dumps(content).encode())
