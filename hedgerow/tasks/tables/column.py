"""One column of a table: as text or, where pandas has read all of it, as numbers."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas

from hedgerow.common.errors import InputError, excerpt

from .spelling import fold, key, loose

_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
MISSING = frozenset({"", "na", "n/a", "n.a", "nan", "<na>", "nat", "null", "\\n", "?", *_ERRORS})
# Among texts these can mean something, as "-" does beside "+".
DASHES = frozenset({"-", "--", "\u2013", "\u2014", "."})
MISSING_QUANTITY = DASHES | {"none"}
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_NO_FLOAT = re.compile(r"[^-+.0\seEinfINFtyTY]|0[-+]")


class ColumnError(InputError):
    """Its message quotes a cell, and must stay where the table is."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


class Percentage(float):
    """A fraction that a workbook shows as a percentage."""

    def __str__(self) -> str:
        return f"{Decimal(repr(self)).scaleb(2).normalize():f}%"


@dataclass(frozen=True)
class Column:
    name: str
    place: str
    """How messages begin, such as "a.csv, line"."""
    lines: np.ndarray
    cells: np.ndarray
    missing: frozenset[str]

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, Any]:
        try:
            return pandas.factorize(self.cells, use_na_sentinel=False)
        except TypeError:  # Parquet can hold lists.
            return pandas.factorize(np.array(list(map(str, self.cells)), object))

    @property
    def codes(self) -> np.ndarray:
        """Each row's place in `texts`. Work is done once for each different text."""
        return self._distinct[0]

    @cached_property
    def texts(self) -> np.ndarray:
        return np.array(list(map(text_of, self._distinct[1])), object)

    @cached_property
    def typed(self) -> np.ndarray:
        """Which texts were stored as numbers, so that their point is a decimal point."""
        return np.array([not isinstance(value, str) for value in self._distinct[1]], bool)

    @cached_property
    def plain(self) -> np.ndarray:
        """Each text's number if pandas reads it as one, and otherwise NaN."""
        values, possible = np.full(self.different, np.nan), ~self.shaped(_NO_FLOAT.search)
        values[possible] = floats(self.texts[possible])
        return values

    @cached_property
    def different(self) -> int:
        return len(self._distinct[1])

    @property
    def written(self) -> "Column":
        return self

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, lines=self.lines[rows], cells=self.cells[rows])

    @cached_property
    def shapes(self) -> tuple[np.ndarray, list[str]]:
        """Each text's place among the texts with 0 for every digit. A million dates or ids have only a few of those."""
        places, shapes = pandas.factorize(
            self.each(lambda text: text.encode(errors="replace").translate(_ZEROS), object)
        )
        return places, [shape.decode() for shape in shapes]

    def shaped(self, test: Callable[[str], Any]) -> np.ndarray:
        """Which texts pass a test to which all digits are alike."""
        places, shapes = self.shapes
        return np.fromiter(map(bool, map(test, shapes)), bool, len(shapes))[places]

    def first_texts(self, count: int) -> list[str]:
        """Of those that were not stored as numbers."""
        return list(islice((text_of(cell) for cell in self._distinct[1] if isinstance(cell, str)), count))

    def each(self, function: Callable[[str], Any], dtype: Any = bool) -> np.ndarray:
        return np.fromiter(map(function, self.texts), dtype, len(self.texts))

    @property
    def option(self) -> str:
        """Its name as it can be typed after ignore=."""
        return excerpt(key(self.name), 60).replace(" ", "_")

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes)

    @property
    def is_in_blocks(self) -> bool:
        """Whether equal cells are all next to each other."""
        return bool(np.count_nonzero(np.diff(self.codes)) == self.different - 1)

    def gaps(self, also: Collection[str] = ()) -> np.ndarray:
        """Which texts mark a missing cell."""
        markers = self.missing.union(also)
        has_digits = any(map(str.isdigit, "".join(markers - MISSING)))
        found = self.shaped(lambda shape: has_digits or "0" not in shape or "#" in shape)
        found[found] = [loose(text) in markers for text in self.texts[found]]
        return found

    def rows_with(self, text: str) -> np.ndarray:
        return (self.texts == text)[self.codes]

    def texts_in(self, rows: np.ndarray) -> np.ndarray:
        """Which texts these rows hold."""
        return np.bincount(self.codes[rows], minlength=self.different) > 0

    def positions(self, choices: Sequence[str]) -> np.ndarray:
        """Each text's place among the choices, or -1."""
        exact, near = ({same(text): place for place, text in enumerate(choices)} for same in (fold, loose))
        return self.each(lambda text: exact.get(fold(text), near.get(loose(text), -1)), np.int64)

    def spellings(self, wanted: np.ndarray) -> list[str]:
        """The commonest spelling of each different text among those wanted, sorted."""
        order = sorted(np.flatnonzero(wanted), key=self.texts.__getitem__)
        commonest = {loose(self.texts[k]): self.texts[k] for k in sorted(order, key=self.counts.__getitem__)}
        return sorted(commonest.values(), key=fold)

    def first(self, texts: np.ndarray) -> str:
        """Where the first of these texts is, and what it says."""
        row = int(np.argmax(texts[self.codes]))
        return f"{self.place} {self.lines[row]}, column {excerpt(self.name, 60)!r}: {self.quote(self.codes[row])}"

    def quote(self, text: int) -> str:
        return repr(excerpt(self.texts[text], 40))

    def refuse(self, wrong: np.ndarray, complaint: str) -> None:
        if wrong.any():
            raise ColumnError(f"{self.first(wrong)} {complaint}", self.name)


@dataclass(frozen=True)
class Parsed(Column):
    """Its cells are plain numbers, and NaN where one is missing. Their texts are read only if they are asked for."""

    read_again: Callable[[], np.ndarray] = field(repr=False)
    mark: str | None = None
    """The decimal mark that its texts may hold."""

    @cached_property
    def written(self) -> Column:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Here 7 and 007 differ, as they must in a name or a category."""
        return Column(self.name, self.place, self.lines, self.read_again(), self.missing)

    @cached_property
    def texts(self) -> np.ndarray:
        return self.written.texts[self.written.codes[np.unique(self.codes, return_index=True)[1]]]

    @cached_property
    def plain(self) -> np.ndarray:
        return self._distinct[1]

    @cached_property
    def different(self) -> int:
        ordered = np.sort(self.cells)
        # NaN comes last, and equals nothing.
        return (
            1
            + int(np.count_nonzero(ordered[1:] > ordered[:-1]))
            + bool(math.isnan(ordered[-1]) > math.isnan(ordered[0]))
        )

    @cached_property
    def has_fractions(self) -> bool:
        return bool(np.count_nonzero(self.cells > np.floor(self.cells)))

    def take(self, rows: np.ndarray) -> Column:
        read_again = self.read_again
        return replace(self, lines=self.lines[rows], cells=self.cells[rows], read_again=lambda: read_again()[rows])

    def gaps(self, also: Collection[str] = ()) -> np.ndarray:
        return np.isnan(self.plain)

    def rows_with(self, text: str) -> np.ndarray:
        is_word = any(map(str.isalpha, text.lower().replace("e", ""))) and loose(text) not in self.missing
        return np.zeros(len(self), bool) if is_word else self.written.rows_with(text)


def floats(texts: Iterable[str]) -> np.ndarray:
    return np.array(pandas.to_numeric(pandas.Series(list(texts), dtype=object), errors="coerce"), float)


def text_of(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip().strip("\u200b\ufeff")
    return "" if pandas.isna(cell) is True else str(cell)
