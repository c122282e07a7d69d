"""A rule of your own: hedgerow run --plugin examples/new_rule.py --strategy shortest"""

import numpy as np
from torch import Tensor

from hedgerow.strategies import RULES, Aggregate, Rule


@RULES.register("shortest")
class Shortest(Rule):
    """The mean of the updates without the f longest."""

    needs_f = True

    def reduce(self, updates: Tensor) -> Aggregate:
        kept = updates.double().norm(dim=1).argsort()[: len(updates) - self.f]
        trust = np.bincount(kept.cpu().numpy(), minlength=len(updates)) / len(kept)
        return Aggregate(updates[kept].mean(dim=0), trust)
