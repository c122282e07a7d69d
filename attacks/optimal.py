"""Attacks that try out their own strength on the defence, each round."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.shifted import ShiftedMean, spread
from hedgerow.attacks.trials import Trial, rule_in
from hedgerow.numerics.geometry import gram
from hedgerow.strategies.insight import trial


class Optimal(ShiftedMean):
    """Chooses the shift that takes the rule's result furthest from the honest mean (Shejwalkar and Houmansadr, 2021).

    It tries `first_tries`, and then halves the gaps beside the best so far, for `evaluations` in all.
    """

    needs_others = True
    first_tries: ClassVar[tuple[float, ...]]

    evaluations: Annotated[int, Field(ge=10, le=1000)] = 20

    def shift(self, honest: Tensor, direction: Tensor, scene: Scene) -> float:
        known = torch.cat([honest, direction[None]])[:, : scene.trained]
        if rule_in(scene).geometric:
            known = _in_few_coordinates(known)
        honest, direction = known[:-1], known[-1]
        # It works on the rows as the rule perceives them, and not as they were sent.
        mean, seated = honest.mean(dim=0), Trial(honest, replace(scene, sent=None))

        def harm(shift: float) -> float:
            seated.rows[seated.places] = candidate = mean + shift * direction
            if not candidate.float().isfinite().all():
                return -1
            return float((trial(seated.rule, seated.rows, seated.ids) - mean).double().norm())

        return _best(harm, self.first_tries, self.evaluations)


@ATTACKS.register("optimal-alie")
class OptimalALIE(Optimal):
    r"""ALIE with the z, from -100 to 100, that does this round's defence most harm.

    With $A(x)$ the rule's result when every attacker sends $x$, it sends $\mu - z^* \sigma$, where

    $$
    z^* = \arg\max_z \|A(\mu - z \sigma) - \mu\|.
    $$

    It was checked against the authors' code for their attack on the trimmed mean, and not against the paper. It departs
    in trying a fixed grid and then halving the gaps beside the best value, and in trying them on the run's own rule,
    whatever that is. Their search takes ever smaller steps from one starting value, and covers only what is $z$ from
    -20 to 0 here.

    Paper: Shejwalkar and Houmansadr, "Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses for
    Federated Learning", NDSS 2021.

    Checked against the authors' `vrt1shjwlkr/NDSS21-Model-Poisoning`.

    Examples:
        Nothing holds it back under the Mean.

        >>> OptimalALIE().against([[1.0], [2.0], [3.0]]).sub(2).abs()
        tensor([100.])
    """

    first_tries = (-100, -10, -3, -1.5, -0.5, 0.5, 1.5, 3, 10, 100)

    def direction(self, honest: Tensor, mean: Tensor) -> Tensor:
        return -spread(honest, mean)


@ATTACKS.register("optimal-ipm")
class OptimalIPM(Optimal):
    r"""IPM with the epsilon, from 0 to 1000, that does this round's defence most harm.

    With $A(x)$ the rule's result when every attacker sends $x$, it sends $-\epsilon^* \mu$, where

    $$
    \epsilon^* = \arg\max_\epsilon \|A(-\epsilon \mu) - \mu\|.
    $$

    It searches as `optimal-alie` does, was checked against the same code, and departs from it in the same ways. That
    code moves the mean back by a distance below 20, which may only shorten it. This attack always sends zero or a
    reversed mean.

    Paper: Shejwalkar and Houmansadr, "Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses for
    Federated Learning", NDSS 2021.

    Checked against the authors' `vrt1shjwlkr/NDSS21-Model-Poisoning`.

    Examples:
        Nothing holds it back under the Mean.

        >>> OptimalIPM().against([[1.0], [2.0], [3.0]])
        tensor([-2000.])
    """

    # The shift is 1 + epsilon.
    first_tries = (1, 1.5, 2, 3, 5, 9, 17, 33, 101, 1001)

    def direction(self, honest: Tensor, mean: Tensor) -> Tensor:
        return -mean


def _in_few_coordinates(rows: Tensor) -> Tensor:
    """Rows with the same lengths and angles, in as many coordinates as there are rows."""
    values, vectors = np.linalg.eigh(gram(rows))
    return torch.from_numpy(vectors * np.sqrt(values.clip(0)))


def _best(harm: Callable[[float], float], first_tries: tuple[float, ...], evaluations: int) -> float:
    harms = {shift: harm(shift) for shift in first_tries}
    while True:
        best, tried = max(harms, key=harms.__getitem__), sorted(harms)
        if (evaluations := evaluations - 1) < len(first_tries):
            return best
        beside = tried[max(bisect(tried, best) - 2, 0) : bisect(tried, best) + 1]
        middle = (best + max(beside, key=lambda shift: abs(shift - best))) / 2
        harms[middle] = harm(middle)
