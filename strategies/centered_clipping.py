from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.geometry import clipping_factors, combine, distances_to, gram, quotient
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Rule, Step
from hedgerow.strategies.state import State


@RULES.register("centered-clipping")
class CenteredClipping(Rule):
    r"""Moves a centre by the mean of the updates' offsets from it, each clipped to length tau.

    $$v \leftarrow v + \frac{1}{n} \sum_k (x_k - v) \min\left(1, \frac{\tau}{\|x_k - v\|}\right)$$

    It does so `iterations` times, starting from the last round's result. Attackers can shift it by $\tau f / (n - f)$,
    so `tau` should be near an honest update's length. With `tau=auto`, the default, each iteration takes the median of
    the $\|x_k - v\|$, which no minority can push past the honest range. That is not in the paper, which fixes `tau`.

    Paper: Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", ICML 2021.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("centered-clipping:tau=3,iterations=1")(torch.tensor([[1.0], [2.0], [1000.0]]))
        tensor([2.])
    """

    mechanisms = ("mean", "clipping")

    tau: PositiveFloat | Literal["auto"] = "auto"
    iterations: Annotated[int, Field(ge=1, le=100_000)] = 5

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        start = state["centre"].to(updates) if "centre" in state else torch.zeros_like(updates[0])
        if len(start) != updates.shape[1]:
            raise InputError(f"{self.name} remembers a centre of {len(start)} values, but got {updates.shape[1]}")
        products = gram(updates, start)
        # v = start + sum_k c_k (x_k - start)
        coefficients = np.zeros(len(updates))
        for _ in range(self.iterations):
            distances = distances_to(products, coefficients)
            tau = float(np.median(distances)) if self.tau == "auto" else self.tau
            pull = clipping_factors(distances, tau) / len(updates)
            coefficients = coefficients * (1 - pull.sum()) + pull
        centre = combine(updates, coefficients).add_(start, alpha=1 - coefficients.sum())
        return Step(centre.clone(), quotient(coefficients, coefficients.sum()), {"centre": centre})
