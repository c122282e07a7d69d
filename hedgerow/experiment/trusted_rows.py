"""The training samples that the server takes for a rule, and what the clients are left with."""

from dataclasses import replace

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.tasks.users import Users

from .config import Training

Rows = list[np.ndarray] | Users


class ClientSettings(Training):
    """What a server sends to its clients: the run's settings, and what follows from its rule."""

    withheld: NonNegativeInt = 0
    """How many training samples the server has taken out of the clients' data."""
    every_class: bool = False
    """Whether it drew them so that they hold every class."""


def drawn_rows(rows: np.ndarray, count: int, seed: int, labels: Tensor | None = None) -> np.ndarray:
    """An even draw. With `labels`, each class that it missed then takes a place from the class that has the most."""
    random = stream(seed, Purpose.ROOT_DATA)
    drawn = random.choice(rows, count, replace=False)
    if labels is None or labels.ndim != 1 or labels.is_floating_point():
        return drawn
    classes = labels.numpy()
    offered = classes[rows]
    if count < len(present := np.unique(offered)):
        raise InputError(
            f"samples={count} is too few to hold each of the {len(present):,} classes, and the rule would turn down "
            "the clients who hold the others. Raise it, or add every_class=false to the rule"
        )
    for missed in np.setdiff1d(present, classes[drawn]):
        held, counts = np.unique(classes[drawn], return_counts=True)
        place = np.flatnonzero(classes[drawn] == held[counts.argmax()])[-1]
        drawn[place] = random.choice(rows[offered == missed])
    return drawn


def withheld_rows(shares: Rows, count: int, seed: int, labels: Tensor | None = None) -> np.ndarray:
    """Drawn from all the clients' rows but each one's first two, which a model with batch statistics needs."""
    pooled, counts = _pooled(shares)
    spare = pooled[np.arange(len(pooled)) - np.repeat(counts.cumsum() - counts, counts) >= 2]
    if count > len(spare):
        raise InputError(f"samples={count} is more than the {len(spare)} training samples that the clients can spare")
    return drawn_rows(spare, count, seed, labels)


def remaining_rows(shares: Rows, count: int, seed: int, labels: Tensor | None = None) -> Rows:
    """Each client's rows without the withheld ones. Nothing is dealt again, so results compare across rules."""
    if not count:
        return shares
    pooled, counts = _pooled(shares)
    kept = ~np.isin(pooled, withheld_rows(shares, count, seed, labels))
    edges = np.append(0, kept.cumsum())[np.append(0, counts.cumsum())]
    if isinstance(shares, Users):
        return replace(shares, starts=edges[:-1], stops=edges[1:], rows=pooled[kept])
    return np.split(pooled[kept], edges[1:-1])


def _pooled(shares: Rows) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(shares, Users):
        return shares.pooled(), shares.counts
    return np.concatenate(shares), np.array([len(rows) for rows in shares])
