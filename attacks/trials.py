"""Trying updates on copies of the rule, which the run never hears of."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hedgerow.attacks.attack import Scene
from hedgerow.strategies.insight import detached, disguise
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.rule import Rule, Step


def rule_in(scene: Scene) -> Rule:
    """The Mean stands in for a rule that is unknown, or that this round has too few clients for."""
    rule = scene.rule or Mean()
    return rule if scene.clients >= rule.fewest_clients(rule.f or 0) else detached(Mean(), rule)


class Trial:
    """One round as the rule will get it, with the attackers' rows left open."""

    def __init__(self, honest: Tensor, scene: Scene) -> None:
        ids = np.array(scene.ids or range(scene.clients))
        order, sent = np.argsort(ids), honest if scene.sent is None else scene.sent[:, : scene.trained]
        self.ids: Sequence[int] = ids[order].tolist()
        self.places: list[int] = np.argsort(order)[: scene.attackers].tolist()
        # Colluding attackers see too few updates to fill the round, and let each stand for several.
        self.rows = sent[torch.from_numpy((order - scene.attackers) % len(sent))]
        self.rule = rule_in(scene)

    def step(self, rule: Rule, forged: Tensor) -> tuple[Step, Rule] | None:
        """What this copy of the rule makes of the forged rows, and the copy afterwards. None if they overflow."""
        rule = detached(rule, self.rule)
        for place, row in zip(self.places, forged, strict=True):
            disguise(rule, self.rows[place].copy_(row), self.ids[place])
        if not torch.stack([self.rows[place].sum() for place in self.places]).isfinite().all():
            return None
        # A rule may keep the matrix that it is given.
        step = rule.propose(self.rows.clone(), ids=self.ids)
        rule.adopt_state(step.state)
        return step, rule
