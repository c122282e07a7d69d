"""The `hedgerow` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import os
import sys
from functools import partial
from typing import Annotated

import typer

from hedgerow import __version__
from hedgerow.common.errors import HedgerowError, InputError, excerpt
from hedgerow.common.memory import explaining_out_of_memory
from hedgerow.common.terminal import guarded_terminal

from . import (
    audit,
    backdoors,
    catalogue,
    checking,
    datasets,
    deployment,
    enrolling,
    experiments,
    operating,
    studies,
    tables,
)
from .console import show_log
from .usage import OneLineUsage, PlainHelp

app = typer.Typer(
    cls=OneLineUsage, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
_command = partial(app.command, cls=PlainHelp)
_command()(experiments.run)
_command()(experiments.server)
_command()(deployment.client)
_command("check", help=checking.HELP)(deployment.client)
_command()(enrolling.enroll)
_command()(enrolling.request)
_command()(deployment.budget)
_command()(operating.status)
_command()(operating.log)
_command()(operating.dashboard)
_command()(operating.rollback)
_command()(tables.schema)
_command()(tables.predict)
_command()(tables.export)
_command()(backdoors.scan)
_command()(backdoors.trace)
_command()(backdoors.repair)
_command()(audit.audit)
_command()(studies.sweep)
_command()(studies.report)
_command()(datasets.data)
_command("list")(catalogue.list_everything)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Byzantine-robust federated learning on Flower.

    \b
    To recover or go further, with `run` or `server`:
      --resume --out RUN               continue a run that was stopped or rolled back
      --resume --out RUN --rounds N    add rounds to a finished run
      --start-from RUN|FILE            begin a new run with another's model, or a safetensors file
    """


def main() -> None:
    # gRPC's own log would get a line from every stranger.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    show_log()
    with guarded_terminal():
        _run()


def _run() -> None:
    try:
        with explaining_out_of_memory():
            app(prog_name="hedgerow")
    except HedgerowError as error:
        print(f"hedgerow: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"hedgerow: cannot use {excerpt(error.filename, 1000)}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
