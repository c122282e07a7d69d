"""Clients in other processes."""

import logging
import math
import time
from collections.abc import Callable, Collection

from flwr.app import RecordDict

from hedgerow.aggregation.screener import Screener
from hedgerow.aggregation.tolerance import fewest_replies, majority
from hedgerow.aggregation.updates import Updates
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError, excerpt, listing
from hedgerow.flower.messages import Answer
from hedgerow.flower.replies import content_of
from hedgerow.models.state import Values
from hedgerow.runs.heartbeat import Presence
from hedgerow.server import stragglers
from hedgerow.server.catching_up import CatchingUpGrid
from hedgerow.server.constants import ConstantsGrid
from hedgerow.server.errands import Errands
from hedgerow.server.loop import RoundLoop
from hedgerow.server.network_race import NetworkRace, Outstanding
from hedgerow.server.relay import RelayGrid, query
from hedgerow.server.requests import briefing, extended, read_report, request, screen_updates
from hedgerow.server.rounds import Assignment, FederatedRounds
from hedgerow.server.site_scores import Report
from hedgerow.server.wiretap import Wiretap

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 15


class GridFederation:
    def __init__(
        self,
        loop: RoundLoop,
        grid: RelayGrid,
        while_waiting: Callable[[], None] = lambda: None,
        expected: set[int] | None = None,
    ) -> None:
        """`while_waiting` may raise, to give up on clients that cannot come. The start waits for `expected`."""
        self.plan, self.signals, self.while_waiting = loop.plan, loop.signals, while_waiting
        config = self.plan.config
        if isinstance(loop.solver, FederatedRounds) and loop.solver.downlink:
            grid = CatchingUpGrid(grid, loop.solver.downlink)
        self.grid = ConstantsGrid(grid, self.plan)
        self.fewest_replies = fewest_replies(self.plan.rule, self.plan.quorum)
        self.everyone = set(range(config.clients))
        self.expected = self.everyone if expected is None else expected
        self.timeout = config.round_timeout
        self.stragglers = stragglers.Stragglers(self.timeout)
        self._outstanding = Outstanding(self.plan, Errands(self.grid, self.stragglers))
        self._greeted: set[int] = set()
        self._failures: dict[int, str] = {}
        self._seen, self._waiting = set[int](), True

    def prepare(self) -> None:
        wanted = max(len(self.expected), self.fewest_replies)
        if self.plan.dataset.is_schema:
            # Each site hears at once whether its table fits.
            present = self._wait_for(wanted, self._greet_sites)
        else:
            # Greeted together, the clients load the data set side by side.
            self._greet(present := self._wait_for(wanted, self._present))
        if len(present - self._failures.keys()) < self.fewest_replies:
            first = self._failures[min(self._failures)]
            raise HedgerowError(f"{len(self._failures)} of {len(present)} clients cannot train; {first}")

    def _present(self) -> set[int]:
        self._seen = set(self.grid.get_node_ids())
        return set(self._seen)

    def _greet_sites(self) -> set[int]:
        """The sites that the start need not wait for. It waits for a few that must mend their tables for a round."""
        self._greet(present := self._present())
        ready = present - self._failures.keys()
        if majority(len(self.expected)) <= len(ready) < self.fewest_replies:
            # One may have left and come back mended since the last look.
            self._greeted = ready
            return ready
        return present | self._failures.keys()

    def _greet(self, present: set[int]) -> None:
        """Send newcomers the settings."""
        newcomers, self._greeted = sorted(present - self._greeted), present
        requests = dict.fromkeys(newcomers, query(briefing(self.plan)))
        answers = self.grid.exchange(protocol.QUERY, requests, self.timeout) if newcomers else {}
        for client in newcomers:
            earlier = self._failures.pop(client, None)
            if not isinstance(answer := answers.get(client), RecordDict):
                reason = excerpt(getattr(answer, "reason", "no reply"), 500)
                self._failures[client] = f"client {client} is not ready: {reason}"
                if self._failures[client] != earlier:
                    log.warning("%s", self._failures[client])

    def gather(self, assignment: Assignment) -> Updates:
        absent, wiretap = self._absent(assignment), self._wiretap(self.grid, assignment)
        asked = [client for client in assignment.clients if client not in absent]
        self.plan.adversary.direct(wiretap, assignment.round, asked, assignment.rule, assignment.values.weights)
        updates = screen_updates(self._noted(asked, wiretap.answers), self.plan, assignment, consume=True)
        updates.dropped |= absent
        # One that could not train at first may have come back mended.
        self._failures = {client: why for client, why in self._failures.items() if client not in updates.ids}
        return updates

    def race(self, assignment: Assignment) -> NetworkRace:
        self._failures = {c: why for c, why in self._failures.items() if c not in self._outstanding.trained}
        return NetworkRace(self._outstanding, assignment, self._absent(assignment), self._wiretap)

    def _absent(self, assignment: Assignment) -> dict[int, str]:
        """Why each of the round's clients that is not to be asked is left out."""
        present = self._wait_for(self.fewest_replies, self._present) & set(assignment.clients)
        resting = dict.fromkeys(self.stragglers.resting(present, self.fewest_replies), stragglers.REASON)
        return dict.fromkeys({*assignment.clients} - present, "not connected") | resting

    def _wiretap(self, grid: RelayGrid, assignment: Assignment) -> Wiretap:
        wiretap = Wiretap(grid, self.plan, assignment)
        if self.plan.dataset.is_schema:
            holds_out = assignment.round <= (self.plan.config.hold_out_rounds or math.inf)
            wiretap.request = extended(wiretap.request, {protocol.HOLD_OUT: holds_out})
        return wiretap

    def evaluate(self, round_number: int, values: Values) -> dict[int, Report]:
        present = self._present()
        asked = sorted(present - self.stragglers.resting(present, self.fewest_replies))
        question, reports = request(self.plan, round_number, values), {}
        if self.plan.config.wait_for < 1:
            return self._outstanding.reports(round_number, question, asked)
        # No later evaluation can make up for the last one, so a passing fault there gets a second chance.
        for _ in range(2 if round_number == self.plan.config.rounds else 1):
            answers = self.grid.exchange(protocol.EVALUATE, dict.fromkeys(asked, question), self.timeout)
            reports |= Screener(self._noted(asked, answers)).read(content_of).read(read_report).kept
            if len(reports) >= self.fewest_replies:
                return reports
            asked = sorted(answers.keys() - reports.keys())
        return {}

    def presence(self) -> Presence:
        presence = self.grid.inner.presence() or Presence(connected=sorted(self._seen))
        presence.resting = sorted(self.stragglers.resting(set(presence.connected), self.fewest_replies))
        presence.waiting, presence.unready = self._waiting, dict(self._failures)
        return presence

    def _noted(self, asked: Collection[int], answers: dict[int, Answer]) -> dict[int, Answer | None]:
        """Each client's answer. Those with none are noted as late."""
        self.stragglers.note(client for client in asked if client not in answers)
        return {client: answers.get(client) for client in asked}

    def _wait_for(self, wanted: int, arrived: Callable[[], set[int]]) -> set[int]:
        """Wait for `wanted` clients. At the deadline, go on if there are enough for a round."""
        limit, needed = self.plan.config.join_timeout, self.fewest_replies
        started = reminded = looked = time.monotonic()
        while len(present := arrived()) < wanted:
            self._waiting = True
            self.signals.check()
            self.while_waiting()
            missing = listing(self.everyone - present)
            # A hung client can hold up a look, so only one that began after the deadline has seen everyone in time.
            if looked - started > limit:
                if len(present) < needed:
                    raise HedgerowError(
                        f"after {limit:g} s only {len(present)} clients are connected, and a round needs {needed}; "
                        f"missing: {missing}"
                    )
                log.warning("after %g s, going on without clients %s", limit, missing)
                break
            if time.monotonic() - reminded > _REMINDER_SECONDS and self._present() <= present:
                reminded = time.monotonic()
                log.info("waiting %.0f s more for clients %s", max(limit - (reminded - started), 0), missing)
            # A look at thousands of clients takes time from their handshakes.
            time.sleep(max(0.05, len(present) / 2000))
            looked = time.monotonic()
        self._waiting = False
        return present
