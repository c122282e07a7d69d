from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, combine, distances_to, norms, squared_distances
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("geomed")
class GeoMed(Rule):
    r"""The geometric median: the point with the least total distance to the updates.

    $$\arg\min_z \sum_k \|z - x_k\|$$

    Weiszfeld's iteration runs until the gradient's norm is below `tolerance`, or for at most `iterations` steps.

    Paper: Chen, Su and Xu, "Distributed Statistical Machine Learning in Adversarial Settings: Byzantine Gradient
    Descent", POMACS 2017.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("geomed")(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([3.])
    """

    mechanisms = ("Euclidean distance", "median")
    geometric = True

    iterations: Annotated[int, Field(ge=1, le=100_000)] = 2000
    tolerance: PositiveFloat = 1e-8

    def reduce(self, updates: Tensor) -> Aggregate:
        equal = np.full(len(updates), 1 / len(updates))
        coefficients = MedianSolver(central_gram(updates), self.iterations, self.tolerance).solve(equal)
        return Aggregate(combine(updates, coefficients), coefficients)


class MedianSolver:
    """Weiszfeld's iteration on the coefficients of z = sum_k c_k x_k, given the updates' Gram matrix."""

    def __init__(self, products: np.ndarray, iterations: int, tolerance: float) -> None:
        self.products, self.iterations, self.tolerance = products, iterations, tolerance
        lengths = norms(products)
        # The Gram matrix cannot tell distances below this from zero.
        self.resolution = 2e-7 * lengths + 1e-150
        self.between = np.sqrt(squared_distances(products))
        # |x_i - x_j| - |x_j|, in a form that keeps its digits when x_j is huge.
        self.excess = (products.diagonal()[:, None] - 2 * products) / (self.between + lengths + 1e-150)

    def solve(self, weights: np.ndarray) -> np.ndarray:
        """The coefficients that minimise sum_k weights[k] |z - x_k|. The weights sum to one."""
        coefficients, optimal = self._leave_medoid(weights)
        for _ in range(0 if optimal else self.iterations):
            pull = weights / np.maximum(distances_to(self.products, coefficients), self.resolution)
            total = pull.sum()
            step = pull / total - coefficients
            coefficients = pull / total
            if total * self._length(step) <= self.tolerance:
                break
        return coefficients

    def _leave_medoid(self, weights: np.ndarray) -> tuple[np.ndarray, bool]:
        """Weiszfeld's step is undefined at an update, so start better than all of them (Vardi and Zhang, 2000)."""
        medoid = np.argmin(self.excess @ weights)
        here = self.between[medoid] <= self.resolution[medoid]
        at_medoid = here / here.sum()
        pull = np.divide(weights, self.between[medoid], out=np.zeros_like(weights), where=~here)
        force, held = self._length(pull - pull.sum() * at_medoid), weights[here].sum()
        if force <= held:
            return at_medoid, True
        return (1 - held / force) * pull / pull.sum() + held / force * at_medoid, False

    def _length(self, coefficients: np.ndarray) -> float:
        return max(float(coefficients @ self.products @ coefficients), 0.0) ** 0.5
