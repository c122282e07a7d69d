"""Writing what the round loop sees into the run's log: starts and ends, doubts, the quorum and the score."""

import threading
from itertools import chain
from typing import Any

from hedgerow.common.errors import HedgerowError
from hedgerow.experiment.plan import Plan
from hedgerow.observers import Observer, Record
from hedgerow.runs.event_log import account, log_event, log_omissions, reveal_log, timestamp
from hedgerow.runs.heartbeat import Presence
from hedgerow.runs.records import CONFIG, recent_metrics
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.runs.standing import EXPIRING, QUORUM_LOST, QUORUM_REGAINED, read_standing
from hedgerow.server.signs import CLEARED_AFTER, DoubtWatch, ScoreWatch
from hedgerow.server.statistics import RunStatistics
from hedgerow.server.stopping import Stopped

# A client that reconnects at once, or a quorum that comes and goes, should not ring every time.
_WAITING_BEATS, _GOOD_ROUNDS = 3, 3
_REMEMBERED_SCORES = 100


class Chronicle(Observer):
    """Entering it logs the start, and the first exit logs the end."""

    plan: Any
    directory: Any
    statistics: Any

    def __enter__(self) -> "Chronicle":
        config, self._run = self.plan.config, self.directory.path
        self._standing, self._lock = read_standing(self._run), threading.Lock()
        self._doubts, self._score = DoubtWatch(self._standing), ScoreWatch(self._standing)
        self._has_begun, self._waited, self._good_rounds = False, 0, 0
        self._log(
            event="resumed" if (self._run / CONFIG).exists() else "started",
            # A researcher's runs get published, and have no operator to name.
            by=account() if self.plan.deployed else None,
            ended="without a word, as after a kill or a power cut" if self._standing.running else None,
            round=self.statistics.rounds,
            rounds=config.rounds,
            clients=config.clients,
        )
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        log_omissions(self._run)
        totals: RunStatistics = self.statistics
        if not self._standing.running:
            return
        if isinstance(error, Stopped | GeneratorExit):
            self._log(event="stopped", round=totals.rounds, signal=str(error) or None)
        elif error:
            reason = str(error) if isinstance(error, HedgerowError) else repr(error)
            self._log(event="failed", round=totals.rounds, reason=reason)
        else:
            self._log(event="diverged" if totals.diverged else "finished", round=totals.rounds)

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        """The watches catch up on the rounds that stand, whose events are in the log already."""
        self._has_begun = True
        reveal_log(self._run)
        for record in recent_metrics(self._run, CLEARED_AFTER):
            list(self._doubts.events(record))
        for record in recent_metrics(self._run, _REMEMBERED_SCORES, holding="loss"):
            list(self._score.events(record))

    def on_round(self, record: Record) -> None:
        for event in chain(self._doubts.events(record), self._score.events(record)):
            self._log(**event)
        if record["skipped"] and not any(record["trust"]):
            self._lose_quorum(record["round"], record["skipped"])
            return
        self._good_rounds += 1
        if self._standing.quorum_lost and self._good_rounds >= _GOOD_ROUNDS:
            self._log(event=QUORUM_REGAINED, round=record["round"])

    def on_beat(self, presence: Presence) -> None:
        """From the heartbeat's thread, since no round ends while the server waits."""
        self._waited = self._waited + 1 if presence.waiting and self._has_begun else 0
        if self._waited >= _WAITING_BEATS:
            reason = f"only {len(presence.connected)} of {self.plan.config.clients} clients are connected"
            self._lose_quorum(self.statistics.rounds + 1, reason)
        for holder, end in presence.expiring.items():
            if (holder, expires := timestamp(end)) not in self._standing.expiring:
                client = int(number) if (number := holder.removeprefix("client-")).isdecimal() else None
                self._log(event=EXPIRING, client=client, holder=holder, expires=expires)

    def _lose_quorum(self, number: int, reason: str) -> None:
        with self._lock:
            self._good_rounds = 0
            if not self._standing.quorum_lost:
                self._log(event=QUORUM_LOST, round=number, reason=reason)

    def _log(self, **event: Any) -> None:
        log_event(self._run, **event)
        self._standing.note(event)
