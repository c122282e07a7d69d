import torch
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.columns import blocks
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.rule import RULES, Aggregate, Rule


@RULES.register("robust-learning-rate")
class RobustLearningRate(Rule):
    r"""The mean, reversed in each coordinate on whose sign too few clients agree.

    $$\eta_j \, \frac{1}{n} \sum_k x_{kj}, \qquad
    \eta_j = \begin{cases} 1 & \text{if } \big|\sum_k \operatorname{sign} x_{kj}\big| \ge \theta \\
    -1 & \text{otherwise} \end{cases}$$

    It is meant to undo backdoors. It does not bound an update's length, so put `arc` or `clipping` before it if that
    matters. It judges coordinates and not clients, so every client has equal trust.

    The authors tune `theta` for each task, as in 4 of 10 clients or 8 of 40. Here it is f + 1 unless it is given: the
    least that the attackers cannot reach alone. The authors' optional noise is left out.

    Paper: Ozdayi, Kantarcioglu and Gel, "Defending against Backdoors in Federated Learning with Robust Learning Rate",
    AAAI 2021.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[1.0, 1.0], [2.0, -1.0], [3.0, 9.0]])
        >>> make_rule("robust-learning-rate:theta=2")(updates)
        tensor([ 2., -3.])
    """

    mechanisms = ("mean", "sign statistics")
    robust = False
    compares_pairs = False

    theta: PositiveInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.f is None and self.theta is None:
            raise InputError(f"{self.name} needs f or theta, as in {self.name}:f=5 or {self.name}:theta=6")
        vars(self)["needs_f"] = self.theta is None

    def fewest_clients(self, f: int) -> int:
        return max(2 * f + 1, self.theta or 0)

    def reduce(self, updates: Tensor) -> Aggregate:
        mean, trust = Mean().reduce(updates)
        votes = torch.cat([updates[:, columns].sign().sum(dim=0) for columns in blocks(updates)])
        return Aggregate(mean.where(votes.abs() >= (self.theta or (self.f or 0) + 1), -mean), trust)
