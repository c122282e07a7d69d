import math

import numpy as np
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, top_direction
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("caf")
class CAF(Rule):
    r"""The covariance-bound agnostic filter: thins out the updates that stretch the covariance most.

    $$\mu = \frac{\sum_k c_k x_k}{\sum_k c_k}, \qquad t_k = \langle x_k - \mu, v \rangle^2, \qquad c_k \leftarrow c_k
    \Big(1 - \frac{t_k}{\max_j t_j}\Big)$$

    The weights $c_k$ start at one, and $v$ is the top eigenvector of the weighted covariance. The step repeats while
    the weights sum to more than n - 2f. The result is the $\mu$ whose top eigenvalue was least.

    The authors' code, in ByzFL, estimates $v$ with one power step from a random vector, and here it is exact. That code
    takes the maximum over all updates. Here it is over those that still have weight, so that a huge one cannot slow the
    filter once it is out.

    Paper: Allouah, Guerraoui and Stephan, "Towards Trustworthy Federated Learning with Untrusted Participants", ICML
    2025.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("caf", f=1)(torch.tensor([[1.0], [1.0], [1.0], [1.0], [100.0]]))
        tensor([1.])
    """

    mechanisms = ("mean", "spectral filter")
    geometric = True
    needs_f = True

    def reduce(self, updates: Tensor) -> Aggregate:
        n, products = len(updates), central_gram(updates)
        best = weights = np.ones(n)
        least = math.inf
        while weights.sum() > n - 2 * (self.f or 0):
            left = np.flatnonzero(weights)
            variance, offsets = top_direction(products[np.ix_(left, left)], weights[left] / weights.sum())
            if variance < least:
                best, least = weights, variance
            if variance <= 0:
                break
            weights = weights.copy()
            kept = 1 - (offsets / np.abs(offsets).max()) ** 2
            # Rounding must not spare a huge update's twin.
            weights[left] *= np.where(kept < 1e-9, 0, kept)
        return Aggregate.mean_of(updates, best)
