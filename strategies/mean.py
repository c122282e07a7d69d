import numpy as np
from torch import Tensor

from hedgerow.numerics.columns import require_finite
from hedgerow.numerics.geometry import combine
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("mean")
class Mean(Rule):
    r"""The plain average. Not robust: one client can move it anywhere.

    $$\frac{1}{n} \sum_k x_k$$

    It is the step of FedAvg and FedSGD, and the yardstick for what a defence costs when nobody attacks.

    Paper: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, "Communication-Efficient Learning of Deep Networks from
    Decentralized Data", AISTATS 2017.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> make_rule("mean")(torch.tensor([[1.0], [2.0], [3.0], [6.0], [100.0]]))
        tensor([22.4000])
    """

    mechanisms = ("mean",)
    compares_pairs = False
    geometric = True
    linear = True
    robust = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.linear = vars(cls).get("linear", False)
        cls.robust = vars(cls).get("robust", not cls.linear)

    def fewest_clients(self, f: int) -> int:
        return 1

    def reduce(self, updates: Tensor) -> Aggregate:
        equal = np.full(len(updates), 1 / len(updates))
        mean = combine(updates, equal)
        require_finite(mean)
        return Aggregate(mean, equal)
