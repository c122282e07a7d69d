import math
from functools import lru_cache
from itertools import combinations, count

import numpy as np
from torch import Tensor

from hedgerow.common.errors import CannotHoldError
from hedgerow.numerics.geometry import central_gram, quotient, squared_distances, top_direction
from hedgerow.strategies.rule import RULES, Aggregate, Rule

# Subsets times clients. The search holds a few float64 tables of this size.
MAX_TABLE = 5_000_000


@RULES.register("smea")
class SMEA(Rule):
    r"""Smallest maximum eigenvalue averaging: the mean of the n - f updates that vary least in their worst direction.

    $$\bar x_S, \qquad S = \arg\min_{|S| = n - f} \lambda_{\max} \Big( \frac{1}{|S|} \sum_{k \in S}
    (x_k - \bar x_S)(x_k - \bar x_S)^\top \Big)$$

    Here $\bar x_S$ is the mean of the subset $S$. The eigenvalues that decide are exact. ByzFL estimates each with one
    power step from a random vector, and so may choose another subset.

    Every subset is listed, so $n \binom{n}{f}$ may be at most 5,000,000. That allows any f with 20 clients, f = 5 with
    30, f = 3 with 50 and f = 2 with 200. `caf` has the same aim and no such limit.

    Paper: Allouah, Guerraoui, Gupta, Pinot and Stephan, "On the Privacy-Robustness-Utility Trilemma in Distributed
    Learning", ICML 2023.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("smea", f=1)(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("mean", "spectral filter")
    geometric = True
    needs_f = True

    def check(self, clients: int) -> None:
        super().check(clients)
        # A larger f is past the limit anyway, and slow to count.
        if clients * math.comb(clients, min(self.f or 0, 20)) > MAX_TABLE:
            raise CannotHoldError(
                f"{self.name} lists every subset, and {clients} clients with f = {self.f} are past its limit of "
                f"{MAX_TABLE:,} for subsets times clients; caf has no such limit"
            )

    def reduce(self, updates: Tensor) -> Aggregate:
        # A chain does not ask its links.
        self.check(len(updates))
        distances = squared_distances(central_gram(updates))
        # Inner products about a row among the majority are no larger than a good subset's spread.
        to_centre = distances[np.median(distances, axis=1).argmin()]
        products = (to_centre[:, None] + to_centre - distances) / 2
        return Aggregate.mean_of(updates, _least_spread(products, _subsets(len(updates), self.f or 0)))


@lru_cache(maxsize=2)
def _subsets(n: int, f: int) -> np.ndarray:
    """A column of ones and zeros for each way to drop f of n rows."""
    dropped = np.array(list(combinations(range(n), f))[::-1], dtype=int)
    members = np.ones((n, len(dropped)))
    np.put_along_axis(members, dropped.T, 0, axis=0)
    return members


def _least_spread(products: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The best column of `members`.

    Power steps on all subsets at once raise a lower bound on each one's top eigenvalue. After each step the most
    promising few are solved exactly, and those whose bound has reached the best so far are dropped.
    """
    best, least, shift, size = members[:, 0], math.inf, 0.0, members[:, 0].sum()
    if members.shape[1] == 1:
        return best
    # The whole cloud's top direction, which would say nothing about the others if one row were huge, and some noise.
    _, offsets = top_direction(products, np.full(len(products), 1 / len(products)))
    start = quotient(offsets, np.abs(offsets).max()) + 0.05 * np.cos(np.arange(len(products)) ** 2)
    vectors = members * start[:, None]
    for step in count(1):
        vectors -= vectors.sum(axis=0) / size
        vectors *= members
        vectors *= quotient(np.ones(1), np.sqrt(np.einsum("ij,ij->j", vectors, vectors)))
        images = products @ vectors
        # Where centring left only rounding error, the vector does not sum to zero and bounds nothing.
        bounds = np.einsum("ij,ij->j", vectors, images) * (np.abs(vectors.sum(axis=0)) < 1e-11)
        # More each time, in case the bounds have stalled, but no more than fit in the table.
        few = min(4 * step**2, MAX_TABLE // len(products) ** 2 + 1, len(bounds))
        promising = np.sort(np.argpartition(bounds, few - 1)[:few])
        spectra = _spectra(products, members[:, promising])
        if spectra[winner := spectra[:, -1].argmin(), -1] < least:
            best, least = members[:, promising[winner]], spectra[winner, -1]
            # Less the middle of the best spectrum, a step magnifies what lies above it, even in a nearly round cloud.
            shift = 0.6 * spectra[winner, 1] + 0.4 * least
        bounds[promising] = math.inf
        if not len(left := np.flatnonzero(bounds < least * (1 - 1e-10))):
            break
        vectors *= shift
        images -= vectors
        members, vectors = members.take(left, axis=1), images.take(left, axis=1)
        vectors *= members
    return best


def _spectra(products: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The eigenvalues of each subset's scatter about its mean, in rising order."""
    rows = members.T.nonzero()[1].reshape(members.shape[1], -1)
    own = products[rows[:, :, None], rows[:, None, :]]
    own -= own.mean(axis=1, keepdims=True)
    return np.linalg.eigvalsh(own - own.mean(axis=2, keepdims=True))
