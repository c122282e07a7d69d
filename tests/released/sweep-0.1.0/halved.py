"""The plugin of the stored sweep. Hedgerow 0.1.0 ran `KILL=1 hedgerow sweep grid.toml --out swept` in this folder."""

import itertools
import os
import signal

import numpy as np

from hedgerow.strategies import RULES, Aggregate, Rule

rounds = itertools.count(1)


@RULES.register("halved")
class Halved(Rule):
    def reduce(self, updates):
        if next(rounds) == 3 and "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return Aggregate(updates.mean(0) / 2, np.full(len(updates), 1 / len(updates)))
