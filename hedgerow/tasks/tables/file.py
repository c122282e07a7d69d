"""A table as named columns, from a file or a DataFrame."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from pandas import DataFrame

from hedgerow.common.errors import InputError, excerpt, unknown

from . import dates, formats
from .column import DASHES, MISSING, Column, Parsed, text_of
from .delimited import Delimited
from .numerals import Numbers, marks_shown, numeral
from .options import DecimalMark, FileOptions
from .schema import Schema
from .spelling import key, loose, whole_number
from .text import reading, require_size

MAX_FILE_BYTES = 2**29
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
# Slashes part the markers, except in one such as n/k, 31/12/9999 or 9999/12/31.
_DATE = r"(?:[0-3]?\d/(?:[0-3]?\d|[a-zA-Z]{3})/\d{4}|\d{4}/[01]?\d/[0-3]?\d)\b[^/]*"
_MARKER = re.compile(rf"\b[a-zA-Z]/[a-zA-Z]\b|{_DATE}|[^/]+")
_LONGEST_NAME = 1000
_LETTER = re.compile(r"[^\x00-@]")
_NO_HEADER = "if it has no header, add header=false, which numbers the columns from 1, and otherwise header=true"


class TableFile:
    """`schema` says which columns to look for, and which texts mark a missing cell."""

    def __init__(
        self, names: Sequence[str], columns: list[Column], options: FileOptions, schema: Schema | None
    ) -> None:
        self.origin, self.options, self.schema = options.path, options, schema
        self.lines, self.missing = columns[0].lines if columns else np.zeros(0, int), _markers(options, schema)
        self.columns: dict[str, Column] = {}
        self.row_names: Column | None = None
        # Where the other decimal mark is about, only its text tells whether 1.234 is in doubt.
        others = _marks(column for column in columns if not isinstance(column, Parsed))
        others |= {"comma"} & {schema and schema.decimal}
        for number, (name, column) in enumerate(zip(names, columns, strict=True)):
            if (
                isinstance(column, Parsed)
                and column.mark
                and {*([options.decimal] if options.decimal else others)} - {column.mark}
            ):
                column = column.written
            if key(name) in self.columns:
                raise InputError(f"{self.origin} has two columns named {excerpt(key(name), 60)!r}")
            if key(name):
                self.columns[key(name)] = column
            # A first column with no name holds the row names that pandas and R write.
            elif number:
                column.written.refuse(
                    column.written.each(bool), "is in a column with no name; name it, or quote the cell before it"
                )
            else:
                self.row_names = column

    @classmethod
    def of_frame(cls, frame: DataFrame, options: FileOptions, schema: Schema | None = None) -> "TableFile":
        frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame] or [])
        header = [] if schema and schema.header is False else list(map(text_of, frame.columns))
        grid = formats.of_frame(header, frame, np.arange(len(frame) + 1), np.ones(len(frame), bool))
        return cls(*_columns(grid, "row", grid.filled, options, schema), options, schema)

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

        # A quantity has many different values, which are quicker to read as numbers.
        is_quantity = not schema.label.classes if schema else getattr(options, "task", "") == "regression"
        texts = set() if is_quantity else {key(schema.label.name)} if schema else set(keys)
        texts |= {key(column.name) for column in (schema.columns if schema else ()) if column.type == "category"}
        may_be_name = bool if not all(map(_LETTER.search, keys)) else _LETTER.search

        def merit(cells: list[str]) -> tuple[int, ...]:
            found = len(
                keys.intersection(key(cell) for cell in filter(may_be_name, cells) if len(cell) < _LONGEST_NAME)
            )
            return (min(len(cells), 2) * bool(found), found, len(cells)) if has_header else (len(cells) > 1,)

        if (suffix := path.suffix.lower()) in (".parquet", ".xlsx"):
            require_size(path, path.stat().st_size if path.is_file() else 0, MAX_FILE_BYTES)
        if suffix == ".parquet":
            return cls.of_frame(formats.parquet(path), options, schema)
        if suffix == ".xlsx":
            grid, place = formats.excel(path, options, merit, has_header, MAX_FILE_BYTES), "row"
        else:
            with reading(path, MAX_FILE_BYTES):
                file, place, gaps = Delimited(path, merit, has_header), "line", _markers(options, schema)
                grid = file.grid(lambda name: key(name) in texts, gaps, options.decimal, lenient)
        if not grid.filled.any():
            raise InputError(f"{path} has no rows below its header")
        rows = np.logical_or.accumulate(grid.filled[::-1])[::-1] if empty_rows else grid.filled
        names, columns = _columns(grid, place, rows, options, schema)
        if has_header and not (lenient or options.header):
            _require_header(f"{path}, {place} {grid.lines[0]}", names, columns, keys)
        if empty_rows:
            _refuse_units(columns)
        if not lenient:
            _refuse_strays(grid.header, columns)
        return cls(names, columns, options, schema)

    def find(self, name: str, kind: str = "column", *, parsed: bool = False) -> Column:
        """As it is written, unless its `parsed` numbers will do."""
        if key(name) not in self.columns:
            raise InputError(f"{self.origin}: {excerpt(unknown(kind, name, self.columns), 400)}")
        return self.columns[key(name)] if parsed else self.columns[key(name)].written

    def find_all(self, names: str | None) -> set[str]:
        """The keys of a/b. A name may hold a slash of its own, as km/h does."""
        found, parts = set(), names.split("/") if names else []
        while parts:
            count = next((n for n in range(len(parts), 1, -1) if key("/".join(parts[:n])) in self.columns), 1)
            found.add(key(self.find("/".join(parts[:count]), parsed=True).name))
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
        if isinstance(read.column, Parsed):
            return read.column.cells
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
        return dates.days(column.written, self.options.dates, usual, way_on)

    @cached_property
    def decimal_marks(self) -> set[DecimalMark]:
        """Those that the first cells of the columns leave in no doubt."""
        parsed = (column for column in self.columns.values() if isinstance(column, Parsed) and column.mark)
        marks = _marks(column for column in self.columns.values() if not isinstance(column, Parsed))
        return marks | next(filter(None, (_marks([column.written]) for column in parsed)), set())


def _marks(columns: Iterable[Column]) -> set[DecimalMark]:
    texts = (text for column in columns for text in column.first_texts(1000))
    return marks_shown(numeral(text) for text in texts if "," in text or "." in text)


def _markers(options: FileOptions, schema: Schema | None) -> list[str]:
    return [*((schema and schema.missing) or []), *_MARKER.findall(options.missing or "")]


def _columns(
    grid: formats.Grid, place: str, rows: np.ndarray, options: FileOptions, schema: Schema | None
) -> tuple[list[str], list[Column]]:
    """The names, and these rows of each column."""
    markers, numbered = _markers(options, schema), [str(number + 1) for number in range(len(grid.columns))]
    # Workbooks and DataFrames give every date a time.
    midnights = [f"{text} 00:00:00" for text in markers if not options.reads_as_released and dates.is_date(text)]
    missing, lines = MISSING | set(map(loose, markers + midnights)), grid.lines[len(grid.lines) - len(rows) :]
    whole = [number for number in map(whole_number, markers) if number is not None]
    # Only its text tells whether a cell is a marker such as 99.9.
    parses = not any(any(numeral(text)[:2]) and whole_number(text) is None for text in markers)
    names, columns, place, every_row = grid.header or numbered, [], f"{options.path}, {place}", rows.all()
    for number, cells in enumerate(grid.columns):
        name, written = names[number] or numbered[number], partial(grid.written, number)
        if cells.dtype == object:
            column = Column(name, place, lines, cells, missing)
        else:
            values = np.where(np.isin(cells, whole), np.nan, cells) if whole else cells.astype(float, copy=False)
            column = Parsed(name, place, lines, values, missing, written, grid.mark if cells.dtype == float else None)
            # Not if it is empty, or has an infinity or an id that a float would round.
            if not (parses and np.fmax.reduce(np.abs(values), initial=np.nan) < 2**53):
                column = column.written
        columns.append(column if every_row else column.take(rows))
    return names, columns


def _require_header(place: str, names: list[str], columns: list[Column], wanted: set[str]) -> None:
    """Refuse a row of data in the header's place. A header may number its columns, as pandas does."""
    numbers = [name for name in names if (found := numeral(name)).point and not found.unit]
    if not numbers or (len(numbers) > 1 and any(numbers == [str(n + k) for n in range(len(numbers))] for k in (0, 1))):
        return
    named = [number for number, name in enumerate(names) if key(name) in wanted]
    is_a_value = columns[named[0]].rows_with(names[named[0]]).any() if named else 2 * len(numbers) >= len(names)
    if is_a_value or numbers == list(filter(None, names)):
        raise InputError(f"{place} looks like data and not a header; {_NO_HEADER}")


