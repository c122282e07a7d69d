"""Finding the direction that a rule rewards, from the trust that it gives."""

import numpy as np
import torch
from torch import Tensor

from hedgerow.attacks.attack import Scene
from hedgerow.attacks.remembering import Memory, typical_length, unit
from hedgerow.attacks.trials import rule_in
from hedgerow.numerics.geometry import combine, gram
from hedgerow.strategies.insight import afresh
from hedgerow.strategies.rule import Rule

# A rule that showed no preference is left alone for this many rounds.
_PAUSE = 50
_RIDGE, _LEAST_CONTRAST = 0.02, 1e-9


def preferred_direction(honest: Tensor, scene: Scene, memory: Memory, harm: Tensor) -> Tensor:
    """Of any length. It is the honest mean if the rule trusts updates and their opposites alike."""
    mean, length = honest.mean(dim=0), typical_length(honest)
    if scene.round < int(memory.get("indifferent_until", 0)) or not length:
        return mean
    # The last estimate is among the probes, so that what was learnt in earlier rounds is kept.
    known = torch.cat([harm[None], memory.get("preferred", mean)[None], honest])
    laps, places = np.divmod(np.arange(scene.clients), len(known))
    probes = known if scene.clients == len(known) else known[torch.from_numpy(places)]
    # Trust is relative, so what all probes had in common would not show. Half of them are turned round.
    signs = torch.from_numpy((-1.0) ** (laps + places)).to(probes)
    probes.mul_((signs * length / probes.norm(dim=1).clamp(min=1e-30))[:, None])
    if not probes.sum().isfinite():
        return mean
    contrast = _contrast(rule_in(scene), probes, sorted(scene.ids or range(scene.clients)))
    if contrast is None:
        memory["indifferent_until"] = torch.tensor(scene.round + _PAUSE)
        return mean
    centring = np.eye(len(probes)) - 1 / len(probes)
    products = centring @ gram(probes) @ centring / length**2
    weights = centring @ np.linalg.solve(products + _RIDGE * np.eye(len(probes)), contrast)
    memory["preferred"] = unit(combine(probes, weights / np.abs(contrast).max()))
    return memory["preferred"]


def _contrast(rule: Rule, probes: Tensor, ids: list[int]) -> np.ndarray | None:
    """The trust in each probe, less that in its opposite. New copies have no favourites among the clients."""
    sides = (afresh(rule), probes.clone()), (afresh(rule), -probes)
    # A rule may use a round's scores only in the next.
    for _ in range(2):
        steps = [copy.propose(rows, ids=ids) for copy, rows in sides]
        if np.abs(contrast := steps[0].trust - steps[1].trust).max() > _LEAST_CONTRAST:
            return contrast
        for (copy, _), step in zip(sides, steps, strict=True):
            copy.adopt_state(step.state)
    return None
