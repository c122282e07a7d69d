"""Showing text that somebody else wrote, and lengths of time."""

import re
from datetime import timedelta

# C0 and C1 controls, line separators, the marks that reorder text, and bytes that were not UTF-8.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Control characters other than those in `keep` are spelt out, as `\\x1b`; tabs and line ends become spaces."""

    def shown(found: re.Match[str]) -> str:
        character = found[0]
        return character if character in keep else " " if character in "\t\n" else ascii(character)[1:-1]

    return _CONTROL.sub(shown, text.replace("\r\n", "\n"))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
