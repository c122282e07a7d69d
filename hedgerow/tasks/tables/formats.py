"""CSV, Excel and Parquet files as columns of cells."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from pandas import DataFrame

from hedgerow.common.errors import InputError, excerpt, unknown

from .column import Percentage, text_of
from .numerals import marks_shown, numeral
from .options import FileOptions
from .schema import MAX_FEATURES
from .text import require_size

MAX_CELLS = 2**27
# The comma comes last, since a line with another separator may hold decimal commas.
_SEPARATORS = "\t;|,"
_HEADER_WITHIN = 50
_SAMPLED_CELLS = 2000
_READINGS = 16
# A column with another spelling of a missing cell is read as text, with the same result.
_USUAL_GAPS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "\\N", "#N/A", "?", "-", "."]
_PLAIN = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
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


class _Text(io.TextIOWrapper):
    """Without NUL characters, at which pandas would cut a cell short."""

    def read(self, size: int | None = -1) -> str:
        return (text := super().read(size)) and (text.replace("\0", "") or self.read(size))


def _opened(path: Path, skipped: int = 0) -> _Text:
    file = _Text(path.open("rb"), encoding="utf-8-sig")
    for _ in range(skipped):
        file.readline()
    return file


def delimited(
    path: Path,
    options: FileOptions,
    merit: Merit,
    has_header: bool,
    lenient: bool,
    as_text: Callable[[str], bool],
    gaps: Collection[str],
) -> Grid:
    """`as_text` tells by a column's name that its numbers are of no use. `gaps` mark a missing cell too."""
    # A cell may be as long as its file.
    csv.field_size_limit(max(csv.field_size_limit(), size := path.stat().st_size))
    with _opened(path) as file:
        lines = (line.replace("\0", "") for line in file)
        head = list(islice(lines, _HEADER_WITHIN))
        tried = [(number, line, mark) for number, line in enumerate(head or [""]) for mark in _SEPARATORS]
        tried = [at for at in tried if at[2] in at[1] or at[2] == _SEPARATORS[0]]
        skipped, _, separator = max(tried, key=lambda at: merit(next(_records([at[1]], at[2]), [])))
        spans, widths, filled = (
            np.fromiter(chain.from_iterable(_shapes(chain(head[skipped:], lines), separator)), int).reshape(-1, 3).T
        )
    if not widths.any():
        raise InputError(f"{path} is empty")
    _require_shape(path, len(widths), width := widths.max(), min(MAX_CELLS, 10 * size + 10**6))
    with _opened(path, skipped) as file:
        records = _records((line.replace("\0", "") for line in file), separator)
        header = list(map(text_of, next(records))) if has_header else []
        sample = list(islice(records, _SAMPLED_CELLS // width + 1))
    used, first = (widths >= min(width, 2)) | (filled > 0), int(has_header)
    used[:first] = True
    lines, widths, filled = (skipped + 1 + spans.cumsum() - spans)[used], widths[used], filled[used] > 0
    marks = marks_shown(map(numeral, chain(*sample))) if separator != "," else set()
    mark = options.decimal or ("comma" if marks == {"comma"} else "point")

    def read(start: int, **how: Any) -> DataFrame:
        how |= {"sep": separator, "names": range(width), "skip_blank_lines": False, "skipinitialspace": True}
        with _opened(path, start) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
            try:
                return pandas.read_csv(file, **how)
            except (pandas.errors.ParserError, pandas.errors.EmptyDataError) as error:
                raise InputError(f"{path} is not a table, counting its header as row 0: {excerpt(error)}") from error

    @cache
    def texts(places: range | tuple[int, ...]) -> dict[Any, np.ndarray]:
        frame = read(skipped, dtype=object, na_filter=False, usecols=list(places))
        return {place: cells.to_numpy()[used][first:] for place, cells in frame.items()}

    def written(place: int) -> np.ndarray:
        """Many columns at a time, so that a wide file is not read again for each."""
        return texts(range(place % _READINGS, width, _READINGS))[place]

    gaps = [*_USUAL_GAPS, *filter(str.isalpha, gaps)]
    words = {k for row in sample for k, cell in enumerate(row) if not (cell in gaps or _PLAIN.fullmatch(cell))}
    words |= {place for place, name in enumerate(header) if as_text(name)}
    frame = read(
        skipped + spans[0] * first,
        na_values=gaps,
        keep_default_na=False,
        decimal="," if mark == "comma" and separator != "," else ".",
        # A type for some columns costs pandas a Series for every column, and a converter costs a call for every row.
        **{"converters": dict.fromkeys(words, str)} if width > len(lines) else {"dtype": dict.fromkeys(words, object)},
    )
    rows = slice(None) if used.all() else used[first:]
    columns = [cells.to_numpy()[rows] for _, cells in frame.items()]
    # Among words, it matters how a missing cell was spelt.
    lost = (pandas.isna(cells).any() if k in words else cells.dtype.kind not in "if" for k, cells in enumerate(columns))
    if again := tuple(compress(range(width), lost)):
        columns = [texts(again).get(place, cells) for place, cells in enumerate(columns)]
    if has_header and len(widths) > 2 and (widths[1:] == widths[0] + 1).all():
        last = columns[-1] if columns[-1].dtype == object else written(width - 1)
        # R leaves the row names out of the header.
        header = ["", *header] if pandas.Index(columns[0]).is_unique and any(last) else header
    named = max((place + 1 for place, name in enumerate(header or map(text_of, sample[0])) if name), default=1)
    if not lenient and (short := (widths < named) & filled & (lines > lines[0])).any():
        row = short.argmax()
        raise InputError(f"{path}, line {lines[row]}: it has {widths[row]} of the {named} cells; complete or delete it")
    header += [""] * (width - len(header)) * has_header
    return Grid(header, lines, columns, written, filled[first:], "point" if separator == "," else mark)


def _shapes(lines: Iterator[str], separator: str) -> Iterator[tuple[int, int, bool]]:
    """What pandas does not tell of each row: how many lines and cells it has, and whether any cell is filled."""
    content = re.compile(rf"[^\s\u200b\ufeff{separator}]")
    for line in lines:
        if '"' in line:
            cells = next(records := _records(chain([line], lines), separator))
            yield records.line_num, len(cells), any(map(text_of, cells))
        else:
            yield 1, line.count(separator) + (line != "\n"), bool(content.search(line))


def of_frame(header: list[str], frame: DataFrame, lines: np.ndarray, filled: np.ndarray) -> Grid:
    series = [cells for _, cells in frame.items()]
    written = lambda place: series[place].astype(object).to_numpy()  # noqa: E731
    columns = [
        cells.to_numpy(float, na_value=np.nan) if cells.dtype.kind in "iuf" else written(place)
        for place, cells in enumerate(series)
    ]
    return Grid(header, lines, columns, written, filled)


def _records(lines: Iterable[str], separator: str) -> "csv._reader":  # pyright: ignore[reportAttributeAccessIssue]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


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
            _require_shape(path, page.max_row or 0, page.max_column or 0, MAX_CELLS)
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
