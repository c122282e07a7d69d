"""The base of attacks that move the honest mean some way in some direction."""

import math

import torch
from torch import Tensor

from hedgerow.attacks.attack import InformedAttack, Knowledge, Scene


class ShiftedMean(InformedAttack):
    def direction(self, honest: Tensor, mean: Tensor) -> Tensor:
        raise NotImplementedError

    def shift(self, honest: Tensor, direction: Tensor, scene: Scene) -> float:
        """The multiple of `direction` to add."""
        raise NotImplementedError

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        mean = honest.mean(dim=0)
        direction = self.direction(honest, mean)
        # A diverged model's updates can overflow here; what is then forged is screened out.
        shift = self.shift(honest, direction, scene) if (mean + direction).isfinite().all() else math.nan
        return {"mean": mean, "direction": direction, "shift": torch.tensor(shift, dtype=torch.float64)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return knowledge["mean"] + float(knowledge["shift"]) * knowledge["direction"]


def spread(honest: Tensor, mean: Tensor) -> Tensor:
    """Each coordinate's sample standard deviation."""
    # Row by row: several times faster than torch.std, with no copy of the matrix.
    squares = torch.zeros_like(mean)
    for row in honest:
        deviation = row - mean
        squares.addcmul_(deviation, deviation)
    return squares.div_(max(len(honest) - 1, 1)).sqrt_()
