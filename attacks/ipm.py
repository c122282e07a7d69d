from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene


@ATTACKS.register("ipm")
class IPM(InformedAttack):
    r"""Inner product manipulation: sends a negative multiple of the honest mean.

    $$
    x = -\epsilon \mu
    $$

    With $f$ attackers among $n$ clients, it reverses the Mean once $\epsilon$ exceeds $n / f - 1$. It was checked
    against equation 4 of the study by Li, Ngai and Voigt and against their code, and departs from neither. It was not
    checked against the original paper.

    Paper: Xie, Koyejo and Gupta, "Fall of Empires: Breaking Byzantine-tolerant SGD by Inner Product Manipulation", UAI
    2019.

    Checked against the study's text and code, but nothing by the attack's own authors.

    Examples:
        >>> IPM(epsilon=10).against([[1.0, 2.0], [3.0, 4.0]])
        tensor([-20., -30.])
    """

    epsilon: PositiveFloat = 0.5

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        return {"mean": honest.mean(dim=0)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return -self.epsilon * knowledge["mean"]
