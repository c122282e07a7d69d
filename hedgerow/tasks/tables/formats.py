"""CSV, Excel and Parquet files as a grid of cells whose first row is the header, indexed by line."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame

from hedgerow.common.errors import InputError, excerpt, unknown

from .column import Percentage, text_of
from .options import FileOptions
from .schema import MAX_FEATURES
from .text import require_size

MAX_CELLS = 2**27
# The comma comes last, since a line with another separator may hold decimal commas.
_SEPARATORS = "\t;|,"
_HEADER_WITHIN = 50
# In a number's format, a quoted or escaped per cent sign is mere text, and does not multiply by 100.
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')

Merit = Callable[[list[str]], tuple[int, ...]]
"""How much a row looks like the header. The first of the best is taken."""


def delimited(path: Path, text: str, merit: Merit, lenient: bool) -> DataFrame:
    # A cell may be as long as its file.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    file, tried = io.StringIO(text.replace("\0", "")), []
    for number in range(_HEADER_WITHIN):
        start, line = file.tell(), file.readline()
        tried += [(merit(next(_records([line], mark), [])), number, start, mark) for mark in _SEPARATORS]
    _, skipped, start, separator = max(tried, key=lambda each: each[0])
    # pandas tells neither the line on which a row starts nor how many cells it had.
    file.seek(start)
    records = _records(file, separator)
    shapes = np.fromiter((n for cells in records for n in (records.line_num, len(cells))), int).reshape(-1, 2)
    if not shapes[:, 1].any():
        raise InputError(f"{path} is empty")
    lines, widths = skipped + 1 + np.append(0, shapes[:-1, 0]), shapes[:, 1]
    _require_shape(path, len(widths), widths.max(), min(MAX_CELLS, 10 * len(text) + 10**6))
    file.seek(start)
    try:
        options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        grid = pandas.read_csv(file, sep=separator, names=range(widths.max()), **options).set_axis(lines)
    except ValueError as error:
        raise InputError(f"{path} is not a table, counting its header as row 0: {excerpt(error)}") from error
    used = (widths >= min(widths.max(), 2)) | (grid[0].map(text_of) != "").to_numpy()
    grid, widths = grid[used], widths[used]
    named = 1 + max((place for place, name in enumerate(grid.iloc[0]) if name.strip()), default=0) if len(grid) else 0
    if len(grid) > 2 and (widths[1:] == widths[0] + 1).all() and grid[0][1:].is_unique and any(grid[widths[0]]):
        # R leaves the row names out of the header.
        grid.iloc[0] = ["", *grid.iloc[0, :-1]]
    for row in () if lenient else np.flatnonzero(widths < named):
        if any(map(text_of, grid.iloc[row])):
            raise InputError(
                f"{path}, line {grid.index[row]}: it has {widths[row]} of the {named} cells; complete or delete it"
            )
    return grid


def _records(lines: Iterable[str], separator: str) -> "csv._reader":  # pyright: ignore[reportAttributeAccessIssue]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def excel(path: Path, options: FileOptions, merit: Merit, limit: int) -> DataFrame:
    with _library(path, "Excel"):
        with zipfile.ZipFile(path) as archive:
            require_size(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()), limit)
        with pandas.ExcelFile(path, engine="openpyxl") as book:
            sheets = list(map(str, book.sheet_names))
            if options.sheet and options.sheet not in sheets:
                raise InputError(f"{path}: {unknown('sheet', options.sheet, sheets)}")
            sheet = options.sheet or (sheets[0] if options.reads_as_released else _sheet(path, book.book, merit))
            page = book.book[sheet]
            _require_shape(path, page.max_row or 0, page.max_column or 0, MAX_CELLS)
            grid = pandas.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
            if not options.reads_as_released:
                grid = _with_percentages(grid, page)
    if grid.empty:
        raise InputError(f"{path} is empty")
    merits = _merits(grid.itertuples(index=False), merit)
    return grid.set_axis(grid.index + 1).iloc[merits.index(max(merits)) :]


def _merits(rows: Iterable[Iterable[Any]], merit: Merit) -> list[tuple[int, ...]]:
    return [merit(list(map(text_of, row))) for row in islice(rows, _HEADER_WITHIN)]


def _sheet(path: Path, book: Any, merit: Merit) -> str:
    """The one whose header names the most of the columns that are looked for."""
    pages = {page.title: _merits(page.iter_rows(values_only=True), merit) for page in book.worksheets}
    found = {title: max(merits, default=())[:2] for title, merits in pages.items()}
    best = [title for title in found if found[title] == max(found.values())]
    if len(best) > 1 and any(found[best[0]]):
        raise InputError(f"{path} has tables on the sheets {excerpt(', '.join(best))}; choose one with sheet=NAME")
    return best[0]


def _with_percentages(grid: DataFrame, page: Any) -> DataFrame:
    """Excel stores 96% as 0.96 and a format, and pandas keeps only the number."""
    cells = grid.to_numpy(object, copy=True)
    for values, row in zip(cells, page.iter_rows(), strict=False):
        for place, cell in enumerate(row):
            if type(cell.value) in (int, float) and "%" in _LITERAL.sub("", cell.number_format or ""):
                values[place] = Percentage(cell.value)
    return DataFrame(cells, dtype=object)


def parquet(path: Path) -> DataFrame:
    """As it is stored, with its own column names."""
    with _library(path, "Parquet"):
        from pyarrow.parquet import read_metadata

        # A file and not its name, which pyarrow could take for a URL.
        with path.open("rb") as file:
            layout = read_metadata(file)
            _require_shape(path, layout.num_rows, layout.num_columns, MAX_CELLS)
            return pandas.read_parquet(file)


@contextmanager
def _library(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"to read {kind} files, install Hedgerow with its `tables` extra") from error
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"cannot read {path} as {kind}: {getattr(error, 'strerror', '') or excerpt(error)}") from error


def _require_shape(path: Path, rows: int, columns: int, limit: int) -> None:
    if rows * columns > limit:
        raise InputError(f"{path} has {rows * columns:,} cells, counting the empty ones, and the limit is {limit:,}")
    if columns > MAX_FEATURES + 1:
        raise InputError(f"{path} has {columns:,} columns, and the limit is {MAX_FEATURES:,} and a label; remove some")
