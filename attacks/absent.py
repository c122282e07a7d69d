import math

import numpy as np
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack


@ATTACKS.register("absent")
class Absent(Attack):
    r"""Sends nothing usable, so that screening leaves the honest clients alone with the rule.

    $$
    x = (\text{NaN}, \dots, \text{NaN})
    $$

    Under the Mean this gives an audit's ceiling. This attack is Hedgerow's own.

    Examples:
        >>> import torch
        >>> Absent().on_update(update := torch.ones(2), np.random.default_rng(0))
        >>> update
        tensor([nan, nan])
    """

    @property
    def trains(self) -> bool:
        return False

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        update.fill_(math.nan)
