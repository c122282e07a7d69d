"""A CSV file. pandas parses its columns, and reads again as text those that it cannot parse or that are asked for."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from hedgerow.common.errors import InputError, excerpt

from .column import text_of
from .formats import HEADER_WITHIN, MAX_CELLS, Grid, Merit, require_shape
from .numerals import marks_shown, numeral
from .options import DecimalMark

# The comma comes last, since a line with another separator may hold decimal commas.
_SEPARATORS = "\t;|,"
_SAMPLED_CELLS = 2000
_READINGS = 16
# A column with another spelling of a missing cell is read as text, with the same result.
_USUAL_GAPS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "\\N", "#N/A", "?", "-", "."]
_PLAIN = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


class _Text(io.TextIOWrapper):
    """Without NUL characters, at which pandas would cut a cell short."""

    def read(self, size: int | None = -1) -> str:
        return (text := super().read(size)) and (text.replace("\0", "") or self.read(size))

    def lines(self) -> Iterator[str]:
        return (line.replace("\0", "") for line in self)


class Delimited:
    def __init__(self, path: Path, merit: Merit, has_header: bool) -> None:
        self.path, self.stamp, self.first = path, _stamp(path), int(has_header)
        # A cell may be as long as its file.
        csv.field_size_limit(max(csv.field_size_limit(), size := self.stamp[0]))
        with self._opened(0) as file:
            head = list(islice(file.lines(), HEADER_WITHIN))
        tried = [(k, line, mark) for k, line in enumerate(head or [""]) for mark in _SEPARATORS if mark in line + "\t"]
        skipped, _, self.separator = max(tried, key=lambda at: merit(next(_records([at[1]], at[2]), [])))
        with self._opened(skipped) as file:
            shapes = np.fromiter(chain.from_iterable(_shapes(file.lines(), self.separator)), int)
        spans, widths, filled = shapes.reshape(-1, 3).T
        if not widths.any():
            raise InputError(f"{path} is empty")
        self.skipped, self.below, self.width = skipped, skipped + spans[0] * has_header, int(widths.max())
        require_shape(path, len(widths), self.width, min(MAX_CELLS, 10 * size + 10**6))
        self.used = used = (widths >= min(self.width, 2)) | (filled > 0)
        used[: self.first] = True
        self.lines = (skipped + 1 + spans.cumsum() - spans)[used]
        self.widths, self.filled, self._texts = widths[used], filled[used] > 0, dict[int, np.ndarray]()

    def grid(
        self, as_text: Callable[[str], bool], gaps: Collection[str], mark: DecimalMark | None, lenient: bool
    ) -> Grid:
        """`as_text` tells by a column's name that its numbers are of no use. `gaps` mark a missing cell too."""
        with self._opened(self.skipped) as file:
            records = _records(file.lines(), self.separator)
            header = list(map(text_of, next(records))) if self.first else []
            sample = list(islice(records, _SAMPLED_CELLS // self.width + 1))
        is_comma = self.separator != "," and ({mark} if mark else marks_shown(map(numeral, chain(*sample)))) == {
            "comma"
        }
        gaps, widths = [*_USUAL_GAPS, *filter(str.isalpha, gaps)], self.widths
        words = {k for row in sample for k, cell in enumerate(row) if not (cell in gaps or _PLAIN.fullmatch(cell))}
        columns = self._parsed(words | {k for k, name in enumerate(header) if as_text(name)}, gaps, is_comma)
        named = max((k + 1 for k, name in enumerate(header or map(text_of, sample[0])) if name), default=1)
        for row in () if lenient else np.flatnonzero((widths < named) & self.filled):
            raise InputError(
                f"{self.path}, line {self.lines[row]}: it has {widths[row]} of the {named} cells; complete or delete it"
            )
        # R leaves the row names out of the header.
        is_short = header and len(widths) > 2 and (widths[1:] == widths[0] + 1).all()
        if is_short and pandas.Index(columns[0]).is_unique and any(self.written(self.width - 1)):
            header = ["", *header]
        header += [""] * (self.width - len(header)) * self.first
        return Grid(
            header, self.lines, columns, self.written, self.filled[self.first :], "comma" if is_comma else "point"
        )

    def written(self, place: int) -> np.ndarray:
        """Many columns are read at a time, so that a wide file is not read again for each."""
        if place not in self._texts:
            self._read_texts(list(range(place % _READINGS, self.width, _READINGS)))
        return self._texts[place]

    def _parsed(self, words: set[int], gaps: list[str], is_comma: bool) -> list[np.ndarray]:
        # A type for some columns costs pandas a Series for every column, and a converter costs a call for every row.
        setting, kind = ("converters", str) if self.width > len(self.lines) else ("dtype", object)
        how = {setting: dict.fromkeys(words, kind), "na_values": gaps, "decimal": "," if is_comma else "."}
        frame = self._read(self.below, keep_default_na=False, **how)
        rows = slice(None) if self.used.all() else self.used[self.first :]
        columns = [cells.to_numpy()[rows] for _, cells in frame.items()]
        # Among words, it matters how a missing cell was spelt.
        lost = (pandas.isna(c).any() if k in words else c.dtype.kind not in "if" for k, c in enumerate(columns))
        if again := list(compress(range(self.width), lost)):
            self._read_texts(again)
        return [self._texts.get(place, cells) for place, cells in enumerate(columns)]

    def _read_texts(self, places: list[int]) -> None:
        frame = self._read(self.skipped, dtype=object, na_filter=False, usecols=places)
        self._texts |= {place: frame[place].to_numpy()[self.used][self.first :] for place in places}

    def _read(self, skipped: int, **how: Any) -> pandas.DataFrame:
        how |= {"sep": self.separator, "names": range(self.width), "skip_blank_lines": False, "skipinitialspace": True}
        with self._opened(skipped) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
            try:
                frame = pandas.read_csv(file, **how)
            except (pandas.errors.ParserError, pandas.errors.EmptyDataError) as error:
                raise InputError(
                    f"{self.path} is not a table, counting from line {skipped + 1} as row 0: {excerpt(error)}"
                ) from error
        if _stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} changed while it was being read; try again once it is complete")
        return frame

    def _opened(self, skipped: int) -> _Text:
        file = _Text(self.path.open("rb"), encoding="utf-8-sig")
        for _ in range(skipped):
            file.readline()
        return file


def _stamp(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_size, stat.st_mtime_ns


def _shapes(lines: Iterator[str], separator: str) -> Iterator[tuple[int, int, bool]]:
    """What pandas does not tell of each row: how many lines and cells it has, and whether any cell is filled."""
    content = re.compile(rf"[^\s\u200b\ufeff{separator}]")
    for line in lines:
        if '"' in line:
            cells = next(records := _records(chain([line], lines), separator))
            yield records.line_num, len(cells), any(map(text_of, cells))
        else:
            yield 1, line.count(separator) + (line != "\n"), bool(content.search(line))


def _records(lines: Iterable[str], separator: str) -> "csv._reader":  # pyright: ignore[reportAttributeAccessIssue]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)
