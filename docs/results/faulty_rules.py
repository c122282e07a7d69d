"""Three rules with the faults of the study's code, to test whether those faults explain its numbers. Not defences."""

import numpy as np
from scipy.cluster import hierarchy
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, combine, cosines, distances_to, gram
from hedgerow.strategies import RULES, Aggregate, Rule

FLOOR, TOLERANCE = 1e-6, 1e-10


def compounded(products: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """It starts at the plain mean, whatever the shares."""
    distances, objective = distances_to(products, np.full(len(shares), 1 / len(shares))), np.inf
    for _ in range(100):
        pull = (shares / distances.clip(min=FLOOR)).clip(min=FLOOR)
        shares = pull / pull.sum()
        distances = distances_to(products, shares)
        before, objective = objective, shares @ distances
        if abs(before - objective) < TOLERANCE * objective:
            break
    return shares


@RULES.register("compounding-geomed")
class CompoundingGeoMed(Rule):
    """Weiszfeld's iteration, dividing the last step's weights by the distances where it should divide equal ones."""

    def reduce(self, updates: Tensor) -> Aggregate:
        shares = compounded(central_gram(updates), np.full(len(updates), 1 / len(updates)))
        return Aggregate(combine(updates, shares), shares)


@RULES.register("unsorted-autogm")
class UnsortedAutoGM(Rule):
    """AutoGM with lambda = 2 around that solver, finding its threshold in order of id and not of distance."""

    def reduce(self, updates: Tensor) -> Aggregate:
        products, count, penalty = central_gram(updates), len(updates), 2.0
        weights, objective = np.full(count, 1 / count), np.inf
        for _ in range(101):
            shares = compounded(products, weights)
            distances = distances_to(products, shares)
            before, objective = objective, weights @ distances + penalty * (weights @ weights) / 2
            if abs(before - objective) < TOLERANCE * objective:
                break
            thresholds = (distances.cumsum() + penalty) / np.arange(1, count + 1)
            last = np.logical_and.accumulate(thresholds >= distances).sum() - 1
            weights = (thresholds[last] - distances).clip(min=0) / penalty
        return Aggregate(combine(updates, shares), shares)


@RULES.register("inverted-clustering")
class InvertedClustering(Rule):
    """Clustering with complete linkage, taking cosine similarity for the distance."""

    def reduce(self, updates: Tensor) -> Aggregate:
        # SciPy refuses negative distances, and adding one to all changes no merge.
        distances = 1 + cosines(gram(updates))[np.triu_indices(len(updates), 1)]
        side = hierarchy.cut_tree(hierarchy.linkage(distances, method="complete"), n_clusters=2).ravel()
        return Aggregate.mean_of(updates, side == np.bincount(side).argmax())
