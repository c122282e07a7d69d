import hashlib
import json
import logging
import os
import threading
from contextlib import suppress
from http.client import HTTPException
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from hedgerow.common.errors import HedgerowError, InputError, listing
from hedgerow.common.files import write_atomically
from hedgerow.experiment.plan import Plan
from hedgerow.runs.event_log import LOG_VERSION, Event, events_after
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.runs.standing import ALERTS, STARTS
from hedgerow.runs.wording import sentence

from .observer import OBSERVERS, Observer

log = logging.getLogger(__name__)

VARIABLE = "HEDGEROW_WEBHOOK"
_LOOK_SECONDS, _TIMEOUT_SECONDS, _LONGEST_PAUSE, _FAREWELL_SECONDS = 0.25, 10, 300, 3
_MOST_IN_A_POST, _MOST_SENTENCES = 500, 3
# These say that the message is at fault, so sending it again would only hold up the next.
_HOPELESS = (400, 413, 422)


@OBSERVERS.register("webhook")
class Webhook(Observer):
    """Posts each alert once, as JSON, to the address in the variable HEDGEROW_WEBHOOK or in `file`."""

    file: str = ""

    def open(self, plan: Plan, directory: RunDirectory) -> None:
        address = self._address()
        self._courier = _Courier(directory.path, address, hashlib.sha256(self.file.encode()).hexdigest()[:8])
        self._courier.start()
        log.info("alerts go to a webhook at %s", urlsplit(address).hostname)

    def close(self) -> None:
        self._courier.closing.set()
        self._courier.join(_FAREWELL_SECONDS)

    def _address(self) -> str:
        """It is often a secret, so it is no parameter, which the run would store, and no message repeats it."""
        source = self.file or f"the variable {VARIABLE}"
        try:
            address = (Path(self.file).read_text() if self.file else os.environ.get(VARIABLE, "")).strip()
            parts = urlsplit(address)
            plain = address.isascii() and address.isprintable() and " " not in address and not parts.username
            if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return address
        except OSError as error:
            raise InputError(f"webhook: cannot read {self.file}: {error.strerror}") from None
        except ValueError:
            pass
        raise InputError(f"webhook: {source} must hold one http or https address, with no user name")


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET, and the alert would pass for delivered."""

    def redirect_request(self, *_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        return None


class _Courier(threading.Thread):
    """Follows the log, so that a round never waits for it. A bookmark in the run lets it go on after a restart."""

    def __init__(self, run: Path, address: str, name: str) -> None:
        super().__init__(daemon=True)
        self.folder, self.closing, self._address = run, threading.Event(), address
        self._bookmark, self._failures = run / f".webhook-{name}.json", 0
        try:
            self._position = int(json.loads(self._bookmark.read_bytes())["position"])
        except (OSError, ValueError, KeyError, TypeError):
            # A new receiver is spared the past.
            self._mark(max((end for end, event in events_after(run) if event["event"] in STARTS), default=0))

    def run(self) -> None:
        while not self.closing.wait(min(_LOOK_SECONDS * 2**self._failures, _LONGEST_PAUSE)):
            self._deliver()
        self._deliver()

    def _deliver(self) -> None:
        while news := list(islice(events_after(self.folder, self._position), _MOST_IN_A_POST)):
            # Many clients may be doubted in one round, and they make one message.
            for (kind, _), group in groupby(news, lambda item: (item[1]["event"], item[1].get("round"))):
                ends, events = zip(*group, strict=True)
                if kind not in ALERTS:
                    self._position = ends[-1]
                elif self._post(_message(self.folder.resolve().name, events)):
                    self._mark(ends[-1])
                else:
                    return

    def _post(self, message: dict[str, Any]) -> bool:
        request = Request(self._address, json.dumps(message).encode(), {"Content-Type": "application/json"})
        request.add_header("User-Agent", "hedgerow")
        try:
            build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
        except (OSError, HTTPException, ValueError) as error:
            # Only the kind of error, since its text may quote the address.
            status = error.code if isinstance(error, HTTPError) else None
            cause = f"status {status}" if status else type(getattr(error, "reason", error)).__name__
            if status not in _HOPELESS:
                if not self._failures:
                    log.warning("the webhook did not take an alert (%s); it will be sent again", cause)
                self._failures = min(self._failures + 1, 20)
                return False
            log.warning("the webhook refused an alert (%s): %s", cause, message["text"])
        self._failures = 0
        return True

    def _mark(self, position: int) -> None:
        self._position = position
        with suppress(HedgerowError):
            write_atomically(self._bookmark, json.dumps({"format_version": LOG_VERSION, "position": position}).encode())


def _message(run: str, events: tuple[Event, ...]) -> dict[str, Any]:
    """Chat services show `text`. A failure's reason may quote a client or a path, so it stays in the log."""
    events = tuple({k: v for k, v in e.items() if (e["event"], k) != ("failed", "reason")} for e in events)
    first, clients = events[0], [event["client"] for event in events if "client" in event]
    text = " ".join(map(sentence, events[:_MOST_SENTENCES]))
    if rest := clients[_MOST_SENTENCES:]:
        text += f" The same goes for {len(rest)} more: {listing(rest[:20])}{', ...' if rest[20:] else '.'}"
    return {
        "format_version": LOG_VERSION,
        "id": hashlib.sha256(json.dumps([run, events]).encode()).hexdigest()[:16],
        "alert": first["event"],
        "run": run,
        "time": first["time"],
        "round": first.get("round"),
        "clients": clients,
        "text": f"Hedgerow, {run}: {text}",
    }
