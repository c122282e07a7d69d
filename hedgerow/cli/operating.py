"""`hedgerow status`, `log`, `dashboard` and `rollback`."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.common.errors import InputError
from hedgerow.common.text import printable

from .console import require_extra, require_server_python

RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run's directory.")]


def status(
    run: RunArgument, as_json: Annotated[bool, Option("--json", help="Print one JSON object, for programs.")] = False
) -> None:
    """Show how a run and each of its sites stand, live or afterwards."""
    from hedgerow.runs.status import read_status

    from .status_text import status_text

    with _reading(run):
        found = read_status(run, _revoked_in)
        print(json.dumps(found, indent=1) if as_json else status_text(found))


def log(
    run: RunArgument,
    client: Annotated[int | None, Option(metavar="ID", help="Only what concerns this client.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each event, for programs.")] = False,
) -> None:
    """Show who did what in a run, and when: starts, joins, refusals, doubts, credentials and rollbacks."""
    from hedgerow.runs.event_log import clients_of, read_log
    from hedgerow.runs.provenance import read_events
    from hedgerow.runs.records import CONFIG
    from hedgerow.runs.wording import sentence

    with _reading(run):
        events = read_log(run)
        if not (events or (run / CONFIG).exists()):
            raise InputError(f"{run} is not a run: it has no {CONFIG}")
        # An earlier release kept its few events with the provenance, to the second.
        earlier = [event for event in read_events(run) if not events or event["time"][:19] < events[0]["time"][:19]]
        for event in (event for event in earlier + events if client in (None, *clients_of(event))):
            print(json.dumps(event) if as_json else f"{printable(event['time'])}  {sentence(event)}")


def dashboard(
    run: RunArgument,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. The default is any free one.")] = 0,
) -> None:
    """Serve a live page about a running or finished run, at the address that this prints.

    The page only reads, and only that address opens it. From another host, use an SSH tunnel.
    """
    require_extra("dashboard", "starlette", "uvicorn", "jinja2")
    from hedgerow.study.dashboard.serving import serve
    from hedgerow.study.dashboard.view import View

    with _reading(run):
        (view := View(run, _revoked_in)).overview()
    serve(view, port, announce=lambda address: print(address, flush=True))


@contextmanager
def _reading(run: Path) -> Iterator[None]:
    if (run / "sweep.json").exists():
        raise InputError(f"{run} is a sweep; use `hedgerow report`, or name one of the runs in its cells/")
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the records in {run} are damaged: {error!r}") from error


def _revoked_in(credentials: Path) -> list[int] | None:
    """None where they are out of reach, as from outside the server's container."""
    from hedgerow.engines.grpc.credentials import read_roster

    try:
        return [client for client, serial in read_roster(credentials).items() if not serial]
    except InputError:
        return None


def rollback(
    run: RunArgument,
    to_round: Annotated[
        int, Option("--to", "--round", min=0, metavar="ROUND", help="The last round to keep; see `hedgerow status`.")
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="Roll back a copy, and leave RUN alone.")] = None,
) -> None:
    """Take a stopped or finished run back to an earlier round.

    What it had become is first copied to RUN/superseded/. Revoke any site with `hedgerow enroll --revoke ID`, and then
    go on with --resume.
    """
    require_server_python()
    from hedgerow.server.rollback import roll_back
    from hedgerow.study.notebook import load_run

    earlier = roll_back(load_run(run).directory, to_round, out)
    print(f"{out or run} is back at round {to_round}. The earlier result is in {earlier}")
    print(f"To go on, run the command that started it with --resume --out {shlex.quote(str(out or run))}")
