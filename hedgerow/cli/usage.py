"""Plain help, and mistakes in the command line reported like any other wrong input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from hedgerow.common.errors import InputError

# Typer does not export this base class, and some releases bring their own copy of Click.
_UsageError: Any = typer.BadParameter.__base__


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        # Click shows the help for an empty command line by raising this.
        if type(error).__name__ == "NoArgsIsHelpError":
            raise
        command = error.ctx.command_path if error.ctx else "hedgerow"
        raise InputError(f"{error.format_message()} (see `{command} --help`)") from None


class PlainHelp(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        # Typer escapes "[default: ...]" and "[required]" for Rich, even when Rich does not print the help.
        return super().get_help(ctx).replace("\\[", "[")


class OneLineUsage(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _in_one_line():
            return super().invoke(ctx)
