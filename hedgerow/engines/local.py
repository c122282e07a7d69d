"""The `local` engine: cohorts in this process, writing straight into the round's matrix."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from hedgerow.aggregation.stages import Malformed
from hedgerow.aggregation.updates import Updates
from hedgerow.algorithms import make_algorithm
from hedgerow.attacks.adversary import Orders
from hedgerow.attacks.attack import claimed_samples
from hedgerow.client.client import Client
from hedgerow.client.data import test_shard
from hedgerow.client.turn import Task, Turn
from hedgerow.common import protocol
from hedgerow.common.attributes import Watch
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values
from hedgerow.server.rounds import Assignment
from hedgerow.server.site_scores import Report
from hedgerow.tasks import Samples
from hedgerow.tasks.users import Users
from hedgerow.training.metrics import every_score, metrics_of
from hedgerow.training.tuning import tune_for_cpu

from .simulated_race import Recording, ReplayedRace, SimulatedRace


class LocalFederation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        samples, self.rows = plan.training_data()
        self.samples = samples.to(plan.device)
        counts = self.rows.counts if isinstance(self.rows, Users) else torch.tensor([len(own) for own in self.rows])
        # The smallest and the largest client show whether, and how, everyone can be trained.
        self.extremes = {k: self.rows[k] for k in (int(counts.argmin()), int(counts.argmax()))}
        self._median_size = int(torch.as_tensor(counts).median())
        self.trained_ahead: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        """Updates and losses for the next round, by cohort, that were computed together with other runs'."""
        self._recording = Recording(plan.config, Path(run)) if (run := plan.config.arrivals_from) else None

    def cohort(self, kind: type[Client]) -> Client:
        plan = self.plan
        cohort = kind(plan.config.training, plan.dataset, plan.state.with_statistics({}), self.samples, self.extremes)
        if plan.device.type == "cpu":
            typical = make_algorithm(plan.config.algorithm).samples_trained(cohort.settings, self._median_size, 1)
            tune_for_cpu(cohort, plan.config.per_round, typical)
        return cohort

    @cached_property
    def honest(self) -> Client:
        return self.cohort(Client)

    @cached_property
    def byzantine(self) -> Client:
        attack = self.plan.attack
        assert attack
        cohort = self.cohort(attack.mixed_into(Client))
        if not attack.has_memory:
            self.plan.adversary.watches.append(
                Watch(cohort.attack, attack.name, vars(cohort.attack).keys() - vars(attack))
            )
        return cohort

    @cached_property
    def matrix(self) -> Tensor:
        return torch.empty(self.plan.config.per_round, self.plan.layout.size, device=self.plan.device)

    def seat(self, cohort: Client, members: Sequence[int]) -> None:
        if list(members) != [shard.client for shard in cohort.shards]:
            cohort.seat({client: self.rows[client] for client in members})

    def prepare(self) -> None:
        _ = self.honest

    def gather(self, assignment: Assignment) -> Updates:
        exchange = _Exchange(self, assignment)
        self.plan.adversary.direct(
            exchange, assignment.round, assignment.clients, assignment.rule, assignment.values.weights
        )
        return exchange.updates()

    def race(self, assignment: Assignment) -> SimulatedRace:
        exchange = partial(_Exchange, self)
        if self._recording:
            return ReplayedRace(self.plan, assignment, exchange, self._recording.of_round(assignment.round))
        return SimulatedRace(self.plan, assignment, exchange)

    @cached_property
    def test_shards(self) -> dict[int, Samples]:
        shards = (test_shard(self.plan.dataset, self.plan.config, k) for k in range(self.plan.config.clients))
        return {client: shard.to(self.plan.device) for client, shard in enumerate(shards) if len(shard.labels)}

    def evaluate(self, round_number: int, values: Values) -> dict[int, Report]:
        plan, reports = self.plan, {}
        if plan.config.privacy_noise:
            # As on every engine, private clients keep their scores.
            return reports
        metrics = metrics_of(plan.config.metrics, plan.dataset)
        for client, shard in self.test_shards.items():
            scores = every_score(metrics, plan.state.load(values), plan.dataset, shard)
            reports[client] = len(shard.labels), {key: value for key, value in scores.items() if math.isfinite(value)}
        return reports

    def presence(self) -> None:
        return None


