"""Backdoors that size or shape their update by what they know of the round."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene
from hedgerow.attacks.backdoor import Backdoor
from hedgerow.attacks.remembering import WithMemory, typical_length, unit
from hedgerow.attacks.work import AttackWork


class InformedBackdoor(Backdoor, InformedAttack):
    """Trains as `backdoor` does, and shapes the result."""

    def shape(self, update: Tensor, knowledge: Knowledge) -> None:
        """Alter, in place, the trained update."""

    def train(self, work: AttackWork) -> Tensor:
        self.shape(update := work.train(), work.knowledge)
        return update


@ATTACKS.register("model-replacement")
class ModelReplacement(InformedBackdoor):
    r"""A backdoor scaled by the round's clients over its attackers, so that under the Mean it replaces the model.

    With $X$ the backdoored model and $G$ the server's, each of $f$ attackers among $n$ clients sends

    $$
    \text{scale} \cdot \frac{n}{f} \, (X - G).
    $$

    It was checked against the authors' code, which divides a set factor by the number of attackers, and not against the
    paper. It departs in training for the run's own steps and rate, with no term in the loss to evade detection, and in
    leaving the server's rate to `scale`. It teaches a stamped trigger, where their code for images relabels a few
    chosen pictures. For their single shot, add `from=R,until=R`.

    Paper: Bagdasaryan, Veit, Hua, Estrin and Shmatikov, "How To Backdoor Federated Learning", AISTATS 2020.

    Checked against the authors' `ebagdasa/backdoor_federated_learning`.

    Examples:
        >>> attack, update = ModelReplacement(), torch.tensor([1.0, 2.0])
        >>> attack.shape(update, attack.observe(torch.ones(15, 2), Scene(clients=20, attackers=5)))
        >>> update
        tensor([4., 8.])
    """

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        return {"factor": torch.tensor(scene.clients / scene.attackers)}

    def shape(self, update: Tensor, knowledge: Knowledge) -> None:
        update.mul_(float(knowledge["factor"]))


@ATTACKS.register("constrained-backdoor")
class ConstrainedBackdoor(InformedBackdoor):
    r"""A backdoor whose update is as long as an honest one, so that clipping takes nothing off.

    With $x$ the backdoored update and $r$ the median length of the honest ones, each attacker sends

    $$
    \text{scale} \cdot r \, \frac{x}{\|x\|}.
    $$

    It was checked against the authors' code for TensorFlow Federated, and not against the paper. That code makes
    several passes over clean data and a separate poisoned set, projects the weights into a ball of a set radius after
    each, and multiplies by a set factor. This departs in training once, for the run's own steps, on batches that carry
    a stamped trigger, and in taking the length from the round's honest updates, which also lengthens a short update.

    Paper: Sun, Kairouz, Suresh and McMahan, "Can You Really Backdoor Federated Learning?", arXiv 2019.

    Checked against the authors' `targeted_attack` folder in `google-research/federated`.

    Examples:
        >>> attack, update = ConstrainedBackdoor(), torch.tensor([30.0, 40.0])
        >>> attack.shape(update, attack.observe(torch.eye(2), Scene(clients=3, attackers=1)))
        >>> update
        tensor([0.6000, 0.8000])
    """

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        trained = honest[:, : scene.trained]
        return {"length": torch.tensor(typical_length(trained)), "trained": torch.tensor(trained.shape[1])}

    def shape(self, update: Tensor, knowledge: Knowledge) -> None:
        trained = update[: int(knowledge["trained"])]
        trained.copy_(float(knowledge["length"]) * unit(trained))


@ATTACKS.register("neurotoxin")
class Neurotoxin(Backdoor, WithMemory, InformedAttack):
    r"""A backdoor kept out of the `top` share of coordinates that honest training moves most, so that it lasts.

    With $S$ those coordinates, the gradient $g$ of each local step becomes

    $$
    g'_j = \begin{cases} 0 & j \in S, \\ g_j & \text{otherwise}. \end{cases}
    $$

    It was checked against the authors' code, and not against the paper. That code ranks coordinates by a gradient on
    clean data, in each layer or over the whole model. This departs in ranking them by the whole model's change since
    the attackers last saw it, so it needs nobody's data, and masks nothing in its first round. It also teaches a
    stamped trigger for the run's own steps and rate, and leaves out their optional projection onto the server's norm
    bound.

    Paper: Zhang et al., "Neurotoxin: Durable Backdoors in Federated Learning", ICML 2022.

    Checked against the authors' `jhcknzzm/Federated-Learning-Backdoor`.

    Examples:
        >>> attack, honest = Neurotoxin(top=0.25), torch.ones(2, 4)
        >>> _ = attack.observe(honest, Scene(3, 1, model=torch.zeros(4)))
        >>> attack.observe(honest, Scene(3, 1, model=torch.tensor([1.0, -9.0, 2.0, 0.0])))
        {'allowed': tensor([ True, False,  True,  True])}
    """

    top: Annotated[float, Field(gt=0, lt=1)] = 0.05

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        allowed = torch.ones_like(honest[0, : scene.trained], dtype=torch.bool)
        if scene.model is not None:
            model = scene.model[: scene.trained].clone()
            if "model" in self._memory:
                allowed[(model - self._memory["model"]).abs().topk(round(self.top * len(model))).indices] = False
            self.restore({"model": model})
        return {"allowed": allowed}

    def train(self, work: AttackWork) -> Tensor:
        return work.train(on_gradient=lambda descent: self.on_gradient(descent.mul_(work.knowledge["allowed"])))
