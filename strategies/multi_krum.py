import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, squared_distances
from hedgerow.strategies.krum import krum_scores
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("multi-krum")
class MultiKrum(Rule):
    r"""The mean of the m updates with the best Krum scores.

    $$\frac{1}{m} \sum_{i \in S} x_i, \qquad s_i = \sum_{j \in N(i)} \|x_i - x_j\|^2$$

    Here $S$ holds the m updates with the lowest scores $s_i$, and $N(i)$ the n - f - 2 other updates nearest to $x_i$.
    `m` is n - f unless it is given.

    Flower gives the same result for the same m. The libraries from the authors' laboratory differ in detail.
    AggregaThor has the same scores, but takes m = n - f - 2. ByzFL counts n - f - 1 neighbours. So does
    ByzantineMomentum, which also leaves the distances unsquared and takes m = n - f - 2.

    Paper: Blanchard, El Mhamdi, Guerraoui and Stainer, "Machine Learning with Adversaries: Byzantine Tolerant Gradient
    Descent", NeurIPS 2017.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("multi-krum", f=1)(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("mean", "Euclidean distance")
    geometric = True
    needs_f = True

    m: PositiveInt | None = None

    def fewest_clients(self, f: int) -> int:
        return max(2 * f + 3, (self.m or 0) + f)

    def reduce(self, updates: Tensor) -> Aggregate:
        n, f = len(updates), self.f or 0
        best = np.argsort(krum_scores(squared_distances(central_gram(updates)), f), kind="stable")[: self.m or n - f]
        return Aggregate.mean_of(updates, np.bincount(best, minlength=n))
