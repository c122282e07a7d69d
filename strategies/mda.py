from bisect import bisect_left

import numpy as np
from torch import Tensor

from hedgerow.common.errors import CannotHoldError
from hedgerow.numerics.geometry import central_gram, squared_distances
from hedgerow.strategies.rule import RULES, Aggregate, Rule

MAX_F = 50


@RULES.register("mda")
class MDA(Rule):
    r"""Minimum diameter averaging: the mean of the n - f updates whose furthest two are closest together.

    $$\frac{1}{n - f} \sum_{k \in S} x_k, \qquad S = \arg\min_{|S| = n - f} \, \max_{i, j \in S} \|x_i - x_j\|$$

    The result is exact. Several subsets often have the least diameter, and the one with the lowest ids is taken, as in
    ByzFL. The search does not list the subsets, but its worst case still grows exponentially with f, so an f above 50
    is refused.

    Paper: El-Mhamdi, Guerraoui, Guirguis, Hoang and Rouault, "Genuinely Distributed Byzantine Machine Learning",
    PODC 2020.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("mda", f=1)(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("mean", "Euclidean distance")
    geometric = True
    needs_f = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.f or 0) > MAX_F:
            raise CannotHoldError(f"{self.name} searches subsets, so its f may be at most {MAX_F}, not {self.f}")

    def reduce(self, updates: Tensor) -> Aggregate:
        return Aggregate.mean_of(updates, _tightest(squared_distances(central_gram(updates)), self.f or 0))


def _tightest(distances: np.ndarray, f: int) -> np.ndarray:
    """A mask of the subset. A diameter is within reach if dropping f rows parts every pair that is further apart."""
    n, diameters = len(distances), np.unique(distances)
    left = (1 << n) - 1
    least = bisect_left(diameters, True, key=lambda diameter: _can_part(_too_far(distances, diameter), left, f))
    too_far, kept = _too_far(distances, diameters[least]), np.zeros(n)
    for row in range(n):
        if left >> row & 1 and kept.sum() < n - f:
            rivals = too_far.get(row, 0) & left
            spare = f - (n - left.bit_count()) - rivals.bit_count()
            kept[row] = not rivals or _can_part(too_far, left ^ rivals, spare)
            left ^= rivals if kept[row] else 1 << row
    return kept


def _too_far(distances: np.ndarray, diameter: float) -> dict[int, int]:
    """For each row that has any, the rows further from it than `diameter`, as the bits of an integer."""
    packed = np.packbits(distances > diameter, axis=1, bitorder="little")
    return {row: int.from_bytes(packed[row], "little") for row in np.flatnonzero(packed.any(axis=1)).tolist()}


def _can_part(too_far: dict[int, int], left: int, spare: int) -> bool:
    """Whether dropping `spare` of the rows in `left` can leave no pair too far apart: a search for a vertex cover."""
    too_far = {row: near for row, rivals in too_far.items() if left >> row & 1 and (near := rivals & left)}
    if spare <= 0 or not too_far:
        return spare >= 0 and not too_far
    # Each of a set of pairs that share no row costs a row of its own.
    unpaired, pairs = left, 0
    for row, rivals in too_far.items():
        if unpaired >> row & 1 and (free := rivals & unpaired):
            unpaired, pairs = unpaired ^ (1 << row) ^ (free & -free), pairs + 1
    if not pairs <= spare < 2 * pairs:
        return pairs <= spare
    # Either the row with most rivals goes, or they all do.
    worst, rivals = max(too_far.items(), key=lambda item: item[1].bit_count())
    return _can_part(too_far, left ^ (1 << worst), spare - 1) or (
        rivals.bit_count() > 1 and _can_part(too_far, left ^ rivals, spare - rivals.bit_count())
    )
