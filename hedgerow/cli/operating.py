"""`hedgerow status` and `hedgerow rollback`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.common.errors import InputError

from .console import require_server_python
from .status_text import status_text

RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run's directory.")]


def status(
    run: RunArgument, as_json: Annotated[bool, Option("--json", help="Print one JSON object, for programs.")] = False
) -> None:
    """Show how a run and each of its sites stand, live or afterwards."""
    from hedgerow.runs.status import read_status

    if (run / "sweep.json").exists():
        raise InputError(f"{run} is a sweep; use `hedgerow report`, or name one of the runs in its cells/")
    try:
        found = read_status(run, _revoked_in)
        print(json.dumps(found, indent=1) if as_json else status_text(found))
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
