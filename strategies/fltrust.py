from torch import Tensor

from hedgerow.numerics.geometry import norms_and_products, quotient
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Step
from hedgerow.strategies.state import State
from hedgerow.strategies.trusting import Trusting


@RULES.register("fltrust")
class FLTrust(Trusting):
    r"""Weights each update by how far it agrees with the server's own, and gives it that update's length.

    $$\frac{1}{\sum_k t_k} \sum_k t_k \frac{\|g\|}{\|x_k\|} x_k, \qquad t_k = \max\big(0, \cos(x_k, g)\big)$$

    In a run, the server trains on `samples` rows of the training set to get its own update $g$. On a bare matrix, set
    `reference` to $g$ before each call. If no update agrees with it, the result is zero.

    Paper: Cao, Fang, Liu and Gong, "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping", NDSS 2021.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> rule = make_rule("fltrust")
        >>> rule.reference = torch.tensor([5.0, 0.0])
        >>> rule(torch.tensor([[30.0, 40.0], [-9.0, 1.0]]))
        tensor([3., 4.])
    """

    mechanisms = ("mean", "cosine similarity", "server data")

    def fewest_clients(self, f: int) -> int:
        return 1

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        own = self.reference_for(updates, context)
        lengths, products = norms_and_products(updates, own)
        # t_k, times the |g| that all share.
        agreement = quotient(products, lengths).clip(0)
        return Step(*Aggregate.mean_of(updates, agreement, quotient(own.norm().cpu().numpy(), lengths)), state)
