"""Sites whose training code has a mistake."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.attacks.remembering import WithMemory
from hedgerow.attacks.work import AttackWork


@ATTACKS.register("wrong-rate")
class WrongRate(Attack):
    r"""A site that trains with another learning rate than the one that it is sent.

    $$
    \eta \mapsto \text{factor} \cdot \eta
    $$

    Under FedSGD, its gradient is multiplied by `factor`. This fault is Hedgerow's own.

    Examples:
        >>> from types import SimpleNamespace
        >>> WrongRate().train(SimpleNamespace(rate=0.5, train=dict))
        {'rate': 5.0}
    """

    factor: PositiveFloat = 10.0

    def train(self, work: AttackWork) -> Tensor:
        return work.train(rate=self.factor * work.rate)


@ATTACKS.register("stale-model")
class StaleModel(WithMemory):
    r"""A site that loads the server's model only once in `every` rounds, and sends weights trained from that copy.

    With $w$ the server's model, $w'$ the copy and $\Delta$ the update that training on the copy gives, it sends

    $$
    x = w' + \Delta - w.
    $$

    Under FedSGD, it sends the gradient that has that effect. This fault is Hedgerow's own.

    Examples:
        >>> site = StaleModel(every=2)
        >>> [site.copy_in(number, torch.tensor(10.0 * number)).item() for number in range(1, 6)]
        [10.0, 10.0, 30.0, 30.0, 50.0]
    """

    every: PositiveInt = 10

    def copy_in(self, round_number: int, weights: Tensor) -> Tensor:
        """The model that the site has in this round, in which the server sent `weights`."""
        if not self._memory or round_number >= self._memory["round"] + self.every:
            self.restore({"round": torch.tensor(round_number), "weights": weights})
        return self._memory["weights"].to(weights)

    def train(self, work: AttackWork) -> Tensor:
        old, model = self.copy_in(work.round, work.weights), work.model()
        work.layout.load_into(model, old)
        return work.train(weights=old) + work.update_of(model)
