import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from hedgerow.numerics.geometry import central_gram, squared_distances
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.state import State


@RULES.register("monna")
class MoNNA(Rule):
    r"""The mean of the n - f updates nearest to one update, the pivot.

    $$\frac{1}{n - f} \sum_{k \in N(p)} x_k$$

    Here $N(p)$ holds the n - f updates nearest to the pivot $x_p$, itself included. The paper's method also has
    momentum at each client, which `momentum+monna` adds.

    The paper has no server: each honest peer is its own pivot. ByzFL takes the first row, and so must trust its sender.
    Here `client` names a trusted client by its id, so that `client=0` gives ByzFL's result. If none is named, or it
    has not replied, the pivot is the update whose n - f nearest lie in the smallest ball around it. That choice is
    Hedgerow's own: given a server, the authors' code takes another rule's result as the pivot.

    Paper: Farhadkhani, Guerraoui, Gupta, Hoang, Pinot and Stephan, "Robust Collaborative Learning with Linear Gradient
    Overhead", ICML 2023.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[100.0], [1.0], [2.0], [3.0], [6.0]])
        >>> make_rule("monna", f=1)(updates)
        tensor([3.])
        >>> make_rule("monna:client=0", f=1)(updates)
        tensor([27.7500])
    """

    mechanisms = ("mean", "Euclidean distance")
    geometric = True
    needs_f = True

    client: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["follows_clients"] = self.client is not None

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        n, distances = len(updates), squared_distances(central_gram(updates))
        count = n - (self.f or 0)
        if self.client is not None and self.client in context.ids:
            pivot = context.ids.index(self.client)
        else:
            pivot = np.sort(distances, axis=1)[:, count - 1].argmin()
        nearest = np.argsort(distances[pivot], kind="stable")[:count]
        return Step(*Aggregate.mean_of(updates, np.bincount(nearest, minlength=n)), state)
