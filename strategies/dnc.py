import math
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor

from hedgerow.numerics.columns import require_finite
from hedgerow.numerics.geometry import central_gram, top_direction
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed, next_draw, some_columns
from hedgerow.strategies.state import State


@RULES.register("dnc")
class DnC(Rule):
    r"""Divide and conquer: drops the updates furthest along the top singular vector of some random coordinates.

    $$\frac{1}{|S|} \sum_{k \in S} x_k, \qquad s_k = \langle \tilde x_k - \tilde\mu, v \rangle^2$$

    $\tilde x_k$ holds `coordinates` randomly drawn values of update k, $\tilde\mu$ is their mean, and $v$ is the top
    right singular vector of the centred rows. Each of `iterations` draws drops the $\lfloor c f \rfloor$ highest
    scores $s_k$, and $S$ holds the updates that every draw keeps. What an attacker puts in the other coordinates goes
    unseen, however large.

    This rule has been compared with other libraries, but not with the paper's text, and the authors' repository lists
    no code for it. The defaults and the rounding are those of Blades, one version of which keeps an update that any
    draw keeps. SAFEFL asks for every draw, but rounds $c f$ up and draws a random number of coordinates each time.

    Paper: Shejwalkar and Houmansadr, "Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses for
    Federated Learning", NDSS 2021.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("dnc", f=1)(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("mean", "spectral filter")
    needs_f = True
    robust = False
    robust_once_clipped = True

    seed: Seed = 0
    coordinates: PositiveInt = 10_000
    iterations: Annotated[int, Field(ge=1, le=1000)] = 1
    c: Annotated[float, Field(gt=0, le=10**6)] = 1.0

    def fewest_clients(self, f: int) -> int:
        return max(2 * f, self.iterations * math.floor(self.c * f)) + 1

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        random, state = next_draw(self, state)
        require_finite(updates)
        kept = np.ones(n := len(updates))
        for _ in range(self.iterations):
            products = central_gram(some_columns(updates, self.coordinates, random))
            _, offsets = top_direction(products, np.full(n, 1 / n))
            kept[np.argsort(np.abs(offsets), kind="stable")[n - math.floor(self.c * (self.f or 0)) :]] = 0
        return Step(*Aggregate.mean_of(updates, kept), state)
