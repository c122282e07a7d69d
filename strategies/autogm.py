from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, combine, distances_to
from hedgerow.strategies.geomed import GeoMed, MedianSolver
from hedgerow.strategies.rule import RULES, Aggregate


@RULES.register("autogm")
class AutoGM(GeoMed):
    r"""A geometric median that also learns a weight for each update, and gives far ones none.

    $$\arg\min_z \min_a \sum_k a_k \|z - x_k\| + \frac{\lambda}{2} \|a\|^2, \qquad a_k \ge 0, \quad \sum_k a_k = 1$$

    It starts from equal weights and solves for $z$ and $a$ in turn, at most `alternations` times. `lambda` is a
    distance, so a good value depends on the updates' scale. In Python it is spelt `lambda_`.

    Paper: Li, Ngai and Voigt, "Byzantine-Robust Aggregation in Federated Learning Empowered Industrial IoT", IEEE
    Transactions on Industrial Informatics 2023.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("autogm:lambda=20")(torch.tensor([[1.0], [2.0], [3.0], [100.0], [200.0]]))
        tensor([2.])
    """

    lambda_: PositiveFloat = 2.0
    alternations: Annotated[int, Field(ge=1, le=10_000)] = 100

    def reduce(self, updates: Tensor) -> Aggregate:
        products = central_gram(updates)
        solver = MedianSolver(products, self.iterations, self.tolerance)
        weights = np.full(len(updates), 1 / len(updates))
        coefficients = solver.solve(weights)
        for _ in range(self.alternations):
            previous, weights = weights, self._best_weights(distances_to(products, coefficients))
            if np.abs(weights - previous).sum() <= 10 * self.tolerance:
                break
            coefficients = solver.solve(weights)
        return Aggregate(combine(updates, coefficients), coefficients)

    def _best_weights(self, distances: np.ndarray) -> np.ndarray:
        """a_k = max(level - distance_k, 0) / lambda, at the level where they sum to one."""
        costs = (distances - distances.min()) / self.lambda_
        level = ((1 + np.sort(costs).cumsum()) / np.arange(1, len(costs) + 1)).min()
        return np.maximum(level - costs, 0)
