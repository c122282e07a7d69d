"""Clients behind a Flower Grid."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial

from flwr.app import RecordDict
from flwr.serverapp import Grid

from ..aggregation.tolerance import fewest_replies
from ..aggregation.updates import Updates
from ..common import protocol
from ..common.errors import HedgerowError, excerpt, listing
from ..experiment.heartbeat import Presence
from ..flower.screening import Answer, read_each, read_metrics
from ..tasks.model_state import Values
from . import stragglers
from .constants import ConstantsGrid
from .loop import RoundLoop
from .reception import reception_for
from .relay import RelayGrid, query
from .requests import briefing, extended, request, screen_updates
from .rounds import Assignment
from .site_scores import Report
from .wiretap import Wiretap

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 15


class GridFederation:
    def __init__(
        self,
        loop: RoundLoop,
        grid: Grid,
        while_waiting: Callable[[], None] = lambda: None,
        expected: set[int] | None = None,
    ) -> None:
        """`while_waiting` may raise, to give up on clients that cannot come. The start waits for `expected`."""
        self.plan, self.signals, self.while_waiting = loop.plan, loop.signals, while_waiting
        config = self.plan.config
        self.grid = ConstantsGrid(grid, self.plan)
        self.fewest_replies = fewest_replies(self.plan.rule, self.plan.quorum)
        self.everyone = set(range(config.clients))
        self.expected = self.everyone if expected is None else expected
        self.timeout = config.round_timeout
        self.stragglers = stragglers.Stragglers(self.timeout)
        self.reception = reception_for(self.plan)
        self._greeted: set[int] = set()
        self._failures: dict[int, str] = {}
        self._transport, self._seen, self._waiting = grid, set[int](), True

    def prepare(self) -> None:
        wanted = max(len(self.expected), self.fewest_replies)
        present = self.reception.admit(partial(self._wait_for, wanted), self._present, self._greet)
        failures = [failure for _, failure in sorted(self._failures.items())]
        if len(present) - len(failures) < self.fewest_replies:
            raise HedgerowError(f"{len(failures)} of {len(present)} clients cannot train; {failures[0]}")
        self.reception.begin(failures)

    def _present(self) -> set[int]:
        self._seen = set(self.grid.get_node_ids())
        return set(self._seen)

    def _greet(self, present: set[int]) -> set[int]:
        """Send newcomers the settings. Returns those present, and those that came and could not train."""
        newcomers, self._greeted = sorted(present - self._greeted), present
        requests = dict.fromkeys(newcomers, query(briefing(self.plan)))
        answers = self.grid.exchange(protocol.QUERY, requests, self.timeout) if newcomers else {}
        for client in newcomers:
            self._failures.pop(client, None)
            if not isinstance(answer := answers.get(client), RecordDict):
                reason = excerpt(getattr(answer, "reason", "no reply"), 500)
                self._failures[client] = f"client {client} is not ready: {reason}"
                self.reception.not_ready(self._failures[client])
        self.reception.hear(answers)
        return present | self._failures.keys()

    def gather(self, assignment: Assignment) -> Updates:
        present = (connected := self._wait_for(self.fewest_replies, self._present)) & set(assignment.clients)
        resting = self.stragglers.resting(present, self.fewest_replies)
        asked, wiretap = sorted(present - resting), Wiretap(self.grid, self.plan, assignment)
        wiretap.request = extended(wiretap.request, self.reception.terms(assignment.round, connected))
        self.plan.adversary.direct(wiretap, assignment.round, asked, assignment.rule, assignment.values.weights)
        self.reception.hear(wiretap.answers)
        updates = screen_updates(
            self._noted(asked, wiretap.answers), self.plan, assignment.values.weights, consume=True
        )
        updates.dropped |= dict.fromkeys({*assignment.clients} - present, "not connected")
        updates.dropped |= dict.fromkeys(resting, stragglers.REASON)
        # One that could not train at first may have come back mended.
        self._failures = {client: why for client, why in self._failures.items() if client not in updates.ids}
        return updates

    def evaluate(self, round_number: int, values: Values) -> dict[int, Report]:
        present = self._present()
        asked = sorted(present - self.stragglers.resting(present, self.fewest_replies))
        requests = dict.fromkeys(asked, request(self.plan, round_number, values))
        answers = self._noted(asked, self.grid.exchange(protocol.EVALUATE, requests, self.timeout))
        reports, _ = read_each(answers, read_metrics)
        return reports if len(reports) >= self.fewest_replies else {}

    def presence(self) -> Presence:
        presence = self._transport.presence() if isinstance(self._transport, RelayGrid) else None
        presence = presence or Presence(connected=sorted(self._seen))
        presence.resting = sorted(self.stragglers.resting(set(presence.connected), self.fewest_replies))
        presence.waiting, presence.unready = self._waiting, dict(self._failures)
        return presence

    def _noted(self, asked: Collection[int], answers: dict[int, Answer]) -> dict[int, list[Answer]]:
        """Each client's answers, which are one or none. Those with none are noted as late."""
        self.stragglers.note(client for client in asked if client not in answers)
        return {client: [answers[client]] if client in answers else [] for client in asked}

    def _wait_for(self, wanted: int, arrived: Callable[[], set[int]]) -> set[int]:
        """Wait for `wanted` clients. At the deadline, go on if there are enough for a round."""
        limit, needed = self.plan.config.join_timeout, self.fewest_replies
        started = reminded = time.monotonic()
        while len(present := arrived()) < wanted:
            self._waiting = True
            self.signals.check()
            self.while_waiting()
            missing = listing(self.everyone - present)
            if time.monotonic() - started > limit:
                if len(present) < needed:
                    raise HedgerowError(
                        f"after {limit:g} s only {len(present)} clients are connected, and a round needs {needed}; "
                        f"missing: {missing}"
                    )
                log.warning("after %g s, going on without clients %s", limit, missing)
                break
            if time.monotonic() - reminded > _REMINDER_SECONDS and self._present() <= present:
                reminded = time.monotonic()
                log.info("waiting %.0f s more for clients %s", limit - (reminded - started), missing)
            time.sleep(0.05)
        self._waiting = False
        return present
