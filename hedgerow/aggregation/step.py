"""One round on tensors: from the clients' updates to the change in the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.tensors import placed
from hedgerow.numerics.order_statistics import middle_mean
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.state import State, entries_under, prefixed

from .evidence import Evidence, Round
from .tolerance import fewest_replies
from .updates import NOT_FINITE, Updates

Optimiser = Callable[[Tensor, Mapping[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]
"""The aggregate and the old state give the direction of the server's step and the new state."""


class Pending(NamedTuple):
    """What the server will remember if it accepts a step."""

    rule: State
    velocity: Tensor | None
    optimiser: Mapping[str, Tensor]
    round: Round


@dataclass
class Outcome:
    """What one round came to."""

    change: Tensor | None = None
    """To be added to the model. None when the round changes nothing, and `skipped` says why."""
    skipped: str | None = None
    trust: dict[int, float] = field(default_factory=dict)
    dropped: dict[int, str] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    """Why the rule doubts a client, if it says."""
    overruled: dict[str, list[int]] = field(default_factory=dict)
    """In a Flower app, each array that stayed as it was because at most f nodes changed it, with those nodes."""
    metrics: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """New values of the buffers outside the vector."""
    pending: Pending | None = field(default=None, repr=False, compare=False)

    def refuse(self, reason: str) -> None:
        """Turn a proposed step into one that changes nothing."""
        self.change, self.pending, self.skipped = None, None, reason


def _unchanged(aggregate: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
    return aggregate, state


class Stepper:
    """The one path from screened updates to a step, in Hedgerow's own loop and in a Flower app."""

    def __init__(
        self,
        rule: Rule,
        weighted: bool,
        weight_cap: float,
        quorum: int,
        server_momentum: float,
        optimiser: Optimiser = _unchanged,
    ) -> None:
        self.rule, self.weighted, self.weight_cap = rule, weighted, weight_cap
        self.quorum, self.server_momentum, self.optimiser = max(quorum, 1), server_momentum, optimiser
        self.outcome = Outcome()
        self.evidence: Evidence | None = None
        self._velocity: Tensor | None = None
        self._optimiser_state: Mapping[str, Tensor] = {}

    @property
    def fewest_replies(self) -> int:
        return fewest_replies(self.rule, self.quorum)

    def step(
        self, updates: Updates, weights: Tensor, trained: int, rate: float = 1.0, context: RoundContext | None = None
    ) -> Outcome:
        """`propose` and `accept` in one."""
        self.accept(outcome := self.propose(updates, weights, trained, rate, context))
        return outcome

    def propose(
        self, updates: Updates, weights: Tensor, trained: int, rate: float = 1.0, context: RoundContext | None = None
    ) -> Outcome:
        """`rate` times the rule's aggregate of the first `trained` columns. Nothing is remembered until `accept`.

        The other columns are statistics. They are not gradients and would swamp the rule's distances, so each takes
        the median change, which stays within the honest range.
        """
        updates = usable(updates, self.weighted)
        metrics = median_metrics([updates.metrics.get(client, {}) for client in updates.ids])
        outcome = Outcome(dropped=dict(sorted(updates.dropped.items())), metrics=metrics)
        if shortage := self.shortage(len(updates.ids), updates.dropped):
            return replace(outcome, skipped=shortage)
        context = replace(context or RoundContext(), broken=self._broken(updates.dropped))
        versions = updates.versions or [context.round] * len(updates.ids)
        step = self.rule.propose(
            updates.matrix[:, :trained],
            ids=updates.ids,
            weights=self.capped([updates.samples[client] for client in updates.ids]) if self.weighted else None,
            context=replace(context, model=weights[:trained], versions=versions, samples=updates.samples),
        )
        direction, trust, state = step
        if self._velocity is not None:
            direction = direction + self.server_momentum * self._velocity.to(direction)
        velocity = direction if self.server_momentum else None
        direction, optimiser_state = self.optimiser(direction, placed(self._optimiser_state, direction.device))
        change = direction * rate
        if trained < len(weights):
            change = torch.cat([change, middle_mean(updates.matrix[:, trained:], (len(updates.ids) - 1) // 2)])
        outcome.trust, outcome.reasons = dict(zip(updates.ids, trust.tolist(), strict=True)), dict(step.reasons)
        gain, rows = rate / (1 - self.server_momentum), updates.matrix[:, :trained]
        played = Round(updates.ids, rows, step.update, trust, gain, weights[:trained], context.layers)
        outcome.change, outcome.pending = change, Pending(state, velocity, optimiser_state, played)
        if not (weights + change).mul_(0).sum().isfinite():
            outcome.refuse("the step would overflow the model")
        elif not all(value.isfinite().all() for value in optimiser_state.values()):
            outcome.refuse("the step would overflow the server's optimiser")
        return outcome

    def accept(self, outcome: Outcome) -> None:
        """End the round. A refused step leaves every state as it was."""
        self.outcome = outcome
        if outcome.pending:
            state, self._velocity, self._optimiser_state, played = outcome.pending
            self.rule.adopt_state(state)
            if self.evidence:
                self.evidence.add(played)
            outcome.pending = None

    def shortage(self, replies: int, dropped: Mapping[int, str]) -> str | None:
        """Why this many usable replies are too few for a step, if they are."""
        if replies < self.quorum:
            return f"{replies} usable replies are fewer than the quorum of {self.quorum}"
        try:
            self.rule.check(replies + self._broken(dropped))
        except InputError as error:
            return str(error)
        return None

    def _broken(self, dropped: Mapping[int, str]) -> int:
        """An update that is not finite shows its sender to be one of the f. Silence does not."""
        return min(list(dropped.values()).count(NOT_FINITE), self.rule.f or 0) if self.rule.counts_broken else 0

    def capped(self, claims: Sequence[float]) -> list[float]:
        """The weights of clients who claim these sample counts."""
        cap = self.weight_cap * median(claims)
        return [min(claim, cap) for claim in claims]

    def state(self) -> dict[str, Tensor]:
        state = prefixed("rule.", self.rule.state()) | prefixed("optimiser.", self._optimiser_state)
        state |= prefixed("evidence.", self.evidence.state() if self.evidence else {})
        return state if self._velocity is None else state | {"velocity": self._velocity}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.rule.restore(entries_under("rule.", state))
        self._velocity, self._optimiser_state = state.get("velocity"), entries_under("optimiser.", state)
        if self.evidence:
            self.evidence.restore(entries_under("evidence.", state))


def usable(updates: Updates, weighted: bool) -> Updates:
    """The rows that a rule may see."""
    updates = updates.finite()
    updates = updates.without({c: NOT_FINITE for c, own in updates.memories.items() if not own.isfinite().all()})
    return updates.without({c: "it gave no sample count" for c in updates.ids if weighted and c not in updates.samples})


def median_metrics(reports: list[dict[str, float]]) -> dict[str, float]:
    """The median of each metric that most clients report: a minority can neither add one nor move one far."""
    values: dict[str, list[float]] = {}
    for report in reports:
        for key, value in report.items():
            values.setdefault(key, []).append(value)
    return {key: median(column) for key, column in values.items() if 2 * len(column) > len(reports)}
