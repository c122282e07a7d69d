"""Each role's lines in the World Library edition of Shakespeare, by LEAF's rules."""

import re
from collections.abc import Iterator
from pathlib import Path

from hedgerow.common.errors import InputError

# Each work opens with a year, its title and the author.
_HEADING = re.compile(r"^1[56]\d\d\s*\n\s*(\S.*?)\s*\n\s*by William Shakespeare\s*$", re.MULTILINE)
_POEMS = ("THE SONNETS", "A LOVER'S COMPLAINT")
_SPEAKER = r"([A-Za-z][A-Za-z ]*)\. (.*)"
_FEWEST_LINES = 3


def read_roles(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each role's name, play and text."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not (headings := list(_HEADING.finditer(text))):
        raise InputError(f"{path} is not the World Library edition of the complete works, which LEAF uses")
    # LEAF ends a play only at the next one's author.
    for heading, end in zip(headings, [*(later.end(1) for later in headings[1:]), None], strict=True):
        title, play = heading[1], text[heading.end() : end]
        for role, lines in _lines_by_role(play).items() if title not in _POEMS else ():
            if len(lines) >= _FEWEST_LINES:
                yield _name(f"{title} {role}"), _name(title), re.sub(" +", " ", " ".join(lines) + " ")


def _lines_by_role(play: str) -> dict[str, list[str]]:
    """A speech starts at its speaker's name, and takes every line indented by four spaces or more until the next.

    As in LEAF, that includes the stage directions.
    """
    # The Comedy of Errors alone has its speakers at the margin. There, a speech takes every line.
    indented, flush = (len(re.findall(f"^{margin}{_SPEAKER}", play, re.MULTILINE)) for margin in ("  ", ""))
    margin = "" if flush > indented else "  "
    roles: dict[str, list[str]] = {}
    speech = None
    for line in play.splitlines():
        if not margin and re.match(r"<|ACT [A-Z ]*\. ", line, re.IGNORECASE):
            speech = None
        elif opening := re.match(margin + _SPEAKER, line):
            speech = roles.setdefault(opening[1].upper(), [])
            speech.append(opening[2])
        elif speech is not None and line.startswith(2 * margin):
            speech.append(line)
    return roles


def _name(text: str) -> str:
    return re.sub(r"\W", "_", text)
