from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.numerics.columns import LIMIT
from hedgerow.numerics.geometry import clipping_factors, cosines, gram, norms
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed, next_draw
from hedgerow.strategies.state import State


@RULES.register("flame")
class FLAME(Rule):
    r"""Keeps the densest majority by direction, clips it to the median length, and adds noise to its mean.

    $$\frac{1}{|B|} \sum_{k \in B} x_k \min\Big(1, \frac{S}{\|x_k\|}\Big) + \mathcal N(0, \lambda^2 S^2 I)$$

    $S$ is the median length of all n updates, and $\lambda$ is `noise`. $B$ is the cluster that HDBSCAN finds by cosine
    distance, with `min_samples=1` and a least size of n // 2 + 1. It is the first majority to form as the closest pairs
    are linked, so nearly half of the clients are left out each round, attack or not. The noise is meant to wash out
    backdoors, and its length grows with the root of the model's size. Hedgerow claims no privacy for it.

    The paper's algorithm takes cosines between the clients' models. A rule sees only their updates, and takes cosines
    between those. A zero update counts as opposite to every other. A coordinate whose mean is exactly zero gets no
    noise, so that frozen layers and masks stay as they are.

    This rule has been compared with other libraries, but not with the paper's text or its experiments' code. SAFEFL
    also clusters the updates, with the same settings. It clips to the lower median, and derives its noise from a
    privacy budget.

    Paper: Nguyen et al., "FLAME: Taming Backdoors in Federated Learning", USENIX Security 2022.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[3.0, 4.0], [4.0, 3.0], [30.0, 40.0], [-5.0, 0.0], [0.0, -5.0]])
        >>> make_rule("flame:noise=0")(updates)
        tensor([3.3333, 3.6667])
    """

    mechanisms = ("mean", "cosine similarity", "clipping", "noise")

    seed: Seed = 0
    noise: Annotated[float, Field(ge=0, le=1000)] = 0.001

    def clipping_radius_for(self, lengths: np.ndarray) -> float:
        return float(np.median(lengths))

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        random, state = next_draw(self, state)
        products = gram(updates)
        radius = float(np.median(lengths := norms(products)))
        mean, trust = Aggregate.mean_of(updates, _first_majority(products), clipping_factors(lengths, radius))
        # Drawn on the host, so that every device gives one result.
        noise = torch.from_numpy(random.standard_normal(len(mean), np.float32)).to(mean)
        mean.add_(noise.mul_(mean != 0), alpha=min(self.noise * radius, LIMIT))
        return Step(mean.clamp_(-LIMIT, LIMIT), trust, state)


def _first_majority(products: np.ndarray) -> np.ndarray:
    """A mask of the first cluster of single linkage to hold more than half of the rows, with all that tie to join."""
    from scipy.cluster import hierarchy

    n = len(products)
    if n == 1:
        return np.ones(1)
    merges = hierarchy.linkage(1 - cosines(products)[np.triu_indices(n, 1)], method="single")
    # The margin keeps rounding from splitting updates that point the same way.
    labels = hierarchy.fcluster(merges, merges[merges[:, 3] > n // 2, 2].min() + 1e-14, "distance")
    return labels == np.bincount(labels).argmax()
