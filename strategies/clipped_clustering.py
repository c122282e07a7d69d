import math
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.numerics.geometry import clipping_factors, gram, norms
from hedgerow.numerics.running_median import RunningMedian
from hedgerow.strategies.clustering import Clustering, larger_cluster
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.state import State


@RULES.register("clipped-clustering")
class ClippedClustering(Clustering):
    r"""Clustering, after clipping each update to the median of all norms seen so far.

    $$\frac{1}{|C|} \sum_{k \in C} x_k \min\Big(1, \frac{\tau}{\|x_k\|}\Big)$$

    $C$ is the cluster that `clustering` keeps, and $\tau$ is the median length of every update of this and earlier
    rounds. `max_tau` caps it. The paper has no cap, and its authors' code used 2.

    Paper: Li, Ngai and Voigt, "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning",
    IEEE Transactions on Big Data 2023.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("clipped-clustering")(torch.tensor([[3.0, 4.0], [40.0, 30.0], [-3.0, -4.0]]))
        tensor([3.5000, 3.5000])
    """

    mechanisms = ("mean", "cosine similarity", "clipping")
    robust = True

    max_tau: PositiveFloat | None = None

    # Not Clustering's formula, but the step below.
    reduce = Rule.reduce

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        products = gram(updates)
        lengths = norms(products)
        clipping = clipping_factors(lengths, self._tau(lengths, state))
        # Clipping turns no update, so the clusters are those of the unclipped ones.
        result = Aggregate.mean_of(updates, larger_cluster(products, self.linkage), clipping)
        return Step(*result, {"history": _history(state).plus(lengths)})

    def clipping_radius_for(self, lengths: np.ndarray) -> float:
        return self._tau(lengths, self._rule_state)

    def _tau(self, lengths: np.ndarray, state: State) -> float:
        return min(_history(state).median_with(lengths.tolist()), self.max_tau or math.inf)

    def state(self) -> dict[str, Tensor]:
        return {"norms": torch.tensor(_history(self._rule_state).values(), dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.adopt_state({"history": RunningMedian().plus(state["norms"].cpu().numpy())})


def _history(state: State) -> RunningMedian:
    return state.get("history", RunningMedian())
