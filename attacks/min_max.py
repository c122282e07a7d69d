"""Attacks that need not know the rule: they stay within the honest updates' own distances."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.shifted import ShiftedMean, spread
from hedgerow.numerics.geometry import gram, squared_distances


class WithinHonestDistances(ShiftedMean):
    """The honest mean plus a multiple of the standard deviation, of minus the mean or of minus its sign."""

    needs_others = True

    along: Literal["std", "mean", "sign", "minus-std"] = "std"

    def direction(self, honest: Tensor, mean: Tensor) -> Tensor:
        if self.along in ("mean", "sign"):
            return -mean if self.along == "mean" else -mean.sign()
        return spread(honest, mean) if self.along == "std" else -spread(honest, mean)

    def shift(self, honest: Tensor, direction: Tensor, scene: Scene) -> float:
        products = gram(torch.cat([honest - honest.mean(dim=0), direction[None]]))
        return self.gamma(products[:-1, :-1], products[-1, :-1], products[-1, -1]) if products[-1, -1] else 0

    def gamma(self, products: np.ndarray, along: np.ndarray, square: float) -> float:
        """From the inner products of the offsets x_k - mean with each other and with p, and of p with itself."""
        raise NotImplementedError


@ATTACKS.register("min-max")
class MinMax(WithinHonestDistances):
    r"""Goes as far from the mean as leaves no honest update further off than two honest ones are apart.

    It sends $x = \mu + \gamma p$, with the largest $\gamma$ for which

    $$
    \max_i \|x - x_i\| \le \max_{i, j} \|x_i - x_j\|.
    $$

    `along` chooses $p$: the standard deviation, minus the mean, or minus the mean's sign.

    It was checked against the authors' code, and not against the paper. They subtract the deviation from gradients; an
    update has the opposite sign, so here it is added, and `minus-std` subtracts it. It departs in solving for $\gamma$
    exactly, where they search among values below 20.

    Paper: Shejwalkar and Houmansadr, "Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses for
    Federated Learning", NDSS 2021.

    Checked against the authors' `vrt1shjwlkr/NDSS21-Model-Poisoning`.

    Examples:
        >>> MinMax().against([[0.0], [1.0], [5.0]])
        tensor([5.])
    """

    def gamma(self, products: np.ndarray, along: np.ndarray, square: float) -> float:
        # Each distance is a quadratic in gamma, so gamma is the least of their larger roots.
        slack = (squared_distances(products).max() - products.diagonal()).clip(0)
        return float((along + np.sqrt(along**2 + square * slack)).min() / square)


@ATTACKS.register("min-sum")
class MinSum(WithinHonestDistances):
    r"""Goes as far from the mean as keeps its summed squared distances within those of an honest update.

    It sends $x = \mu + \gamma p$, with $p$ as in `min-max` and the largest $\gamma$ for which

    $$
    \sum_i \|x - x_i\|^2 \le \max_i \sum_j \|x_i - x_j\|^2.
    $$

    That sum grows only with the distance from the mean, so the attackers go as far out as the furthest honest update.

    It was checked against the authors' code, and not against the paper. The default departs from that code, which uses
    the least honest sum in place of the greatest, and so goes only as far out as the nearest honest update;
    `bound=least` does the same. It also solves for $\gamma$ exactly, where they search among values below 20.

    Paper: Shejwalkar and Houmansadr, "Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses for
    Federated Learning", NDSS 2021.

    Checked against the authors' `vrt1shjwlkr/NDSS21-Model-Poisoning`. `bound=least` comes nearer to that code.

    Examples:
        >>> honest = [[0.0], [1.0], [5.0]]
        >>> MinSum().against(honest), MinSum(bound="least").against(honest)
        (tensor([5.]), tensor([3.]))
    """

    bound: Literal["greatest", "least"] = "greatest"

    def gamma(self, products: np.ndarray, along: np.ndarray, square: float) -> float:
        return float(np.sqrt((max if self.bound == "greatest" else min)(products.diagonal()) / square))
