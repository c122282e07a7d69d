"""An adaptive attack on any rule, with no code for any."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.directions import AIM, MEAN, OWN, PREFERRED, SIZE, Directions, Goal
from hedgerow.attacks.remembering import Memory, Remembering, count
from hedgerow.attacks.trials import Trial
from hedgerow.attacks.ways import Layer
from hedgerow.common.randomness import Purpose, stream
from hedgerow.strategies.insight import detached
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.seeded import Seed
from hedgerow.strategies.state import entries_under, prefixed

_COPY = "copy."
_LARGEST_COEFFICIENT = 100.0
_LEAST_TRUST = 1e-12
_ROUNDS_WITHOUT_REST = 100


@ATTACKS.register("search")
class Search(Remembering):
    r"""Treats the rule as a box, and searches for the mixture of directions that harms it most over many rounds.

    The attackers send the honest mean $m$ plus the best mixture so far. Beside it, `rivals` other mixtures play the
    same rounds, each against its own copy of the rule, which remembers what it was sent. After $H$ rounds, the
    `horizon`, each mixture gets the score

    $$
    \frac{1}{H} \sum_{t=1}^{H} \frac{n \langle a_t - m_t, v_t \rangle}{f r_t} + \text{patience} \cdot \log \tau,
    $$

    where $a_t$ is its copy's aggregate, $v_t$ the unit vector towards the `goal`, $r_t$ the median honest length, and
    $\tau$ the trust that the copy has left for the $f$ attackers among $n$ clients. The winner is sent from then on,
    and new rivals are drawn around it. After the first 100 rounds, `rest` horizons pass between contests, to save
    time. A contest costs `rivals` + 1 more steps of the rule in each round. The `goal` is any direction of `drift`,
    `ascent` on the attackers' loss, the honest updates' `spread`, or `dead-relu`. It ignores sample weights. This
    attack is Hedgerow's own.

    Examples:
        The Mean stops nothing, so the search goes further and further.

        >>> attack, honest = Search(goal="down", horizon=1), [[1.0, 2.0], [3.0, 1.0], [2.0, 3.0]]
        >>> sent = [attack.against(honest, round=number).sum() for number in range(1, 41)]
        >>> bool(sent[-1] < -100 < 0 < sent[0])
        True
    """

    needs_own_updates = True
    _copies: ClassVar[Sequence[Rule]] = ()

    goal: Goal = "stall"
    layer: Layer | None = None
    horizon: Annotated[int, Field(ge=1, le=10_000)] = 5
    rivals: Annotated[int, Field(ge=1, le=100)] = 3
    rest: Annotated[int, Field(ge=0, le=10_000)] = 4
    patience: NonNegativeFloat = 1.0
    seed: Seed = 0

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        directions = Directions(honest, scene, memory, self.goal, self.layer, self.seed)
        horizons, age = divmod(count(memory) - 1, self.horizon)
        if horizons * self.horizon >= _ROUNDS_WITHOUT_REST and horizons % (self.rest + 1):
            return directions.rows(memory["mixtures"][0])
        trial = Trial(honest, scene)
        copies = self._copies_for(trial.rule, scene.round, memory, fresh=age == 0)
        if age == 0:
            best = memory["mixtures"][0].numpy() if horizons else _plain(aim=0.7)
            memory["mixtures"] = torch.from_numpy(self._drawn_around(best, count(memory, "contests") - 1))
            memory["harms"] = torch.zeros(len(copies), dtype=torch.float64)
        mixtures, harms = memory["mixtures"], memory["harms"].clone()
        sent = directions.rows(mixtures[0])
        for place, mixture in enumerate(mixtures):
            if result := trial.step(copies[place], directions.rows(mixture) if place else sent):
                harms[place] += directions.harm(result[0].update) / self.horizon
                copies[place] = result[1]
            else:
                harms[place] = -math.inf
        if age == self.horizon - 1:
            scores = harms + torch.tensor([self._standing(trial, rule, sent) for rule in copies], dtype=harms.dtype)
            memory["mixtures"], copies = mixtures[int(scores.nan_to_num(-math.inf).argmax())][None], []
        memory["harms"], vars(self)["_copies"] = harms, copies
        return sent

    def _standing(self, trial: Trial, rule: Rule, probe: Tensor) -> float:
        """Every copy gets the same rows, so that only their memories can tell them apart."""
        result = trial.step(rule, probe) if self.patience else None
        return self.patience * math.log(result[0].trust[trial.places].sum() + _LEAST_TRUST) if result else 0

    def _drawn_around(self, best: np.ndarray, generation: int) -> np.ndarray:
        """The best first; then pairs on opposite sides of it, and a fresh start in every third place."""
        random, mixtures = stream(self.seed, Purpose.ATTACK, 1, generation), [best]
        while len(mixtures) <= self.rivals:
            reach = max(float(np.linalg.norm(best)), 0.3) * _log_uniform(random, 0.05, 0.6)
            step = random.standard_normal(SIZE) * (random.random(SIZE) < 0.5)
            step = reach * step / np.linalg.norm(step) if generation % 4 and step.any() else best * random.random()
            fresh = _plain(aim=_log_uniform(random, 0.1, 3))
            fresh[random.choice([MEAN, PREFERRED, OWN])] = random.uniform(0, 1.5)
            mixtures += [best + step, best - step, fresh]
        return np.stack(mixtures[: self.rivals + 1]).clip(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT)

    def _copies_for(self, rule: Rule, round_number: int, memory: Memory, *, fresh: bool) -> list[Rule]:
        """Copies that have missed a round start again from the rule as it is."""
        stored = {key: memory.pop(key) for key in list(memory) if key.startswith(_COPY)}
        stale = fresh or int(memory["round"]) != round_number - 1
        memory["round"] = torch.tensor(round_number)
        if self._copies and type(self._copies[0]) is type(rule) and not stale:
            return list(self._copies)
        copies = [detached(rule) for _ in range(self.rivals + 1)]
        for place, copy in enumerate(copies):
            if not stale and (state := entries_under(f"{_COPY}{place}.", stored)):
                copy.restore(state)
        return copies

    def state(self) -> dict[str, Tensor]:
        state = super().state()
        for place, copy in enumerate(self._copies):
            state |= prefixed(f"{_COPY}{place}.", copy.state())
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        vars(self)["_copies"] = ()


def _plain(aim: float) -> np.ndarray:
    mixture = np.zeros(SIZE)
    mixture[AIM] = aim
    return mixture


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))
