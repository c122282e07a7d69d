from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, squared_distances
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("krum")
class Krum(Rule):
    r"""The one update closest to its n - f - 2 nearest neighbours.

    $$x_i, \qquad i = \arg\min_i \sum_{j \in N(i)} \|x_i - x_j\|^p$$

    Here $N(i)$ holds the n - f - 2 other updates nearest to $x_i$, and $p$ is `power`. The paper has power 2, and the
    code of the study that Hedgerow reproduces used 4. Of updates with equal scores, the one with the lowest id wins.

    Paper: Blanchard, El Mhamdi, Guerraoui and Stainer, "Machine Learning with Adversaries: Byzantine Tolerant Gradient
    Descent", NeurIPS 2017.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("krum", f=1)(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([2.])
    """

    mechanisms = ("Euclidean distance",)
    needs_f = True
    geometric = True

    power: Annotated[float, Field(gt=0, le=6)] = 2.0

    def fewest_clients(self, f: int) -> int:
        return 2 * f + 3

    def reduce(self, updates: Tensor) -> Aggregate:
        chosen = int(np.argmin(krum_scores(squared_distances(central_gram(updates)) ** (self.power / 2), self.f or 0)))
        return Aggregate(updates[chosen].clone(), (np.arange(len(updates)) == chosen).astype(float))


def krum_scores(distances: np.ndarray, f: int) -> np.ndarray:
    """Each update's summed distance to its n - f - 2 nearest neighbours, or at least to one."""
    # Column 0 is each update's distance to itself.
    return np.sort(distances, axis=1)[:, 1 : max(len(distances) - f - 1, 2)].sum(axis=1)
