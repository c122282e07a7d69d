"""A table as named columns, from a file or a DataFrame."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from pandas import DataFrame

from hedgerow.common.errors import InputError, excerpt, unknown

from . import dates, formats
from .column import DASHES, Column, text_of
from .numerals import Numbers, marks_shown, numeral
from .options import DecimalMark, FileOptions
from .schema import Schema
from .spelling import key
from .text import read_text, require_size

MAX_FILE_BYTES = 2**29
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
# Slashes part the markers, except in one such as n/k, 31/12/9999 or 9999/12/31.
_DATE = r"(?:[0-3]?\d/(?:[0-3]?\d|[a-zA-Z]{3})/\d{4}|\d{4}/[01]?\d/[0-3]?\d)\b[^/]*"
_MARKER = re.compile(rf"\b[a-zA-Z]/[a-zA-Z]\b|{_DATE}|[^/]+")
_NO_HEADER = "if it has no header, add header=false, which numbers the columns from 1, and otherwise header=true"


class TableFile:
    """`schema` says which columns to look for, and which texts mark a missing cell."""

    def __init__(
        self, names: Sequence[str], rows: DataFrame, place: str, options: FileOptions, schema: Schema | None = None
    ) -> None:
        self.origin, self.options, self.schema, self.lines = options.path, options, schema, rows.index.to_numpy()
        self.missing = [*((schema and schema.missing) or []), *_MARKER.findall(options.missing or "")]
        # Workbooks and DataFrames give every date a time.
        midnights = [
            f"{text} 00:00:00" for text in self.missing if not options.reads_as_released and dates.is_date(text)
        ]
        self.columns: dict[str, Column] = {}
        self.row_names: Column | None = None
        for number, (name, cells) in enumerate(zip(names, rows.astype(object).to_numpy().T, strict=True)):
            column = Column.of(
                name or str(number + 1), f"{self.origin}, {place}", self.lines, cells, self.missing + midnights
            )
            if key(name) in self.columns:
                raise InputError(f"{self.origin} has two columns named {excerpt(key(name), 60)!r}")
            if key(name):
                self.columns[key(name)] = column
            # A first column with no name holds the row names that pandas and R write.
            elif number:
                column.refuse(column.each(bool), "is in a column with no name; name it, or quote the cell before it")
            else:
                self.row_names = column

    @classmethod
    def of_frame(cls, frame: DataFrame, options: FileOptions, schema: Schema | None = None) -> "TableFile":
        frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame] or [])
        names = _numbered(frame) if schema and schema.header is False else list(map(text_of, frame.columns))
        return cls(names, frame.set_axis(range(1, len(frame) + 1)), "row", options, schema)

    @classmethod
    def read(
        cls,
        options: FileOptions,
        wanted: Collection[str] = (),
        schema: Schema | None = None,
        *,
        lenient: bool = False,
        empty_rows: bool = False,
    ) -> "TableFile":
        """The header is the line that names the most of `wanted`.

        `lenient` takes rows that do not look like data, and `empty_rows` those of bare separators between others.
        """
        path = Path(options.path)
        keys = {key(name) for name in (wanted if schema is None else (c.name for c in (schema.label, *schema.columns)))}
        has_header = (schema is None or schema.header is not False) if options.header is None else options.header

        def merit(cells: list[str]) -> tuple[int, ...]:
            found = len(keys.intersection(map(key, cells)))
            return (min(len(cells), 2) * bool(found), found, len(cells)) if has_header else (len(cells) > 1,)

        if (suffix := path.suffix.lower()) in (".parquet", ".xlsx"):
            require_size(path, path.stat().st_size if path.is_file() else 0, MAX_FILE_BYTES)
        if suffix == ".parquet":
            return cls.of_frame(formats.parquet(path), options, schema)
        if suffix == ".xlsx":
            grid, place = formats.excel(path, options, merit, MAX_FILE_BYTES), "row"
        else:
            grid, place = formats.delimited(path, read_text(path, MAX_FILE_BYTES), merit, lenient), "line"
        names = list(map(text_of, grid.iloc[0])) if has_header and len(grid) else _numbered(grid)
        rows = grid.iloc[1:] if has_header else grid
        used = np.array([any(map(text_of, row)) for row in rows.itertuples(index=False, name=None)], bool)
        rows = rows.loc[np.logical_or.accumulate(used[::-1])[::-1] if empty_rows else used]
        if not len(rows):
            raise InputError(f"{path} has no rows below its header")
        if has_header and not (lenient or options.header):
            _require_header(f"{path}, {place} {grid.index[0]}", names, rows, keys)
        if empty_rows and {""} != (first := set(map(text_of, rows.iloc[0]))) <= {"", "---", *DASHES}:
            raise InputError(f"{path}, {place} {rows.index[0]}: {max(first)!r} alone marks a row of units; delete it")
        if not lenient:
            _refuse_strays(f"{path}, {place}", names if has_header else [""], rows)
        return cls(names, rows, place, options, schema)

    def find(self, name: str, kind: str = "column") -> Column:
        if key(name) not in self.columns:
            raise InputError(f"{self.origin}: {excerpt(unknown(kind, name, self.columns), 400)}")
        return self.columns[key(name)]

    def find_all(self, names: str | None) -> set[str]:
        """The keys of a/b. A name may hold a slash of its own, as km/h does."""
        found, parts = set(), names.split("/") if names else []
        while parts:
            count = next((n for n in range(len(parts), 1, -1) if key("/".join(parts[:n])) in self.columns), 1)
            found.add(key(self.find("/".join(parts[:count])).name))
            del parts[:count]
        return found

    def keep(self, rows: np.ndarray) -> None:
        if not rows.all():
            self.lines = self.lines[rows]
            self.columns = {name: column.take(rows) for name, column in self.columns.items()}
            self.row_names = self.row_names and self.row_names.take(rows)

    @cached_property
    def unusual(self) -> set[str]:
        """The columns whose values are taken as they are."""
        return set(self.columns) if self.options.reads_as_released else self.find_all(self.options.unusual)

    def numbers(self, read: Numbers, unit: str | None, way_on: str) -> np.ndarray:
        return read.values(unit, self.options.decimal, self._likely_marks, way_on)

    def _likely_marks(self) -> set[DecimalMark]:
        """How the schema's author wrote numbers can raise a doubt about this file, but cannot settle one."""
        if self.decimal_marks or not (self.schema and self.schema.decimal):
            return self.decimal_marks
        if self.options.reads_as_released:
            return {self.schema.decimal}
        return {"point", "comma"} if self.schema.decimal == "comma" else set()

    def days(self, column: Column, way_on: str) -> np.ndarray:
        usual = self.schema and self.schema.dates if self.options.reads_as_released else None
        return dates.days(column, self.options.dates, usual, way_on)

    @cached_property
    def decimal_marks(self) -> set[DecimalMark]:
        """Those that the first cells of the columns leave in no doubt."""
        samples = (column.texts[~column.typed][:1000] for column in self.columns.values())
        numerals = (numeral(text) for texts in samples for text in texts if "," in text or "." in text)
        return marks_shown(numerals)


