from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Knowledge, Scene
from hedgerow.attacks.informed_backdoors import ModelReplacement
from hedgerow.attacks.remembering import typical_length
from hedgerow.attacks.work import AttackWork


@ATTACKS.register("constrain-and-scale")
class ConstrainAndScale(ModelReplacement):
    r"""A backdoor that is trained to stay near the server's model, and is then scaled as far as looks usual.

    With $G$ the server's model, each attacker descends on

    $$
    \alpha \, L(X) + (1 - \alpha) \, \|X - G\|.
    $$

    It scales $X - G$ as `model-replacement` does, and cuts the result to `bound` times the median length of the honest
    updates. Where clients send gradients, it takes one step, in which the penalty has no slope.

    It was checked against the authors' code, and not against the paper. That code has this loss, this scaling and a
    cut to a set length. This departs in taking that length from the round, in teaching a stamped trigger, and in using
    plain SGD for the run's own steps and rate, where theirs has momentum, a schedule and an early stop.

    Paper: Bagdasaryan, Veit, Hua, Estrin and Shmatikov, "How To Backdoor Federated Learning", AISTATS 2020.

    Checked against the authors' `ebagdasa/backdoor_federated_learning`.

    Examples:
        >>> attack, update = ConstrainAndScale(bound=2), torch.tensor([0.6, 0.8])
        >>> attack.shape(update, attack.observe(torch.eye(2), Scene(clients=3, attackers=1)))
        >>> update
        tensor([1.2000, 1.6000])
    """

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.7
    bound: PositiveFloat = 1.5

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        trained = honest[:, : scene.trained]
        sizes = {"length": torch.tensor(typical_length(trained)), "trained": torch.tensor(trained.shape[1])}
        return super().observe(honest, scene) | sizes

    def shape(self, update: Tensor, knowledge: Knowledge) -> None:
        trained, longest = update[: int(knowledge["trained"])], self.bound * float(knowledge["length"])
        trained.mul_((longest / trained.norm().clamp(min=1e-30)).clamp(max=float(knowledge["factor"])))

    def train(self, work: AttackWork) -> Tensor:
        model, sent = work.model(), work.weights[: work.layout.trained]
        weights = [model.get_parameter(key) for key in work.layout.layers]
        for inputs, labels in work.batches():
            distance = (torch.cat([weight.flatten() for weight in weights]) - sent).norm()
            loss = self.alpha * work.loss(model(inputs), labels) + (1 - self.alpha) * distance
            with torch.no_grad():
                for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                    weight.sub_(gradient, alpha=work.rate)
        self.shape(update := work.update_of(model), work.knowledge)
        return update
