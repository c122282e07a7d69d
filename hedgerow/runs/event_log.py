"""The run's log of who did what, and when. It is only ever appended to. This needs no PyTorch."""

import getpass
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path
from typing import Any

from hedgerow.common.errors import excerpt

from .records import CONFIG

log = logging.getLogger(__name__)

EVENTS = "events.jsonl"
LOG_VERSION = 1
# Others can cause these at will. So each client, and all strangers together, get a burst of lines and then a trickle.
RATIONED = ("joined", "left", "refused", "renewed")
BURST, TRICKLE_SECONDS = 20, 600
_LONGEST_TEXT = 300

Event = dict[str, Any]


@dataclass
class _Ration:
    lines: float = BURST
    omitted: int = 0
    since: float = field(default_factory=time.monotonic)

    def take(self) -> bool:
        now = time.monotonic()
        self.lines, self.since = min(self.lines + (now - self.since) / TRICKLE_SECONDS, BURST), now
        allowed = self.lines >= 1
        self.lines -= allowed
        self.omitted += not allowed
        return allowed


_lock = threading.Lock()
_rations: dict[Path, dict[tuple[str, int | None], _Ration]] = {}


def timestamp(seconds: float | None = None) -> str:
    """Now, or a Unix time, in ISO 8601 with its zone. These sort as text."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, timezone.utc)
    return moment.isoformat("T", "milliseconds")


def account() -> str:
    """Who runs this command. A container's user may have no name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


def log_event(run: Path, event: str, *, client: int | None = None, at: float | None = None, **details: Any) -> None:
    """Append an event, from any thread. A log that cannot be written never stops the caller.

    `client` must be one of the run's own, and not a number that a stranger chose. `at` is the Unix time of an event
    that was noticed late. Details that are None are left out, and texts are cut short.
    """
    with _lock:
        if event in RATIONED:
            ration = _rations.setdefault(run, {}).setdefault((event, client), _Ration())
            if not ration.take():
                return
            details["omitted"], ration.omitted = ration.omitted or None, 0
        _append(run, {"time": timestamp(at), "event": event, "client": client} | details)


def log_omissions(run: Path) -> None:
    """Say how many rationed events have gone unrecorded since the last line of their kind."""
    with _lock:
        for (event, client), ration in _rations.pop(run, {}).items():
            if ration.omitted:
                _append(run, {"time": timestamp(), "event": "omitted", "client": client, event: ration.omitted})


def _append(run: Path, event: Event) -> None:
    event = {k: excerpt(v, _LONGEST_TEXT) if isinstance(v, str) else v for k, v in event.items() if v is not None}
    line = json.dumps(event | {"format_version": LOG_VERSION}).encode() + b"\n"
    try:
        with log_path(run).open("a+b", buffering=0) as file:
            # A power cut or a full disk may have left half a line.
            torn = file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n"
            file.write(b"\n" + line if torn else line)
            if "by" in event:
                os.fsync(file.fileno())
    except OSError as error:
        log.warning("cannot write to the log in %s: %s", run, error.strerror)


def log_path(run: Path) -> Path:
    """Hidden until the run begins: a directory whose server never got its clients still counts as empty."""
    hidden = run / f".{EVENTS}"
    return run / EVENTS if (run / EVENTS).exists() or ((run / CONFIG).exists() and not hidden.exists()) else hidden


def reveal_log(run: Path) -> None:
    with _lock, suppress(OSError):
        log_path(run).rename(run / EVENTS)


def events_after(run: Path, position: int = 0) -> Iterator[tuple[int, Event]]:
    """Each whole event from this byte on, with the position that follows it. Damaged lines are passed over."""
    try:
        file = log_path(run).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return
    with file:
        file.seek(position)
        for line in file:
            if not line.endswith(b"\n"):
                return
            position += len(line)
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(event, dict) and all(isinstance(event.get(key), str) for key in ("time", "event")):
                yield position, event


def read_log(run: Path) -> list[Event]:
    """In the order in which they happened."""
    return sorted(as_written(run), key=lambda event: event["time"])


def as_written(run: Path) -> tuple[Event, ...]:
    try:
        file = log_path(run).stat()
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return _parsed(run.absolute(), file.st_size, file.st_mtime_ns)


@lru_cache(maxsize=1)
def _parsed(run: Path, *version: int) -> tuple[Event, ...]:
    """A page or a scraper asks again and again, and the log seldom grows."""
    return tuple(event for _, event in events_after(run))


def clients_of(event: Event) -> list[int]:
    """Whom it concerns. One command that enrols or revokes a whole fleet makes one event."""
    fleet = event.get("clients")
    return [event["client"]] if "client" in event else fleet if isinstance(fleet, list) else []
