"""Late answers on the `local` engine: at simulated speeds, or as another run recorded them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from hedgerow.aggregation.parcel import Parcel
from hedgerow.aggregation.updates import NOT_FINITE, Updates
from hedgerow.attacks.adversary import Orders, Reach
from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.runs.records import read_config, read_metrics
from hedgerow.server.assignment import Assignment
from hedgerow.server.race import Race

# The standard deviation of the logarithm of a client's time, from round to round.
_JITTER = 0.1


class Exchange(Reach, Protocol):
    def updates(self) -> Updates: ...


class SimulatedRace(Race):
    """A client trains as soon as it is asked, and its answer is held until it is due."""

    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        exchange: Callable[[Assignment], Exchange],
        absent: dict[int, str] | None = None,
    ) -> None:
        super().__init__(plan, assignment, absent or {})
        self._new_exchange = exchange

    def order(self, orders: Orders) -> Tensors | None:
        answering = [*orders.honest, *orders.attacking]
        if not (members := sorted([*answering, *orders.rehearsing])):
            return None
        self._exchange = self._new_exchange(replace(self.assignment, clients=members))
        lent = self._exchange.order(orders)
        self.take(self._exchange.updates(), self.assignment.round, {c: self.not_before(c) for c in answering})
        # Attackers take no time, so they are in every round that they wish to be in.
        for client in orders.honest:
            self.held[client] = replace(self.held[client], due=self.clock + self._duration(client))
        return lent

    def rehearsals(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        return self._exchange.overhear(clients)

    def audible(self, clients: Sequence[int]) -> dict[int, Parcel]:
        """All of them, even those that are still on their way, which is the worst case."""
        return {client: self.held[client] for client in clients}

    def next_arrivals(self) -> Collection[int]:
        dues = {client: self.held[client].due for client in self.ready()}
        self.clock = max(self.clock, min(dues.values(), default=0))
        self.notes["simulated_time"] = round(self.clock, 3)
        return [client for client, due in dues.items() if due <= self.clock]

    def _duration(self, client: int) -> float:
        config = self.plan.config
        slow = client >= config.clients - round(config.slow_share * config.clients)
        random = stream(config.seed, Purpose.SPEED, client, self.assignment.round)
        return (config.slowdown if slow else 1) * random.lognormal(0, _JITTER)


class ReplayedRace(SimulatedRace):
    def __init__(
        self, plan: Plan, assignment: Assignment, exchange: Callable[[Assignment], Exchange], record: dict[str, Any]
    ) -> None:
        self._arrivals, self._awaited, self._dropped = (
            {int(client): value for client, value in record[key].items()} for key in ("arrivals", "awaited", "dropped")
        )
        self._versions, self._overheard = self._arrivals | self._awaited, {*record.get("overheard", self._arrivals)}
        absent = {client: why for client, why in self._dropped.items() if client not in self._versions}
        super().__init__(plan, assignment, exchange, absent)
        if self._versions.keys() != {*self.runners}:
            raise InputError(
                f"round {assignment.round} of {plan.config.arrivals_from} had other clients; "
                "give this run the same clients, clients_per_round and seed"
            )

    def free(self) -> list[int]:
        return [client for client in self.runners if self._versions[client] == self.assignment.round]

    def audible(self, clients: Sequence[int]) -> dict[int, Parcel]:
        return super().audible([client for client in clients if client in self._overheard])

    def ready(self) -> list[int]:
        return []

    def close(self, promised: int = 0) -> None:
        self.count(self._arrivals)
        for client, parcel in self.counted.items():
            # A link that broke, or a reply that was malformed, cannot happen here by itself.
            if (refusal := self._dropped.get(client, NOT_FINITE)) != NOT_FINITE:
                self.counted[client] = Parcel(parcel.version, refusal=refusal)


class Recording:
    """Another run's arrivals, read a round at a time."""

    def __init__(self, config: Config, run: Path) -> None:
        if read_config(run).wait_for == 1:
            raise InputError(f"{run} waited for every client, so it recorded no arrivals")
        if (rounds := sum(1 for _ in read_metrics(run))) < config.rounds:
            raise InputError(f"{run} recorded the arrivals of {rounds} rounds, and rounds = {config.rounds}")
        self._records: Iterator[dict[str, Any]] = read_metrics(run)

    def of_round(self, number: int) -> dict[str, Any]:
        return next(record for record in self._records if record["round"] == number)
