"""A round that closes before everyone has answered. The engine says only who answers when."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hedgerow.aggregation.parcel import Parcel, parcels_of, updates_of
from hedgerow.aggregation.step import usable
from hedgerow.aggregation.tolerance import fewest_replies
from hedgerow.aggregation.updates import Updates
from hedgerow.attacks.adversary import Orders
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.waiting import rounds_late, share_of
from hedgerow.server.assignment import Assignment


class Race:
    """A client has one answer on its way at most, and it counts only in a round for which the client is drawn.

    So attackers cannot fill a round by answering often, or by saving their answers for the same moment.
    """

    def __init__(self, plan: Plan, assignment: Assignment, absent: Mapping[int, str]) -> None:
        """`absent` says why each of those drawn cannot take part."""
        self.plan, self.assignment, self.absent = plan, assignment, absent
        self.runners = [client for client in assignment.clients if client not in absent]
        self.held: dict[int, Parcel] = {}
        """Answers that are in hand and not counted yet."""
        self.counted: dict[int, Parcel] = {}
        self.clock = 0.0
        self.notes: dict[str, Any] = {}
        """More for the round's record."""
        self._attackers: list[int] = []

    def run(self, held: Mapping[int, Parcel], clock: float) -> None:
        self.held, self.clock = {client: own for client, own in held.items() if client not in self.absent}, clock
        assignment, adversary, asked = self.assignment, self.plan.adversary, self.free()
        self._attackers = adversary.attacking(assignment.round, asked)
        adversary.direct(self, assignment.round, asked, assignment.rule, assignment.values.weights)
        self.count(client for client in self.ready() if client in self._attackers)
        self.close()

    def awaited(self) -> dict[int, int]:
        """For each answer that is not counted yet, the round that asked for it."""
        return {client: parcel.version for client, parcel in self.held.items()}

    def free(self) -> list[int]:
        """Those to ask in this round."""
        awaited = self.awaited()
        return [client for client in self.runners if client not in awaited]

    def order(self, orders: Orders) -> Tensors | None:
        """Ask these clients. Their answers go to `take`, now or later."""
        raise NotImplementedError

    def rehearsals(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        raise NotImplementedError

    def audible(self, clients: Sequence[int]) -> dict[int, Parcel]:
        """The answers of these honest clients that attackers who know the updates are shown."""
        raise NotImplementedError

    def next_arrivals(self) -> Collection[int]:
        """Wait until some of `ready` have arrived. There are none if no more can in this round."""
        raise NotImplementedError

    def not_before(self, client: int) -> int:
        """The first round that can count what this client is asked for now."""
        return self.assignment.round + rounds_late(self.plan) * (client in self._attackers)

    def take(self, updates: Updates, version: int, not_before: Mapping[int, int]) -> None:
        for client, parcel in parcels_of(usable(updates, self.plan.config.weighted), version).items():
            if client in not_before:
                self.held[client] = replace(parcel, not_before=not_before[client])

    def ready(self) -> list[int]:
        number = self.assignment.round
        return [client for client in self.runners if client in self.held and self.held[client].not_before <= number]

    def overhear(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        if clients[0] in self._attackers:
            return self.rehearsals(clients)
        seen = updates_of(self.audible(clients), self.assignment.values.weights)
        self.notes["overheard"] = seen.ids
        return seen.ids, seen.matrix

    def close(self, promised: int = 0) -> None:
        """Wait for the share. Junk counts towards it, so that it cannot stall a round, but not towards the rows."""
        answers = share_of(len(self.runners), self.plan.config.wait_for) - promised
        rows = fewest_replies(self.plan.rule, self.plan.quorum) - promised
        while len(self.counted) < answers or sum(own.row is not None for own in self.counted.values()) < rows:
            if not (arrived := self.next_arrivals()):
                return
            self.count(arrived)

    def count(self, clients: Iterable[int]) -> None:
        self.counted |= {client: self.held.pop(client) for client in clients}
