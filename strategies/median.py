from torch import Tensor

from hedgerow.numerics.order_statistics import middle_mean, middle_share
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("median")
class Median(Rule):
    r"""The median of each coordinate.

    $$z_j = \operatorname{median}(x_{1j}, \dots, x_{nj})$$

    For an even n, it is the mean of the two middle values.

    Paper: Yin, Chen, Ramchandran and Bartlett, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical
    Rates", ICML 2018.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[1.0, 50.0], [2.0, 10.0], [3.0, 20.0], [7.0, 30.0], [100.0, -100.0]])
        >>> make_rule("median")(updates)
        tensor([ 3., 20.])
    """

    mechanisms = ("median",)
    compares_pairs = False

    def reduce(self, updates: Tensor) -> Aggregate:
        trim = (len(updates) - 1) // 2
        return Aggregate(middle_mean(updates, trim), middle_share(updates, trim))
