"""DataFrames, and Excel and Parquet files, as columns of cells."""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from pandas import DataFrame

from hedgerow.common.errors import InputError, excerpt, unknown

from .column import Percentage, text_of
from .options import FileOptions
from .schema import MAX_FEATURES
from .text import require_size

MAX_CELLS = 2**27
HEADER_WITHIN = 50
# In a number's format, a quoted or escaped per cent sign is mere text, and does not multiply by 100.
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')

Merit = Callable[[list[str]], tuple[int, ...]]
"""How much a row looks like the header. The first of the best is taken."""


class Grid(NamedTuple):
    header: list[str]
    lines: np.ndarray
    """Of the header if there is one, and then of each row."""
    columns: list[np.ndarray]
    """Numbers where every cell is one or is missing, and otherwise objects."""
    written: Callable[[int], np.ndarray]
    """Any column's cells as objects."""
    filled: np.ndarray
    """Which rows have a cell that is not blank."""
    mark: str | None = None
    """The decimal mark by which texts became numbers."""


def of_frame(header: list[str], frame: DataFrame, lines: np.ndarray, filled: np.ndarray) -> Grid:
    series = [cells for _, cells in frame.items()]

    def written(place: int) -> np.ndarray:
        return series[place].astype(object).to_numpy()

    columns = [
        cells.to_numpy(float, na_value=np.nan) if cells.dtype.kind in "iuf" else written(place)
        for place, cells in enumerate(series)
    ]
    return Grid(header, lines, columns, written, filled)


def excel(path: Path, options: FileOptions, merit: Merit, has_header: bool, limit: int) -> Grid:
    with _library(path, "Excel"):
        with zipfile.ZipFile(path) as archive:
            require_size(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()), limit)
        with pandas.ExcelFile(path, engine="openpyxl") as book:
            sheets = list(map(str, book.sheet_names))
            if options.sheet and options.sheet not in sheets:
                raise InputError(f"{path}: {unknown('sheet', options.sheet, sheets)}")
            sheet = options.sheet or (sheets[0] if options.reads_as_released else _sheet(path, book.book, merit))
            page = book.book[sheet]
            require_shape(path, page.max_row or 0, page.max_column or 0, MAX_CELLS)
            grid = pandas.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
            if not options.reads_as_released:
                grid = _with_percentages(grid, page)
    if grid.empty:
        raise InputError(f"{path} is empty")
    merits = _merits(grid.itertuples(index=False), merit)
    grid = grid.iloc[merits.index(max(merits)) :]
    rows = grid.iloc[int(has_header) :]
    filled = np.array([any(map(text_of, row)) for row in rows.itertuples(index=False, name=None)], bool)
    return of_frame(list(map(text_of, grid.iloc[0])) * has_header, rows, grid.index.to_numpy() + 1, filled)


def _merits(rows: Iterable[Iterable[Any]], merit: Merit) -> list[tuple[int, ...]]:
    return [merit(list(map(text_of, row))) for row in islice(rows, HEADER_WITHIN)]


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
            require_shape(path, layout.num_rows, layout.num_columns, MAX_CELLS)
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


def require_shape(path: Path, rows: int, columns: int, limit: int) -> None:
    if rows * columns > limit:
        raise InputError(f"{path} has {rows * columns:,} cells, counting the empty ones, and the limit is {limit:,}")
    if columns > MAX_FEATURES + 1:
        raise InputError(f"{path} has {columns:,} columns, and the limit is {MAX_FEATURES:,} and a label; remove some")
