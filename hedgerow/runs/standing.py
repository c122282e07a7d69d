"""The troubles that the log has raised and not yet withdrawn. This needs no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path

from .event_log import Event, as_written, clients_of

DOUBTED, CLEARED = "doubted", "cleared"
QUORUM_LOST, QUORUM_REGAINED = "quorum lost", "quorum regained"
SCORE_FELL, SCORE_RECOVERED = "score fell", "score recovered"
EXPIRING = "expiring"
STARTS, ENDS = ("started", "resumed"), ("finished", "diverged", "stopped", "failed")
ALERTS = (DOUBTED, QUORUM_LOST, SCORE_FELL, EXPIRING, "diverged", "failed")


@dataclass
class Standing:
    """Each trouble is the event that raised it. The log outlives a restart, so none is raised twice."""

    doubted: dict[int, Event] = field(default_factory=dict)
    quorum_lost: Event | None = None
    score_fell: Event | None = None
    expiring: set[tuple[str, str]] = field(default_factory=set)
    """The holder and the end of each credential that was ever announced."""
    running: bool = False
    """Whether the last start has no end."""

    def note(self, event: Event) -> None:
        kind = event["event"]
        if kind == DOUBTED:
            self.doubted[event["client"]] = event
        elif kind in (CLEARED, "revoked"):
            for client in clients_of(event):
                self.doubted.pop(client, None)
        elif kind in (QUORUM_LOST, QUORUM_REGAINED, "finished"):
            self.quorum_lost = event if kind == QUORUM_LOST else None
        elif kind in (SCORE_FELL, SCORE_RECOVERED):
            self.score_fell = event if kind == SCORE_FELL else None
        elif kind == EXPIRING:
            self.expiring.add((event["holder"], event["expires"]))
        elif kind in ("rolled back", "set aside"):
            self._undo_after(event["round"])
        if kind in STARTS + ENDS:
            self.running = kind in STARTS

    def _undo_after(self, last_round: int) -> None:
        self.doubted = {client: event for client, event in self.doubted.items() if event["round"] <= last_round}
        self.quorum_lost = None
        if self.score_fell and self.score_fell["round"] > last_round:
            self.score_fell = None


def read_standing(run: Path) -> Standing:
    standing = Standing()
    for event in as_written(run):
        standing.note(event)
    return standing
