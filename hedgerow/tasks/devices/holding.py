"""Holding out a fifth of samples that keep arriving.

A sample's side follows from a hash of its values, or of its person's name. So it does not depend on the other samples,
on its file's name or on a restart, and its copies are on the same side.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from hedgerow.tasks.own.splitting import groups_of

_SHARE = 0.2


def key_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:12]


def keys_of(inputs: np.ndarray) -> list[bytes]:
    """Samples that are equal by chance, as short codes are, are told apart by their order."""
    keys, seen = [], Counter[bytes]()
    for row, (sample, original) in enumerate(zip(inputs, groups_of(inputs, None), strict=True)):
        key = key_of(sample.astype("<f8").tobytes())
        keys.append(key_of(key + str(seen[key]).encode()) if original == row else keys[original])
        seen[key] += 1
    return keys


def a_fifth(keys: Sequence[bytes], people: Sequence[str | None], labels: np.ndarray) -> np.ndarray:
    """Which are held out: some but not all, if at least two differ."""
    # One who is a whole device or a whole class is meant to be on both sides.
    if len(set(zip(people, labels.tolist(), strict=True))) > len(set(labels.tolist())) and len(set(people)) > 1:
        keys = [key if person is None else key_of(person.encode()) for key, person in zip(keys, people, strict=True)]
    draws = np.array([int.from_bytes(key[:6], "big") for key in keys]) / 2**48
    return ((draws < _SHARE) | (draws == draws.min())) & (draws < draws.max())
