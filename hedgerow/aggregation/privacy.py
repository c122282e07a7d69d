"""Local differential privacy: the Gaussian mechanism on a client's whole update, as a stage."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError

from .stages import Stage, StageContext

_BLOCK = 2**20


class Privacy(Stage):
    """Shortens each update to at most `clip`, and adds noise of deviation `noise * clip` to each value.

    No spec names it. Only the privacy settings switch it on, so that it comes first and its cost is accounted for.
    """

    clip: float
    noise: float

    def __post_init__(self) -> None:
        if not (0 < self.clip < math.inf and 0 < self.noise < math.inf):
            raise InputError(
                f"privacy needs both a positive clip and a positive noise, not {self.clip:g} and {self.noise:g}"
            )

    def on_update(self, update: Tensor, context: StageContext | None = None) -> None:
        """An update that is not finite counts as zero, since a failure would itself say something about the data."""
        length = float(torch.linalg.vector_norm(update, dtype=torch.float64))
        if not math.isfinite(length):
            update.zero_()
        factor = self.clip / length if self.clip < length < math.inf else 1.0
        for block in update.split(_BLOCK):
            block.copy_(
                block.double() * factor + _secret_normal(len(block)).to(block.device) * (self.noise * self.clip)
            )


def _secret_normal(count: int) -> Tensor:
    """Every bit comes from the operating system: whoever could predict the noise could subtract it."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
