"""A federated round: model, algorithm, clients, adversary, screening, rule, server step."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

from torch import Tensor

from hedgerow.aggregation.evidence import Evidence
from hedgerow.aggregation.statistics import median_statistics
from hedgerow.aggregation.step import Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.algorithms import Algorithm
from hedgerow.algorithms.solver import Abandonable, Played, Solver, stepped
from hedgerow.common.attributes import Watch
from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, plugin_draws
from hedgerow.common.tensors import Tensors, placed
from hedgerow.experiment.participation import drawn
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values
from hedgerow.numerics.geometry import cosines, gram
from hedgerow.runs.heartbeat import Presence
from hedgerow.server.assignment import Assignment
from hedgerow.server.costs import Costs
from hedgerow.server.downlink import Downlink
from hedgerow.server.late_updates import LateUpdates
from hedgerow.server.race import Race
from hedgerow.server.signs import relative_lengths
from hedgerow.server.site_scores import Report
from hedgerow.server.trusted_data import TrustedData
from hedgerow.strategies import RoundContext
from hedgerow.strategies.hooks import watches_on
from hedgerow.strategies.state import entries_under, prefixed


class Federation(Protocol):
    """The clients, however they are reached."""

    def prepare(self) -> None:
        """Return once the clients are there and have loaded their data."""

    def gather(self, assignment: Assignment) -> Updates: ...

    def race(self, assignment: Assignment) -> Race:
        """In place of `gather`, where a round does not wait for everyone."""
        ...

    def evaluate(self, round_number: int, values: Values) -> Mapping[int, Report]:
        """The clients' own evaluations; none if too few gave one."""
        ...

    def presence(self) -> Presence | None:
        """For the heartbeat, which asks from another thread."""


class FederatedRounds(Solver):
    def __init__(self, plan: Plan, algorithm: Algorithm) -> None:
        super().__init__(plan)
        config, self.algorithm = plan.config, algorithm
        self.stepper = Stepper(
            plan.rule, config.weighted, config.weight_cap, plan.quorum, config.server_momentum, algorithm.server_step
        )
        if plan.keeps_evidence:
            self.stepper.evidence = Evidence(config.evidence_megabytes)
        self.memories: dict[int, Tensor] = {}
        self.late = LateUpdates() if config.wait_for < 1 else None
        self.trusted = TrustedData(plan, algorithm) if plan.rule.trusted_samples else None
        self.downlink = Downlink(plan, self.values) if plan.stages.compresses else None
        self.values = self.downlink.first if self.downlink else self.values
        self.costs = Costs(plan, algorithm, self.downlink)
        self._watches = [*watches_on(plan.rule), Watch(algorithm, algorithm.name)]
        self._draws = partial(plugin_draws, algorithm, plan.rule.key, Purpose.PLUGIN_SERVER, device=plan.device)

    def play(self, number: int, federation: Federation, abandonable: Abandonable) -> Played:
        plan, config = self.plan, self.plan.config
        clients, rate = drawn(config, number), self.algorithm.server_rate(config, number)
        with abandonable():
            with self._draws(1, number):
                broadcast = self._broadcast()
            server = self.trusted and self.trusted.in_round(number, self.values, self.memories, broadcast)
            model = self.values.weights[: plan.layout.trained]
            context = RoundContext(round=number, layers=plan.layout.layers, model=model, server=server)
            work = config.rate(number), self.memories, broadcast, plan.rule.in_round(context)
            assignment, arrivals, late = Assignment(number, clients, self.values, *work), {}, self.late
            if late:
                updates, clients, arrivals, late = late.close_round(federation.race(assignment))
            else:
                updates = federation.gather(assignment)
        self.late = late
        played = Played(clients, attackers=plan.adversary.attacking(number, clients), extras=arrivals)
        if config.record_cosines and config.evaluates(number) and (usable := updates.finite()).ids:
            matrix = cosines(gram(usable.matrix)).round(4).tolist()
            played.extras["cosines"] = {"clients": usable.ids, "matrix": matrix}
        plan.adversary.disguise(number, updates.ids, updates.matrix, plan.rule)
        if plan.deployed:
            played.extras["lengths"] = relative_lengths(updates, plan.layout.trained)
        with self._draws(0, number):
            outcome = self.stepper.step(updates, self.values.weights, plan.layout.trained, rate, context)
        played.outcome = outcome
        played.costs = self.costs.of_round(number, played, self.values)
        if outcome.change is not None:
            if updates.statistics:
                reports = [updates.statistics.get(client, {}) for client in outcome.trust]
                outcome.statistics = median_statistics(reports, {**plan.state.watched, **self.values.statistics})
            self.memories |= {client: own for client, own in updates.memories.items() if client in outcome.trust}
            self.memories |= server.new_memory() if server else {}
            after = stepped(self.values, outcome)
            self.values = self.downlink.moved(self.values, after, outcome.change) if self.downlink else after
        plan.adversary.end_round()
        return played

    def _broadcast(self) -> Tensor | None:
        if not self.algorithm.broadcasts:
            return None
        clients, trained = self.plan.config.clients, self.plan.layout.trained
        # The stages keep their memories after the algorithm's.
        memories = [own[:trained] for client, own in sorted(self.memories.items()) if client < clients]
        return self.algorithm.broadcast(memories, self.plan) if memories else None

    def state(self) -> dict[str, Tensor]:
        memories = {f"memory.{client}": own for client, own in self.memories.items()}
        state = self.stepper.state() | memories | prefixed("attack.", self.plan.adversary.state())
        state |= prefixed("late.", self.late.state() if self.late else {})
        state |= prefixed("downlink.", self.downlink.state() if self.downlink else {})
        for key in (key for key, value in state.items() if not isinstance(value, Tensor)):
            raise InputError(f"the state {key} must be a tensor to be checkpointed, not {type(state[key]).__name__}")
        return state

    def restore(self, state: Tensors) -> None:
        self.stepper.restore(state)
        self.memories = {int(k): own.to(self.plan.device) for k, own in entries_under("memory.", state).items()}
        if late := entries_under("late.", state):
            self.late = LateUpdates.restored(late, self.plan.device)
        if self.downlink:
            self.downlink.restore(entries_under("downlink.", state))
        memory = entries_under("attack.", state)
        # A run that was saved on a CPU says nothing about where each tensor belongs.
        saved_on_host = not any(tensor.is_cuda for tensor in memory.values())
        self.plan.adversary.restore(placed(memory, self.plan.device) if saved_on_host else memory)

    def undeclared_memory(self) -> str | None:
        return next((watch.name for watch in (*self._watches, *self.plan.adversary.watches) if watch.changed), None)
