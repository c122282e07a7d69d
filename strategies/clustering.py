from typing import Literal

import numpy as np
from torch import Tensor

from hedgerow.numerics.geometry import cosines, gram, norms
from hedgerow.strategies.rule import RULES, Aggregate, Rule

Linkage = Literal["average", "complete", "single"]

# Cosine distances below this are rounding error.
_SAME_DIRECTION = 1e-14


@RULES.register("clustering")
class Clustering(Rule):
    r"""Splits the updates in two by direction, and averages the larger group. Blind to length.

    $$\frac{1}{|C|} \sum_{k \in C} x_k, \qquad d_{ij} = 1 - \frac{\langle x_i, x_j \rangle}{\|x_i\| \, \|x_j\|}$$

    $C$ is the larger of the last two clusters when the updates are merged by the distances $d_{ij}$. `linkage` is
    `average`, `complete` or `single`. Of two clusters of equal size the tighter is kept, and a zero update counts as
    opposite to every other. Unless all updates point the same way, at least one client is dropped each round, attack or
    not.

    Paper: Sattler, Müller, Wiegand and Samek, "On the Byzantine Robustness of Clustered Federated Learning", ICASSP
    2020.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("clustering")(torch.tensor([[3.0, 4.0], [40.0, 30.0], [-3.0, -4.0]]))
        tensor([21.5000, 17.0000])
    """

    mechanisms = ("mean", "cosine similarity")
    robust = False
    robust_once_clipped = True
    geometric = True

    linkage: Linkage = "average"

    def reduce(self, updates: Tensor) -> Aggregate:
        return Aggregate.mean_of(updates, larger_cluster(gram(updates), self.linkage))


def larger_cluster(products: np.ndarray, linkage: Linkage) -> np.ndarray:
    """A mask of the larger of two clusters. Of two equal in size it takes the tighter, then the shorter."""
    from scipy.cluster import hierarchy

    n = len(products)
    distances = 1 - cosines(products)
    if distances.max() < _SAME_DIRECTION:
        return np.ones(n, dtype=bool)
    merges = hierarchy.linkage(distances[np.triu_indices(n, 1)], method=linkage)
    groups = {leaf: [leaf] for leaf in range(n)}
    for step, (left, right) in enumerate(merges[:-1, :2].astype(int).tolist()):
        groups[n + step] = groups.pop(left) + groups.pop(right)
    np.fill_diagonal(distances, 0)
    lengths = norms(products)
    best = min(groups.values(), key=lambda rows: (-len(rows), distances[np.ix_(rows, rows)].sum(), lengths[rows].sum()))
    return np.bincount(best, minlength=n) > 0