def _refuse_units(columns: list[Column]) -> None:
    if any(isinstance(column, Parsed) and not np.isnan(column.cells[0]) for column in columns):
        return
    if {""} != (first := {text_of(column.written.cells[0]) for column in columns}) <= {"", "---", *DASHES}:
        raise InputError(
            f"{columns[0].place} {columns[0].lines[0]}: {max(first)!r} alone marks a row of units; delete it"
        )


def _refuse_strays(header: list[str], columns: list[Column]) -> None:
    """Rows that are no samples: the header again, where files were joined, and totals at the end."""
    place, lines = columns[0].place, columns[0].lines
    repeats = np.full(len(lines), bool(header))
    for name, column in sorted(zip(header, columns, strict=False), key=lambda pair: isinstance(pair[1], Parsed)):
        if not (repeats := repeats & column.rows_with(name)).any():
            break
    if repeats.any():
        raise InputError(f"{place} {lines[repeats.argmax()]} repeats the header; delete it")
    for column in columns if len(lines) > 2 else ():
        text = "" if isinstance(column, Parsed) else text_of(column.cells[-1])
        if _TOTAL.fullmatch(text) and column.rows_with(text).sum() == 1:
            raise InputError(f"{place} {lines[-1]}: {text!r} marks a row of totals; delete it")
