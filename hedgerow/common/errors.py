"""The errors that Hedgerow explains to its user, and helpers to word them."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import groupby

from .text import printable

_LONGEST_LINE = 4000
_LONGEST_LISTING = 30


class HedgerowError(Exception):
    """A run cannot go on: a full disk, clients that never came. The command exits 1.

    Each argument is one line of the message, whatever characters the text inside it holds.
    """

    def __str__(self) -> str:
        return "\n".join(_shortened(printable(str(line))) for line in self.args)


class InputError(HedgerowError, ValueError):
    """A setting, argument or file is wrong. The command exits 2."""


class UnknownNameError(InputError):
    """A name is misspelt."""


class CannotHoldError(InputError):
    """A rule has too few clients for its f."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """An error for a misspelt name, with the nearest valid spelling."""
    name, choices = name[:100], sorted(choices)
    nearest = get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return UnknownNameError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    advice = f"choose from {', '.join(choices)}" if choices else "it has none"
    return UnknownNameError(f"unknown {kind} {name!r}; {'the manual lists them' if len(advice) > 800 else advice}")


def excerpt(text: object, limit: int = 200) -> str:
    """Another party's text, made short and printable for a log or a record."""
    try:
        whole = str(text)
    except (ValueError, RecursionError):
        # Python refuses to write out an integer of thousands of digits, or lists a thousand deep.
        whole = "..."
    return "".join(character if character.isprintable() else " " for character in whole[:limit])


def _shortened(line: str) -> str:
    """What is quoted is in the middle, and the cause may be at either end."""
    return line if len(line) <= _LONGEST_LINE else f"{line[:300]} ... {line[-300:]}"


def listing(clients: Iterable[int]) -> str:
    """A long list is given as ranges."""
    if len(ordered := sorted(clients)) <= _LONGEST_LISTING:
        return ", ".join(map(str, ordered))
    runs = ([client for _, client in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
