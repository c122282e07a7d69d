import math
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene
from hedgerow.attacks.remembering import unit
from hedgerow.numerics.geometry import combine, cosines, gram, norms, quotient
from hedgerow.strategies.clustering import larger_cluster
from hedgerow.strategies.insight import clipping_radius


@ATTACKS.register("adaptive")
class Adaptive(InformedAttack):
    r"""Against ClippedClustering: turns as far from the honest mean as the larger honest cluster still admits.

    Let $e$ be the direction of the honest mean, $e'$ that of the larger honest cluster, and $\theta$ the angle between
    them. Let $\delta$ be the cosine between the two honest clusters: the mean for average linkage, and the least for
    complete linkage. With $\tau$ the rule's clipping radius and $\theta' = \arccos \delta - \text{margin}$, the
    attackers send

    $$
    \tau \, \frac{\sin(\theta + \theta')\, e' - \sin(\theta')\, e}{\sin \theta},
    $$

    or $-\tau e$ once $\theta + \theta'$ reaches $\pi$. `linkage` defaults to the rule's own.

    It was checked against the paper and the authors' code. The margin of 0.1, the turn to $-e$, and the use of unit
    vectors for the cluster's centre come from that code, which sends a very long update for the server to clip. It
    departs from the paper only where that is undefined: it takes any plane through $e$ when $\theta = 0$, keeps
    $\theta'$ from falling below 0, and takes the median honest length against a rule with no radius.

    Paper: Li, Ngai and Voigt, "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning",
    IEEE Transactions on Big Data 2023, section 5.

    Checked against the study's text and its code, `lishenghui/blades`.

    Examples:
        >>> Adaptive().against([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0]])
        tensor([ 0.1997, -1.9900])
    """

    needs_others = True

    linkage: Literal["average", "complete"] | None = None
    margin: NonNegativeFloat = 0.1

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        lengths = norms(gram(honest))
        # Updates of the median's own length leave the median where it is, so this is the tau they will meet.
        tau = clipping_radius(scene.rule, lengths) if scene.rule else None
        tau = np.median(lengths) if tau is None else tau
        complete = getattr(scene.rule and scene.rule.parts[-1], "linkage", None) == "complete"
        return {"honest": honest, "tau": torch.tensor(tau, dtype=torch.float64), "complete": torch.tensor(complete)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        honest = knowledge["honest"]
        linkage = self.linkage or ("complete" if knowledge["complete"] else "average")
        products = gram(honest)
        members, lengths = larger_cluster(products, linkage), norms(products)
        e = unit(combine(honest, np.full(len(honest), 1 / len(honest))).double())
        direction = -e
        if not members.all():
            centre = unit(combine(honest, quotient(members, lengths)).double())
            between = cosines(products)[np.ix_(members, ~members)]
            delta = between.mean() if linkage == "average" else between.min()
            cosine = float((e @ centre).clamp(-1, 1))
            angle = math.acos(cosine) + max(math.acos(delta) - self.margin, 0)
            if angle < math.pi:
                # Equation 14, in the orthonormal basis of the plane of e and e'.
                direction = math.cos(angle) * e + math.sin(angle) * _perpendicular(e, centre - cosine * e)
        return (float(knowledge["tau"]) * direction).to(honest.dtype)


def _perpendicular(e: Tensor, towards: Tensor) -> Tensor:
    """Where e and e' coincide every plane through them is as good, so take that of the axis furthest from e."""
    if towards.norm() < 1e-6:
        towards = torch.zeros_like(e)
        towards[e.abs().argmin()] = 1
    return unit(towards - (towards @ e) * e)
