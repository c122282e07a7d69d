import numpy as np
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, squared_distances
from hedgerow.numerics.order_statistics import mean_near_median, share_near_median
from hedgerow.strategies.krum import krum_scores
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("bulyan")
class Bulyan(Rule):
    r"""Picks n - 2f updates by repeated Krum, and averages each coordinate's n - 4f values nearest to their median.

    $$z_j = \frac{1}{n - 4f} \sum_{k \in M_j} x_{kj}$$

    Krum picks one update at a time from those that are left, until it has n - 2f. $M_j$ holds the n - 4f of them whose
    coordinate j is nearest to their median. The rule needs n ≥ 4f + 3.

    The median of an even count is here the mean of the two middle values, and each of Krum's scores counts at least one
    neighbour, as in Flower. The authors' later code, ByzantineMomentum, is a variant: it builds on Multi-Krum with
    unsquared distances, scores the updates only once, picks n - 2f - 2 times and takes the lower median.

    Paper: El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning in Byzantium", ICML 2018.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("bulyan", f=1)(torch.tensor([[1.0], [2.0], [3.0], [4.0], [5.0], [20.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("mean", "median", "Euclidean distance")
    needs_f = True

    def fewest_clients(self, f: int) -> int:
        return 4 * f + 3

    def reduce(self, updates: Tensor) -> Aggregate:
        n, f = len(updates), self.f or 0
        distances, left, picked = squared_distances(central_gram(updates)), list(range(n)), []
        while len(picked) < n - 2 * f:
            picked.append(left.pop(np.argmin(krum_scores(distances[np.ix_(left, left)], f))))
        rows, trust = updates[picked], np.zeros(n)
        trust[picked] = share_near_median(rows, n - 4 * f)
        return Aggregate(mean_near_median(rows, n - 4 * f), trust)
