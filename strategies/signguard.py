import math
from importlib.util import find_spec
from statistics import median_low
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.geometry import clipping_factors, row_norms
from hedgerow.numerics.mean_shift import largest_cluster, largest_cluster_from_grid
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed, next_draw, some_columns
from hedgerow.strategies.state import State


@RULES.register("signguard")
class SignGuard(Rule):
    r"""The clipped mean of the updates whose length and whose shares of signs are both ordinary.

    $$\frac{1}{|S|} \sum_{k \in S} x_k \min\Big(1, \frac{M}{\|x_k\|}\Big), \qquad M = \operatorname{median}_k \|x_k\|$$

    An update is in $S$ if it passes two tests. Its length must lie within `lower` to `upper` times $M$. Its shares of
    positive, zero and negative values, in a random `fraction` of the coordinates, must fall in the largest cluster that
    mean shift finds. If no update passes both, the result is zero.

    By default the coordinates are scattered over the whole model, and mean shift starts from every update.
    `authors_code=true` follows the authors' code in place of that: it takes one run of neighbouring coordinates, starts
    mean shift from a grid with a bandwidth from at most 50 updates, excludes the bounds themselves, and clips to the
    lower median. The paper's variants SignGuard-Sim and SignGuard-Dist are not included.

    Paper: Xu, Huang, Song and Lan, "Byzantine-robust Federated Learning through Collaborative Malicious Gradient
    Filtering", ICDCS 2022.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[3.0, 4.0], [4.0, 3.0], [-3.0, -4.0], [30.0, 40.0]])
        >>> make_rule("signguard:fraction=1")(updates)
        tensor([3.5000, 3.5000])
    """

    mechanisms = ("mean", "clipping", "sign statistics")

    seed: Seed = 0
    lower: Annotated[float, Field(ge=0, le=1)] = 0.1
    upper: Annotated[float, Field(ge=1)] = 3.0
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    authors_code: bool = False

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        # Only ties need scikit-learn, so without this check a run could fail late.
        if not find_spec("sklearn"):
            raise InputError("signguard needs scikit-learn; install Hedgerow with its `fast` extra")
        random, state = next_draw(self, state)
        lengths = row_norms(updates)
        radius = median = float(np.median(lengths))
        if self.authors_code:
            kept = (self.lower * median < lengths) & (lengths < self.upper * median)
            kept &= self._usual_in_a_run(updates, random)
            radius = median_low(lengths.tolist())
        else:
            kept = (self.lower * median <= lengths) & (lengths <= self.upper * median) & self._usual(updates, random)
        return Step(*Aggregate.mean_of(updates, kept, clipping_factors(lengths, radius)), state)

    def _usual(self, updates: Tensor, random: np.random.Generator) -> np.ndarray:
        counts = _sign_counts(some_columns(updates, math.ceil(self.fraction * updates.shape[1]), random))
        return largest_cluster(counts / counts.max(axis=0).clip(1))

    def _usual_in_a_run(self, updates: Tensor, random: np.random.Generator) -> np.ndarray:
        width = max(int(self.fraction * updates.shape[1]), 1)
        start = int(random.integers(max(updates.shape[1] - width, 1)))
        counts = _sign_counts(updates[:, start : start + width])
        return largest_cluster_from_grid(counts / counts.max(axis=0).clip(1))


def _sign_counts(rows: Tensor) -> np.ndarray:
    """How many of each row's values are positive, zero and negative."""
    signs = rows.sign()
    balance, nonzero = (part.sum(dim=1, dtype=torch.float64).cpu().numpy() for part in (signs, signs.abs()))
    return np.stack([(nonzero + balance) / 2, rows.shape[1] - nonzero, (nonzero - balance) / 2], axis=1)
