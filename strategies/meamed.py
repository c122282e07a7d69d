from torch import Tensor

from hedgerow.numerics.order_statistics import mean_near_median, share_near_median
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("meamed")
class MeaMed(Rule):
    r"""The mean of the n - f values nearest to the median, in each coordinate.

    $$z_j = \frac{1}{n - f} \sum_{k \in M_j} x_{kj}$$

    $M_j$ holds the n - f updates whose coordinate j is nearest to that coordinate's median. Of two values that are
    equally near, the lower counts.

    Paper: Xie, Koyejo and Gupta, "Generalized Byzantine-tolerant SGD", arXiv 2018.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[1.0, 50.0], [2.0, 10.0], [3.0, 20.0], [7.0, 30.0], [100.0, -100.0]])
        >>> make_rule("meamed", f=1)(updates)
        tensor([ 3.2500, 27.5000])
    """

    mechanisms = ("mean", "median")
    compares_pairs = False
    needs_f = True

    def reduce(self, updates: Tensor) -> Aggregate:
        count = len(updates) - (self.f or 0)
        return Aggregate(mean_near_median(updates, count), share_near_median(updates, count))
