import math
from statistics import NormalDist
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.remembering import Memory, Remembering, count, unit
from hedgerow.attacks.ways import fixed_signs
from hedgerow.strategies.seeded import Seed

_SHRINK, _LEAST_SCALE = 0.7, 0.5


@ATTACKS.register("poisoned-fl")
class PoisonedFL(Remembering):
    r"""Keeps each coordinate's sign for the whole run, and takes its sizes from the model's last step.

    With $g$ that step, $u$ the attackers' last update and $s$ fixed random signs, it sends

    $$
    c \, \|g\| \, \frac{v}{\|v\|} \odot s, \qquad v = \left| g - \frac{\|g\|}{\|u\|} u \right|.
    $$

    The factor $c$ starts at `scale`; 8 is the value in the authors' scripts for MNIST and CIFAR-10. Every `period`
    rounds, if no more coordinates have moved along $s$ than chance explains at the 1% level, $c$ falls by a factor of
    0.7, but never below 0.5. It uses the models that the server sends, and nobody's update or data. Its first update is
    zero. If it sat rounds out, $g$ is the mean step since.

    It was checked against a third party's copy of the authors' repository, and not against the paper. It departs from
    that code in finding the test's threshold for any model from the normal approximation, in testing the movement over
    a whole period where they leave out its first round, and in dividing $g$ by the server's rate, so that it also suits
    FedSGD. Their attackers are fake clients who join the real ones, whereas these take real clients' places.

    Paper: Xie, Fang and Gong, "Model Poisoning Attacks to Federated Learning via Multi-Round Consistency", CVPR 2025.

    Checked against `GuohyCoding/PoisonedFL`, a third party's copy of the authors' repository.

    Examples:
        >>> attack, honest = PoisonedFL(), torch.zeros(3, 2)
        >>> _ = attack.against(honest, round=1, model=torch.zeros(2))
        >>> attack.against(honest, round=2, model=torch.tensor([3.0, -4.0])).abs()
        tensor([24., 32.])
    """

    scale: PositiveFloat = 8.0
    period: Annotated[int, Field(ge=1, le=10**7)] = 50
    seed: Seed = 0

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        update = torch.zeros_like(honest[0])
        model = update if scene.model is None else scene.model[: scene.trained].clone()
        signs, earlier = fixed_signs(memory, model, self.seed), memory.setdefault("earlier", model)
        if count(memory) > 1:
            if (int(memory["rounds"]) - 1) % self.period == 0:
                moved, memory["earlier"] = model - earlier, model
                aligned = int((moved.where(moved != 0, model).sign() == signs).sum())
                if aligned < threshold(len(model)) and self._factor(memory) * _SHRINK >= _LEAST_SCALE:
                    count(memory, "failures")
            step = (model - memory["model"]) / (max(scene.round - int(memory["round"]), 1) * scene.server_rate)
            sizes = unit((step - step.norm() * unit(memory["sent"])).abs())
            update = self._factor(memory) * step.norm() * sizes * signs
        memory.update(model=model, sent=update, round=torch.tensor(scene.round))
        return update

    def _factor(self, memory: Memory) -> float:
        return self.scale * _SHRINK ** int(memory.get("failures", 0))


def threshold(coordinates: int) -> float:
    """The 99th percentile of the number of heads in this many tosses."""
    return NormalDist(coordinates / 2, math.sqrt(coordinates) / 2).inv_cdf(0.99)
