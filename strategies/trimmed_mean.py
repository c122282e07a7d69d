from torch import Tensor

from hedgerow.numerics.order_statistics import middle_mean, middle_share
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("trimmed-mean")
class TrimmedMean(Rule):
    r"""The mean of each coordinate without its f largest and f smallest values.

    $$z_j = \frac{1}{n - 2f} \sum_{k = f + 1}^{n - f} x_{(k)j}$$

    Here $x_{(k)j}$ is the k-th smallest value of coordinate j. The paper's trimmed fraction $\beta$ is f / n.

    Paper: Yin, Chen, Ramchandran and Bartlett, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical
    Rates", ICML 2018.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[1.0, 50.0], [2.0, 10.0], [3.0, 20.0], [7.0, 30.0], [100.0, -100.0]])
        >>> make_rule("trimmed-mean", f=1)(updates)
        tensor([ 4., 20.])
    """

    mechanisms = ("mean",)
    compares_pairs = False
    needs_f = True

    def reduce(self, updates: Tensor) -> Aggregate:
        trim = self.f or 0
        return Aggregate(middle_mean(updates, trim), middle_share(updates, trim))
