from statistics import median_low
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.geometry import clipping_factors, quotient, row_norms
from hedgerow.numerics.sparse import magnitude_floors, sparse_combination, sparse_statistics
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Rule, Step
from hedgerow.strategies.state import State


@RULES.register("lasa")
class LASA(Rule):
    r"""Zeroes each update's smallest values, then in each layer averages those of ordinary length and balance of signs.

    $$\frac{1}{|S_l|} \sum_{k \in S_l} \hat x_k^l, \qquad
    S_l = \big\{ k : |z(\|\hat x^l\|)_k| \le \lambda_m, \; |z(\rho^l)_k| \le \lambda_d \big\},$$

    $$z(v)_k = \frac{v_k - \operatorname{median} v}{\operatorname{std} v}$$

    $\hat x_k^l$ is layer $l$ of update k, once the fraction `sparsity` of the whole update that is smallest in
    magnitude has been zeroed. $\rho_k^l$ is the share of its other values that are positive. $\lambda_m$ is `magnitude`
    and $\lambda_d$ is `direction`. Each of the model's tensors is a layer, and a bare matrix is one layer. A client's
    trust is its share of each layer, weighted by the layers' sizes.

    As in the authors' code, updates are first clipped to the lower median of their lengths (`clip=false` turns this
    off), and a layer in which nobody passes averages everybody. Unlike that code, biases are sparsified too, values
    that tie with the smallest kept one stay, and a layer that is all zero has $\rho = 1/2$.

    Paper: Xu, Zhang and Hu, "Achieving Byzantine-Resilient Federated Learning via Layer-Adaptive Sparsified Model
    Aggregation", WACV 2025.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[3.0, 4.0, 1.0], [4.0, 3.0, 1.0], [-3.0, -4.0, 1.0]])
        >>> make_rule("lasa:sparsity=0.4")(updates)
        tensor([3.5000, 3.5000, 0.0000])
    """

    mechanisms = ("mean", "clipping", "sign statistics", "sparsification")
    compares_pairs = False
    robust_once_clipped = True

    sparsity: Annotated[float, Field(ge=0, lt=1)] = 0.3
    magnitude: PositiveFloat = 1.0
    direction: PositiveFloat = 1.0
    clip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["robust"] = self.clip

    def clipping_radius_for(self, lengths: np.ndarray) -> float | None:
        return median_low(lengths.tolist()) if self.clip else None

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        updates, width = updates.contiguous(), updates.shape[1]
        layers = [layer for layer in context.layers.values() if layer.stop > layer.start] or [slice(0, width)]
        sizes = np.array([layer.stop - layer.start for layer in layers])
        if sizes.sum() != width:
            raise InputError(f"{self.name} was given layers of {sizes.sum()} values in all, for updates of {width}")
        radius = self.clipping_radius_for(lengths := row_norms(updates))
        scales = clipping_factors(lengths, np.inf if radius is None else radius)
        floors = magnitude_floors(updates, int(self.sparsity * width))
        # Each has a row for each layer and a column for each client.
        squares, positive, negative = (
            torch.stack([sparse_statistics(updates, floors, layer) for layer in layers], dim=1).cpu().numpy()
        )
        kept = ordinary(np.sqrt(squares) * scales, self.magnitude)
        kept &= ordinary(quotient(positive - negative, positive + negative), self.direction)
        kept[~kept.any(axis=1)] = True
        shares, update = kept / kept.sum(axis=1, keepdims=True), updates.new_empty(width)
        for layer, coefficients in zip(layers, torch.from_numpy(shares * scales).to(updates.device), strict=True):
            sparse_combination(updates, floors, layer, coefficients, update)
        return Step(update, sizes @ shares / width, state)


def ordinary(values: np.ndarray, deviations: float) -> np.ndarray:
    """Which values lie within so many standard deviations of their row's median, give or take rounding."""
    median = np.median(values, axis=-1, keepdims=True)
    return np.abs(values - median) <= deviations * values.std(axis=-1, keepdims=True) + 1e-12 * np.abs(median)
