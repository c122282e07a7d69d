"""Holding samples out, so that no person and no copy of a sample is on both sides."""

import re

import numpy as np

from hedgerow.common.errors import InputError

PERSON = r"(?:patient|person|subject|participant|speaker|writer|individual)"
_NAMES_PEOPLE = re.compile(rf"(?:{PERSON}|user|group)s?[_ -]?(?:ids?)?|people", re.IGNORECASE)
_PAIRS = 1000


def names_people(name: str) -> bool:
    return bool(_NAMES_PEOPLE.fullmatch(name))


def every_fifth(count: int, owners: np.ndarray | None, groups: np.ndarray | None = None) -> np.ndarray:
    """A fixed random fifth of each client's rows, or of its groups. A group is the client's that has its first row."""
    if groups is not None:
        _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
        rows = np.sort(firsts)
        held_out = np.zeros(count, bool)
        held_out[rows] = every_fifth(len(rows), None if owners is None else owners[rows])
        return held_out[firsts[places]]
    owner = np.zeros(count, int) if owners is None else np.unique(owners, return_inverse=True)[1]
    order = np.lexsort((np.random.RandomState(0).random_sample(count), owner))
    held_out = np.empty(count, bool)
    held_out[order] = (np.arange(count) - np.searchsorted(owner[order], owner[order])) % 5 == 4
    return held_out


def first_groups(groups: np.ndarray, count: int) -> np.ndarray:
    """Which rows are in the groups that appear first, as many as hold `count` rows, though never all the groups."""
    _, firsts, places, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    if len(firsts) < 2:
        raise InputError("all the samples are one person's, or copies of one, so none can be held out")
    order = firsts.argsort()[:-1]
    return np.isin(places, order[sizes[order].cumsum() - sizes[order] < count])


def groups_of(inputs: np.ndarray, people: np.ndarray | None) -> np.ndarray:
    """A number for each row, which it shares with its person's other rows and with its copies."""
    originals = _originals(inputs)
    if people is None:
        return originals
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, firsts, places = np.unique(people, return_index=True, return_inverse=True)
    rows = np.arange(len(inputs))
    links = np.ones(2 * len(rows), bool), (np.tile(rows, 2), np.concatenate([originals, firsts[places]]))
    return connected_components(coo_array(links, shape=(len(rows), len(rows))), directed=False)[1]


def _originals(inputs: np.ndarray) -> np.ndarray:
    """The first row that each row copies. Samples that are equal by chance, as short codes are, copy nothing."""
    random, rows = np.random.RandomState(0), np.arange(len(inputs))
    values = np.ascontiguousarray(inputs).reshape(len(inputs), -1)
    pairs = random.randint(len(rows), size=(_PAIRS, 2))
    chance = np.prod(sum(values[one] == values[other] for one, other in pairs) / _PAIRS)
    if chance * len(rows) > 0.01:
        return rows
    stored = values.view(np.uint8)
    hashes = np.einsum("ij,j->i", stored, random.randint(2**64, size=stored.shape[1], dtype=np.uint64))
    _, firsts, places, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    # A value that much of the data has, such as silence, is also in the data to come.
    return np.where(counts[places] > max(10, len(rows) // 50), rows, firsts[places])
