import numpy as np
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, mix, squared_distances
from hedgerow.strategies.chain import PreAggregator, Prepared
from hedgerow.strategies.rule import RULES


@RULES.register("nnm")
class NNM(PreAggregator):
    r"""Pre-aggregator: nearest-neighbour mixing, which replaces each update by the mean of its n - f nearest.

    $$x_k \leftarrow \frac{1}{n - f} \sum_{j \in N_k} x_j$$

    The neighbours $N_k$ include the update itself. So an attacker's row stays as far out as it likes, and a robust rule
    must follow. ByzFL, from the authors' laboratory, has the same rule but leaves ties open. Here, of updates that are
    equally near, the one with the lowest id counts.

    Paper: Allouah, Farhadkhani, Guerraoui, Gupta, Pinot and Stephan, "Fixing by Mixing: A Recipe for Optimal Byzantine
    ML under Heterogeneity", AISTATS 2023.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("nnm+median", f=1)(torch.tensor([[1.0], [3.0], [100.0]]))
        tensor([2.])
    """

    mechanisms = ("mean", "Euclidean distance")
    geometric = True
    needs_f = True

    def prepare(self, updates: Tensor) -> Prepared:
        count = len(updates) - (self.f or 0)
        nearest = np.argsort(squared_distances(central_gram(updates)), axis=1, kind="stable")[:, :count]
        shares = np.zeros((len(updates), len(updates)))
        np.put_along_axis(shares, nearest, 1 / count, axis=1)
        return Prepared(mix(updates, shares), shares)
