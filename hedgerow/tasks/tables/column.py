"""One column of a table, as text."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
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
    codes: np.ndarray
    """Each row's place in `texts`. Work is done once for each different text."""
    texts: np.ndarray
    typed: np.ndarray
    """Which texts were stored as numbers, so that their point is a decimal point."""
    missing: frozenset[str] = MISSING

    @classmethod
    def of(cls, name: str, place: str, lines: np.ndarray, cells: np.ndarray, missing: Collection[str]) -> "Column":
        try:
            codes, values = pandas.factorize(cells, use_na_sentinel=False)
        except TypeError:  # Parquet can hold lists.
            codes, values = pandas.factorize(np.array(list(map(str, cells)), object))
        texts = np.array([text_of(value) for value in values], object)
        typed = np.array([not isinstance(value, str) for value in values], bool)
        return cls(name, place, lines, codes, texts, typed, MISSING | set(map(loose, missing)))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "Column":
        codes, kept = pandas.factorize(self.codes[rows])
        return replace(self, lines=self.lines[rows], codes=codes, texts=self.texts[kept], typed=self.typed[kept])

    def each(self, function: Callable[[str], Any], dtype: Any = bool) -> np.ndarray:
        return np.fromiter(map(function, self.texts), dtype, len(self.texts))

    @property
    def option(self) -> str:
        """Its name as it can be typed after ignore=."""
        return excerpt(key(self.name), 60).replace(" ", "_")

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    @property
    def is_in_blocks(self) -> bool:
        """Whether equal cells are all next to each other."""
        return bool(np.count_nonzero(np.diff(self.codes)) == len(self.texts) - 1)

    def gaps(self, also: Collection[str] = ()) -> np.ndarray:
        """Which texts mark a missing cell."""
        markers = self.missing.union(also)
        if any(marker[-1:].isdigit() for marker in markers):
            return self.each(lambda text: loose(text) in markers)
        return self.each(lambda text: not text[-1:].isdigit() and loose(text) in markers)

    def texts_in(self, rows: np.ndarray) -> np.ndarray:
        """Which texts these rows hold."""
        return np.bincount(self.codes[rows], minlength=len(self.texts)) > 0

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


def text_of(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip().strip("\u200b\ufeff")
    return "" if pandas.isna(cell) is True else str(cell)