class _Exchange:
    """One round. The attackers have the first rows of the matrix, so that each cohort's rows are together."""

    def __init__(self, federation: LocalFederation, assignment: Assignment) -> None:
        self.federation, self.assignment, clients = federation, assignment, assignment.clients
        attackers = federation.plan.adversary.attacking(assignment.round, clients)
        self.places = {client: place for place, client in enumerate(dict.fromkeys([*attackers, *clients]))}
        samples = {k: len(federation.rows[k]) for k in clients}
        samples |= {k: claimed_samples(federation.plan.attack, samples[k]) for k in attackers}
        matrix = federation.matrix[: len(clients)]
        self.result = Updates(list(clients), matrix, samples, versions=[assignment.round] * len(clients))
        self.losses: list[tuple[Sequence[int], Tensor]] = []
        self.refused: dict[int, str] = {}

    def order(self, orders: Orders) -> Tensors | None:
        plan, threads = self.federation.plan, torch.get_num_threads()
        if not plan.stages.compresses:
            return self._order(orders)
        # Rounding depends on the number of threads, and a sign would magnify it. So use as many as a networked client.
        torch.set_num_threads(plan.config.client_cpus)
        try:
            return self._order(orders)
        finally:
            torch.set_num_threads(threads)

    def _order(self, orders: Orders) -> Tensors | None:
        federation, lent = self.federation, None
        if members := self._still_to_train(orders.honest):
            turn = self._turn(federation.honest, members)
            turn.train()
            self._keep(members, turn)
        if members := orders.rehearsing:
            turn = self._turn(federation.byzantine, members)
            turn.rehearse()
            self._carry(members, turn)
        if (members := self._still_to_train(orders.attacking)) and (attack := federation.plan.attack):
            turn = self._turn(federation.byzantine, members)
            lent = turn.attack(attack, orders)
            self._keep(members, turn)
        return lent

    def overhear(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        seen = Updates(list(clients), self._rows(clients)).without(self.refused).finite()
        return seen.ids, seen.matrix

    def updates(self) -> Updates:
        self.result.metrics = {
            client: {protocol.LOSS: loss}
            for members, losses in self.losses
            for client, loss in zip(members, losses.tolist(), strict=True)
            if math.isfinite(loss)
        }
        # In order of id, so that a row's place does not give an attacker away.
        if (order := [self.places[client] for client in self.result.ids]) != sorted(order):
            self.result.matrix = self.result.matrix[order]
        return self.result.without(self.refused)

    def _still_to_train(self, members: Sequence[int]) -> Sequence[int]:
        if not (trained := self.federation.trained_ahead.pop(tuple(members), None)):
            return members
        self._rows(members).copy_(trained[0])
        self.losses.append((members, trained[1]))
        return ()

    def _rows(self, members: Sequence[int]) -> Tensor:
        return self.federation.matrix[self.places[members[0]] :][: len(members)]

    def _turn(self, cohort: Client, members: Sequence[int]) -> Turn:
        assignment, stages, memory = self.assignment, self.federation.plan.stages, None
        self.federation.seat(cohort, members)
        if stages.memory_size:
            nothing = assignment.values.weights.new_zeros(stages.memory_size)
            memory = torch.stack([assignment.memories.get(client, nothing) for client in members])
        task = Task(assignment.round, assignment.rate, assignment.values, memory, assignment.broadcast)
        return Turn(cohort, stages, task, self._rows(members))

    def _carry(self, members: Sequence[int], turn: Turn) -> None:
        """Each update goes through the very bytes that a network would carry."""
        if not turn.stages.encodes:
            return
        for client, update, payload in zip(members, turn.out, turn.payloads(), strict=True):
            self.refused.pop(client, None)
            try:
                update.copy_(self.federation.plan.decode(payload, client, turn.task.round, turn.task.values.weights))
            except Malformed as reason:
                self.refused[client] = str(reason)

    def _keep(self, members: Sequence[int], turn: Turn) -> None:
        self._carry(members, turn)
        self.losses += [] if turn.losses is None else [(members, turn.losses)]
        self.result.statistics |= {k: own for k, own in zip(members, turn.carried.reported, strict=False) if own}
        if turn.task.memory is not None:
            # Views would keep a whole matrix alive for one absent client.
            self.result.memories |= {k: own.clone() for k, own in zip(members, turn.task.memory, strict=True)}
