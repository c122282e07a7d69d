"""A site that turns, for rehearsing a recovery: hedgerow client --plugin turncoat.py --attack turncoat"""

import numpy as np
from torch import Tensor

from hedgerow.attacks import ATTACKS, Attack


@ATTACKS.register("turncoat")
class Turncoat(Attack):
    """After some honest rounds, sends a large multiple of the opposite of its update."""

    after: int = 20

    def attacks_in(self, round_number: int) -> bool:
        return round_number > self.after

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        update.mul_(-50)
