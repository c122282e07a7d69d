"""Training and evaluation that do not wait for the slowest of the clients in other processes."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from flwr.app import RecordDict
from torch import Tensor

from hedgerow.aggregation.parcel import Parcel
from hedgerow.aggregation.screener import Screener
from hedgerow.aggregation.tolerance import fewest_replies
from hedgerow.attacks.adversary import Orders
from hedgerow.common import protocol
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.waiting import rounds_late, share_of
from hedgerow.flower.messages import Answer
from hedgerow.flower.replies import content_of
from hedgerow.server.assignment import Assignment
from hedgerow.server.errands import Errand, Errands
from hedgerow.server.race import Race
from hedgerow.server.relay import RelayGrid
from hedgerow.server.requests import read_report, screen_updates
from hedgerow.server.site_scores import Report
from hedgerow.server.wiretap import Wiretap

_GRACE_SECONDS = 1


class _Owed(NamedTuple):
    errand: Errand
    assignment: Assignment
    """The server's own record of what it sent, since a client could claim any round."""
    not_before: int


class Outstanding:
    """The answers that clients owe. A restart loses them, and those clients are asked again."""

    def __init__(self, plan: Plan, errands: Errands) -> None:
        self.plan, self.errands = plan, errands
        self.owed: dict[int, _Owed] = {}
        self.lags: dict[int, int] = {}
        """How many rounds each client's last answer took, beyond its own."""
        self.trained: set[int] = set()

    def reports(self, number: int, question: RecordDict, clients: Sequence[int]) -> dict[int, Report]:
        """The evaluations of the quickest share. A slow client is spared them, and spends its link on training."""
        wanted, fewest = (
            share_of(len(clients), self.plan.config.wait_for),
            fewest_replies(self.plan.rule, self.plan.quorum),
        )
        lags = {client: self.lags.get(client, 0) for client in clients}
        lags |= {c: max(lags[c], number + 1 - own.assignment.round) for c, own in self.owed.items() if c in lags}
        bar = max([1, *sorted(lags.values())[: max(wanted, fewest)]])
        spared = [client for client in clients if lags[client] > bar]
        errands = self.errands.post(protocol.EVALUATE, {c: question for c in clients if lags[c] <= bar})
        reports: dict[int, Report] = {}
        started = grace_ends = time.monotonic()
        while errands and ((short := wanted > 0 or len(reports) < fewest) or time.monotonic() < grace_ends):
            self.errands.listen()
            answers = {client: errands.pop(client).answer for client in list(errands) if errands[client].done}
            reports |= (read := Screener(answers).read(content_of).read(read_report)).kept
            wanted -= len(answers)
            if short and number == self.plan.config.rounds:
                # The final score should not lack a client that is only just behind.
                grace_ends = 2 * time.monotonic() - started + _GRACE_SECONDS
            if read.dropped and len(reports) + len(errands) < fewest:
                errands |= self.errands.post(protocol.EVALUATE, dict.fromkeys(spared, question))
                spared = []
        self.errands.withdraw(errands)
        return reports if len(reports) >= fewest else {}


class NetworkRace(Race, RelayGrid):
    """It is its wiretap's grid, so that each request is made as in any round, and only the waiting differs."""

    def __init__(
        self,
        outstanding: Outstanding,
        assignment: Assignment,
        absent: Mapping[int, str],
        wiretap: Callable[[RelayGrid, Assignment], Wiretap],
    ) -> None:
        super().__init__(outstanding.plan, assignment, absent)
        self.outstanding, self.errands, self.owed = outstanding, outstanding.errands, outstanding.owed
        self._wiretap, self._racing = wiretap(self, assignment), set[int]()
        self.errands.listen(0)
        for client in absent.keys() & self.owed.keys():
            self.errands.withdraw({client: self.owed.pop(client).errand})

    def awaited(self) -> dict[int, int]:
        return super().awaited() | {client: own.assignment.round for client, own in self.owed.items()}

    def order(self, orders: Orders) -> Tensors | None:
        # Simulated attackers who must be briefed or lent a memory are waited for.
        briefed = [] if orders.knowledge is None and orders.memory is None else orders.attacking
        self._racing = {*orders.honest, *orders.attacking} - {*briefed}
        lent = self._wiretap.order(orders)
        for client in briefed:
            errand = Errand(protocol.TRAIN, None, True, self._wiretap.answers.pop(client, None))
            self.owed[client] = _Owed(errand, self.assignment, self.not_before(client))
        self._screen_arrived()
        return lent

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        errands = self.errands.post(kind, requests)
        for client in self._racing & errands.keys():
            self.owed[client] = _Owed(errands.pop(client), self.assignment, self.not_before(client))
        return self.errands.answers_to(errands)

    def rehearsals(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        return self._wiretap.overhear(clients)

    def audible(self, clients: Sequence[int]) -> dict[int, Parcel]:
        """Attackers take their places first, and hear the honest clients who fill the rest."""
        self.close(promised=0 if rounds_late(self.plan) else len(self._attackers))
        # Late answers alone may have filled the round, and an attack that heard nobody would flatter the rule.
        enough = share_of(len(clients), min(self.plan.config.wait_for, 0.5))
        while len(self.counted.keys() & clients) < enough and (arrived := self.next_arrivals()):
            self.count(arrived)
        return {client: self.counted[client] for client in clients if client in self.counted}

    def next_arrivals(self) -> Collection[int]:
        while not (ready := self.ready()) and not self.owed.keys().isdisjoint(self.runners):
            self.errands.listen()
            self._screen_arrived()
        return ready

    def _screen_arrived(self) -> None:
        arrived = {client: self.owed.pop(client) for client in list(self.owed) if self.owed[client].errand.done}
        for version, assignment in {own.assignment.round: own.assignment for own in arrived.values()}.items():
            group = {client: own for client, own in arrived.items() if own.assignment is assignment}
            answers = {client: own.errand.answer for client, own in group.items()}
            updates = screen_updates(answers, self.plan, assignment, consume=True)
            self.take(updates, version, {client: own.not_before for client, own in group.items()})
            self.outstanding.trained.update(updates.ids)
            self.outstanding.lags |= dict.fromkeys(group, self.assignment.round - version)