def _numbered(frame: DataFrame) -> list[str]:
    return [str(number + 1) for number in range(frame.shape[1])]


def _require_header(place: str, names: list[str], rows: DataFrame, wanted: set[str]) -> None:
    """Refuse a row of data in the header's place. A header may number its columns, as pandas does."""
    numbers = [name for name in names if (found := numeral(name)).point and not found.unit]
    if not numbers or (len(numbers) > 1 and any(numbers == [str(n + k) for n in range(len(numbers))] for k in (0, 1))):
        return
    named = [number for number, name in enumerate(names) if key(name) in wanted]
    is_a_value = _rows_with(rows, named[0], names[named[0]]).any() if named else 2 * len(numbers) >= len(names)
    if is_a_value or numbers == list(filter(None, names)):
        raise InputError(f"{place} looks like data and not a header; {_NO_HEADER}")


def _refuse_strays(place: str, names: list[str], rows: DataFrame) -> None:
    """Rows that are no samples: the header again, where files were joined, and totals at the end."""
    for line, *cells in rows.loc[_rows_with(rows, -1, names[-1])].itertuples(name=None):
        if list(map(text_of, cells)) == names:
            raise InputError(f"{place} {line} repeats the header; delete it")
    for number, text in enumerate(map(text_of, rows.iloc[-1]) if len(rows) > 2 else ()):
        if _TOTAL.fullmatch(text) and _rows_with(rows, number, text).sum() == 1:
            raise InputError(f"{place} {rows.index[-1]}: {text!r} marks a row of totals; delete it")


def _rows_with(rows: DataFrame, column: int, text: str) -> np.ndarray:
    return np.array([text_of(cell) == text for cell in rows.iloc[:, column]], bool)
