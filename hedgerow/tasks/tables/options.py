"""What a user can say about a table, after the colon in FILE.csv:label=NAME."""

import re
from pathlib import Path
from typing import Any, Literal

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component, Registry

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
SUFFIXES = ("csv", "tsv", "txt", "parquet", "xlsx")
USUAL_LABELS = ["label", "target", "class"]


class FileOptions(Component):
    """How one file is written. Each is worked out from the file, where the file leaves no doubt."""

    path: str = ""
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    missing: str | None = None
    header: bool | None = None
    sheet: str | None = None
    person: str | None = None
    """The column that says whose row it is, or none."""
    unusual: str | None = None
    """Columns whose values are right, though they look like placeholders or seem to be in another unit."""

    reads_as_released = False
    """No option: it is `Task.reads_as_released` of the run that the file is read for."""


class TableOptions(FileOptions):
    """What its columns are for. Several names are joined with a slash."""

    label: str | None = None
    client: str | None = None
    ignore: str | None = None
    numbers: str | None = None
    categories: str | None = None
    task: Literal["classification", "regression"] = "classification"


_KINDS = Registry[FileOptions]("table")
_KINDS.register("file")(FileOptions)
_KINDS.register("table")(TableOptions)


def _split(text: str | Path) -> tuple[str, str] | None:
    found = re.fullmatch(rf"(.+\.(?:{'|'.join(SUFFIXES)}))(?::(.*))?", str(text), re.IGNORECASE)
    return found and (found[1], found[2] or "")


def names_a_table(text: str | Path) -> bool:
    return _split(text) is not None


def options_of(text: str | Path, kind: Literal["file", "table"] = "file") -> Any:
    """The options in FILE.csv:key=value."""
    if not (parts := _split(text)):
        raise InputError(f"{text} is not a table: its name must end in .{', .'.join(SUFFIXES)}")
    return _KINDS.build(f"{kind}:{parts[1]}", path=parts[0])
