"""A round's line in the record, and the totals that become the summary."""

from dataclasses import dataclass, field
from typing import Any

from hedgerow.aggregation.tolerance import defends
from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.algorithms.solver import Played
from hedgerow.experiment.plan import Plan
from hedgerow.runs.client_scores import finite
from hedgerow.runs.records import COSTS

# A model that has stood still this long, with every client's update not finite, will not move again.
DIVERGED_AFTER = 50


@dataclass
class RunStatistics:
    rounds: int = 0
    seconds: float = 0.0
    skipped: int = 0
    dropped: int = 0
    attackers_drawn: int = 0
    attackers_kept: int = 0
    honest_kept: int = 0
    attacker_trust: float = 0.0
    stuck: int = 0
    scores: dict[str, Any] = field(default_factory=lambda: {"accuracy": None, "loss": None})
    costs: dict[str, int] = field(default_factory=dict)
    target: dict[str, int] | None = None
    """The round and the costs at which the target accuracy was first seen."""

    @property
    def diverged(self) -> bool:
        return self.stuck >= DIVERGED_AFTER

    def count(self, plan: Plan, played: Played, seconds: float) -> dict[str, Any]:
        """Add a round, and return its record. A client counts as kept with at least half of an equal share."""
        clients, outcome, attackers = played.clients, played.outcome, set(played.attackers)
        kept = [client for client, share in outcome.trust.items() if share * len(outcome.trust) >= 0.5]
        attackers_kept = sum(client in attackers for client in kept)
        self.rounds += 1
        # The first round also loads libraries and compiled loops, so it is timed only if it is the only one.
        self.seconds = seconds + (self.seconds if self.rounds > 2 else 0)
        self.skipped += outcome.skipped is not None
        self.dropped += len(outcome.dropped)
        self.attackers_drawn += len(attackers)
        self.attackers_kept += attackers_kept
        self.honest_kept += len(kept) - attackers_kept
        self.attacker_trust += sum(outcome.trust.get(client, 0) for client in played.attackers)
        all_failed = list(outcome.dropped.values()).count(NOT_FINITE) == len(clients) > 0
        self.stuck = self.stuck + 1 if all_failed else 0
        # A run from a release that counted no bytes gets no totals, which would lack its earlier rounds.
        if played.costs and (self.costs or self.rounds == 1):
            self.costs = {key: self.costs.get(key, 0) + sum(played.costs[key]) for key in COSTS if key in played.costs}
        return {
            "round": self.rounds,
            "learning_rate": plan.config.rate(self.rounds),
            "seconds": round(seconds, 6),
            "train_loss": finite(outcome.metrics.get("loss")),
            "attackers": len(attackers),
            "attacker_ids": list(played.attackers),
            "attackers_kept": attackers_kept,
            "honest_kept": len(kept) - attackers_kept,
            **({} if len(clients) == plan.config.clients else {"clients": list(clients)}),
            "trust": [round(outcome.trust.get(client, 0), 4) for client in clients],
            "dropped": outcome.dropped,
            **({"doubts": outcome.reasons} if outcome.reasons else {}),
            "skipped": outcome.skipped,
            **played.extras,
            **(played.costs or {}),
        }

    def note(self, plan: Plan, scores: dict[str, Any]) -> dict[str, Any]:
        self.scores = {key: finite(value) if isinstance(value, float) else value for key, value in scores.items()}
        wanted = plan.config.target_accuracy
        if wanted and self.target is None and (self.scores["accuracy"] or 0) >= wanted:
            self.target = {"round": self.rounds, **self.costs}
        return self.scores

    def summary(self, plan: Plan) -> dict[str, Any]:
        config = plan.config
        return {
            "rounds": self.rounds,
            **self.scores,
            "seconds_per_round": self.seconds / max(self.rounds - 1, 1),
            "diverged": self.diverged,
            "f": plan.rule.f,
            **({"defended": defends(plan.rule)} if plan.deployed else {}),
            "attackers": len(plan.attackers),
            "honest": config.clients - len(plan.attackers),
            "attackers_drawn": self.attackers_drawn / self.rounds,
            "honest_drawn": config.per_round - self.attackers_drawn / self.rounds,
            "attackers_kept": self.attackers_kept / self.rounds,
            "honest_kept": self.honest_kept / self.rounds,
            "attacker_trust": self.attacker_trust / self.rounds,
            "dropped_replies": self.dropped,
            "skipped_rounds": self.skipped,
            **self.costs,
            **({"target": self.target} if config.target_accuracy else {}),
        }
