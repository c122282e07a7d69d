from statistics import NormalDist

import torch
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene
from hedgerow.attacks.shifted import spread
from hedgerow.common.errors import InputError


@ATTACKS.register("alie")
class ALIE(InformedAttack):
    r"""A little is enough: the honest mean, less z standard deviations in each coordinate.

    $$
    x = \mu - z \sigma, \qquad z = \Phi^{-1}\left(\frac{n - f - s}{n - f}\right),
    \qquad s = \lfloor n / 2 + 1 \rfloor - f.
    $$

    Here $s$ is the number of honest clients that $f$ attackers among $n$ clients need for a majority, so $z$ is 0.2533
    for 5 of 20 unless it is given. The formula is that of the code of the study by Li, Ngai and Voigt.

    It was also checked against the original authors' code, whose attack class was read in a public copy, but not
    against their paper. The default departs from that code in three ways. They subtract from gradients, which pushes
    the other way, as a negative $z$ does here. They take $z$ as a setting, 1.5 by default. They estimate $\mu$ and
    $\sigma$ from the attackers' own gradients. So `alie:z=-1.5,knowledge=colluding` is their attack, except that
    $\sigma$ is the sample standard deviation here and the population's there.

    Paper: Baruch, Baruch and Goldberg, "A Little Is Enough: Circumventing Defenses for Distributed Learning", NeurIPS
    2019.

    Checked against the study's code and the authors' `moranant/attacking_distributed_learning`, whose attack class came
    from a public copy. `alie:z=-1.5,knowledge=colluding` comes nearer to the authors' code.

    Examples:
        >>> ALIE(z=1.5).against([[1.0, 0.0], [2.0, 2.0], [3.0, 4.0]])
        tensor([ 0.5000, -1.0000])
    """

    needs_others = True

    z: float | None = None

    def check(self, scene: Scene) -> None:
        if self.z is None and not 0 < _quantile(scene) < 1:
            raise InputError(
                f"alie has no default z for {scene.attackers} of {scene.clients}; give one, as in alie:z=1"
            )

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        mean = honest.mean(dim=0)
        # A sampled round may hold so many attackers that they need no supporters; z then stays finite.
        margin = 1 / (2 * scene.clients)
        quantile = min(max(_quantile(scene), margin), 1 - margin)
        return {"mean": mean, "std": spread(honest, mean), "quantile": torch.tensor(quantile, dtype=torch.float64)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        z = NormalDist().inv_cdf(float(knowledge["quantile"])) if self.z is None else self.z
        return knowledge["mean"] - z * knowledge["std"]


def _quantile(scene: Scene) -> float:
    honest = scene.clients - scene.attackers
    supporters = scene.clients // 2 + 1 - scene.attackers
    return (honest - supporters) / max(honest, 1)
