"""Pre-aggregators that shorten long updates."""

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.numerics.geometry import clip_rows, clipping_factors, row_norms
from hedgerow.strategies.chain import PreAggregator, Prepared
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Step
from hedgerow.strategies.state import State


class _Shortening(PreAggregator):
    mechanisms = ("clipping",)
    compares_pairs = False
    geometric = True
    clips = True

    def _radius(self, lengths: np.ndarray) -> float:
        raise NotImplementedError

    def prepare(self, updates: Tensor) -> Prepared:
        return Prepared(clip_rows(updates, self._radius))

    @property
    def _averages_directly(self) -> bool:
        # A subclass may prepare other rows.
        return type(self) in (Clipping, ARC)

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        if not self._averages_directly:
            return super().take_step(updates, context, state)
        lengths = row_norms(updates)
        factors = clipping_factors(lengths, self._radius(lengths))
        return Step(*Aggregate.mean_of(updates, np.ones(len(updates)), factors), state)


@RULES.register("clipping")
class Clipping(_Shortening):
    r"""Pre-aggregator: shortens each update to at most length tau.

    $$y_k = x_k \min\Big(1, \frac{\tau}{\|x_k\|}\Big)$$

    `tau` is a length, so a good value depends on the model and the algorithm. `arc` finds one each round. The
    default is ByzFL's. The authors' code can also add Gaussian noise after clipping, which is left out here.

    Paper: Sun, Kairouz, Suresh and McMahan, "Can You Really Backdoor Federated Learning?", arXiv 2019.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("clipping:tau=5").prepare(torch.tensor([[1.0, 2.0], [30.0, 40.0]])).rows
        tensor([[1., 2.],
                [3., 4.]])
    """

    tau: PositiveFloat = 2.0

    def fewest_clients(self, f: int) -> int:
        return 1

    def _radius(self, lengths: np.ndarray) -> float:
        return self.tau

    def clipping_radius_for(self, lengths: np.ndarray) -> float:
        return self.tau

    def prepare(self, updates: Tensor) -> Prepared:
        # A radius that is known in advance saves a pass.
        return Prepared(clip_rows(updates, self.tau))


@RULES.register("arc")
class ARC(_Shortening):
    r"""Pre-aggregator: adaptive robust clipping, which shortens the k longest updates to the length of the next.

    $$y_i = x_i \min\Big(1, \frac{\tau}{\|x_i\|}\Big), \qquad k = \Big\lfloor \frac{2f}{n} (n - f) \Big\rfloor$$

    Here $\tau$ is the (k + 1)-th largest length. It has nothing to tune beyond f.

    Paper: Allouah, Guerraoui, Gupta, Jellouli, Rizk and Stephan, "The Vital Role of Gradient Clipping in
    Byzantine-Resilient Distributed Learning", arXiv 2024.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("arc", f=1).prepare(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]])).rows.flatten()
        tensor([1., 2., 3., 6., 6.])
    """

    needs_f = True

    def _radius(self, lengths: np.ndarray) -> float:
        return arc_radius(lengths, self.f or 0)

    def clipping_radius_for(self, lengths: np.ndarray) -> float:
        # Attackers who send the radius are among the longest.
        return self._radius(np.append(lengths, np.full(self.f or 0, lengths.max())))


def arc_radius(lengths: np.ndarray, f: int) -> float:
    n = len(lengths)
    return float(np.sort(lengths)[-1 - 2 * f * (n - f) // n])
