"""Restoring the order of a role's overlapping windows.

A split by position keeps the test text out of training only if the windows are in the text's order. LEAF's sampler
shuffles those of the last role that it takes, and its earlier versions split each role at random.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from hedgerow.tasks.dataset import Split

from .corpus import SPLITS, Record

WINDOW = 80
# A shorter match between two windows may be a common phrase.
_LEAST_OVERLAP = 30


def passage(role: str, codes: bytes, group: str = "", split: Split = "train") -> Record:
    """Consecutive windows, as the text that they cover."""
    labels = np.empty((len(codes), 0), np.uint8)
    return Record(role, np.frombuffer(codes, np.uint8), labels, group, spare=WINDOW, split=split)


def is_in_order(passages: Sequence[Record]) -> bool:
    """Whether no passage starts inside another, except the one before it in the same split."""
    if len(passages) == 1:
        return True
    texts = [record.x.tobytes() for record in passages]
    return not _any_starts_inside(texts) and all(
        after == before + 1 and passages[before].split == passages[after].split
        for before, after in _successors(texts).items()
    )


def put_in_order(passages: Sequence[Record]) -> tuple[list[Record], bool]:
    """The same windows in the text's order, with each split keeping its share; and whether they all joined up."""
    samples = sorted(set(_samples([record.x.tobytes() for record in passages])))
    chains = _chains(_successors(samples), len(samples))
    ordered = [samples[place] for chain in chains for place in chain]
    counts = [sum(len(record.x) - WINDOW for record in passages if record.split == split) for split in SPLITS]
    stops = (np.cumsum(counts) * len(ordered) // sum(counts)).tolist()
    role, group = passages[0].user, passages[0].group
    records = []
    for split, start, stop in zip(SPLITS, [0, *stops], stops, strict=False):
        gap = WINDOW - 1 if start else 0
        records += [passage(role, text, group, split) for text in _joined(ordered[start + gap : stop])]
    return records, len(chains) == 1


def _samples(texts: Sequence[bytes]) -> Iterator[bytes]:
    """Each window with its label."""
    return (text[start : start + WINDOW + 1] for text in texts for start in range(len(text) - WINDOW))


def _any_starts_inside(texts: Sequence[bytes]) -> bool:
    """A refrain also repeats a window, so the two texts must agree until one of them ends."""
    by_opening = {text[: WINDOW + 1]: number for number, text in enumerate(texts)}
    for number, text in enumerate(texts):
        for start, sample in enumerate(_samples([text])):
            other = by_opening.get(sample, number)
            if other != number and text.startswith(texts[other][: len(text) - start], start):
                return True
    return False


def _successors(texts: Sequence[bytes]) -> dict[int, int]:
    """For each text, the one whose start overlaps its end the most. None follows two."""
    successors: dict[int, int] = {}
    ends = starts = range(len(texts))
    for overlap in range(WINDOW, _LEAST_OVERLAP - 1, -1):
        by_start = {texts[after][:overlap]: after for after in starts}
        for before in ends:
            if by_start.get(end := texts[before][-overlap:], before) != before:
                successors[before] = by_start.pop(end)
        placed = {successors[before] for before in ends if before in successors}
        ends = [before for before in ends if before not in successors]
        starts = [after for after in starts if after not in placed]
    return successors


def _chains(successors: dict[int, int], count: int) -> list[list[int]]:
    followers, chains, seen = set(successors.values()), [], set()
    # A refrain can close a chain into a loop, which has no first window. Those come last.
    for place in sorted(range(count), key=followers.__contains__):
        chain = []
        while place is not None and place not in seen:
            chain.append(place)
            seen.add(place)
            place = successors.get(place)
        chains += [chain] if chain else []
    return chains


def _joined(samples: Sequence[bytes]) -> list[bytes]:
    texts: list[bytearray] = []
    for sample in samples:
        if texts and texts[-1].endswith(sample[:-1]):
            texts[-1].append(sample[-1])
        else:
            texts.append(bytearray(sample))
    return [bytes(text) for text in texts]
