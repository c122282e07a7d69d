"""Carrying an update from the round that asked for it to the round that counts it."""

from typing import NamedTuple

import torch
from torch import Tensor

from hedgerow.numerics.order_statistics import middle_mean


class Bearing(NamedTuple):
    """Where a round's updates lie. Both are medians, so a minority keeps neither outside the honest range."""

    centre: Tensor
    spread: float
    """The usual distance from the centre."""

    @classmethod
    def of(cls, rows: Tensor) -> "Bearing":
        centre = middle_mean(rows, (len(rows) - 1) // 2)
        distances = torch.stack([torch.dist(row, centre) for row in rows])
        return cls(centre, float(distances.median()))

    def carried(self, deviation: Tensor, spread: float) -> Tensor:
        """The update of this round that stands out as `deviation` did among updates with that spread.

        What an old update shares with its own round has been learnt since, and would look like dissent now. How it
        differed is its client's own, such as a class that nobody else holds.
        """
        return torch.add(self.centre, deviation, alpha=self.spread / spread if spread > self.spread else 1)
