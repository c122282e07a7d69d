"""Numbers as people write them: 1,016.85 and 1.016,85, $30, 12%, (5), 70 kg."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .column import MISSING_QUANTITY, Column, Parsed, floats
from .options import DecimalMark

_LONGEST = 64
_CURRENCY = r"(?:[a-z]{0,2}[$£¥\u20a0-\u20bf]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_CURRENCY}?) ?(?P<inner>-?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)"
    rf"(?P<exponent>(?:e[-+]?\d+)?) ?(?P<after>{_CURRENCY}|%|°?[^\W\d_][^\d()]{{0,11}}|°|)"
)
# Thousands come in threes; in India, in twos after the first three.
_GROUPED = {"point": r"[1-9]\d{0,2}(?:(?:[, ']\d{3})+|(?:,\d\d)+,\d{3})", "comma": r"[1-9]\d{0,2}(?:[. ']\d{3})+"}
_STYLES = {
    "point": re.compile(rf"(?:{_GROUPED['point']}|\d*)(?:\.\d*)?"),
    "comma": re.compile(rf"(?:{_GROUPED['comma']}|\d*)(?:,\d+)?"),
}
_PLAIN = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_ASK = "may have a decimal {} or thousands; add decimal=comma or decimal=point"


class Numeral(NamedTuple):
    """A text as a plain number under each decimal mark that it allows."""

    point: str = ""
    comma: str = ""
    unit: str = ""
    has_comma: bool = False


def _found_in(text: str) -> re.Match[str] | None:
    text = unicodedata.normalize("NFKC", text[: _LONGEST + 1]).lower().replace("\u2212", "-").replace("\u2019", "'")
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    return _NUMERAL.fullmatch(text) if len(text) <= _LONGEST else None


def numeral(text: str) -> Numeral:
    if not (found := _found_in(text)):
        return Numeral()
    sign, digits = found["sign"] + found["inner"], found["digits"]
    point, comma = (
        sign + digits.translate(_PLAIN[mark]) + found["exponent"] if style.fullmatch(digits) else ""
        for mark, style in _STYLES.items()
    )
    return Numeral(point, comma, found["before"] + found["after"], "," in digits)


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


def has_symbol(unit: str) -> bool:
    return unit == "%" or bool(re.match(_CURRENCY, unit))


def marks_shown(numerals: Iterable[Numeral]) -> set[DecimalMark]:
    """The decimal marks of those numerals that can be read in one way only."""
    return {"point" if each.point else "comma" for each in numerals if bool(each.point) != bool(each.comma)}


class Numbers:
    """A column read as numbers. Its arrays have an entry for each different text."""

    def __init__(self, column: Column) -> None:
        self.column, self.gaps = column, column.gaps(MISSING_QUANTITY)
        self.plain = np.where(self.gaps, np.nan, column.plain)
        # Of the texts that pandas reads, only one such as 1.234 could mean something else.
        odd = np.isnan(self.plain)
        if not isinstance(column, Parsed):
            odd |= column.shaped(lambda text: text[-4:-3] == ".") & ~column.typed
        odd &= ~self.gaps
        odd &= column.shaped(_found_in) if odd.any() else odd
        self.odd = {int(place): numeral(column.texts[place]) for place in np.flatnonzero(odd)}
        self.readable = ~np.isnan(self.plain) | self._where(lambda each: bool(each.point or each.comma))

    def _where(self, test: Callable[[Numeral], bool]) -> np.ndarray:
        found = np.zeros(len(self.gaps), bool)
        found[[place for place, each in self.odd.items() if test(each)]] = True
        return found

    @cached_property
    def units(self) -> np.ndarray:
        units = np.full(len(self.gaps), "", object)
        units[list(self.odd)] = [each.unit for each in self.odd.values()]
        return np.where(self.readable, units, "")

    @cached_property
    def unit(self) -> str | None:
        """The commonest. A word that most cells lack, as in 136A, is no unit."""
        written = Counter(self.units[self.column.codes][(self.units != "")[self.column.codes]] if self.odd else ())
        unit = max(written, key=written.__getitem__, default=None)
        return unit if unit and (has_symbol(unit) or self.share(self.units == unit) > 0.5) else None

    def share(self, texts: np.ndarray) -> float:
        """Of the cells that are not missing."""
        return self.column.counts[texts].sum() / max(self.column.counts[~self.gaps].sum(), 1)

    def values(self, unit: str | None, given: DecimalMark | None, likely: Callable[[], set], way_on: str) -> np.ndarray:
        """Each row's number, or NaN where it is missing. `likely` gives the marks that the rest of the table shows."""
        column, values = self.column, self.plain.copy()
        column.refuse(~self.readable & ~self.gaps, f"is not a finite number, as others in its column are; {way_on}")
        mark = given or self._mark(likely)
        other = "comma" if mark == "point" else "point"
        column.refuse(self._where(lambda each: not getattr(each, mark)), f"has a {other} where the decimal is a {mark}")
        values[list(self.odd)] = floats([getattr(each, mark) for each in self.odd.values()])
        column.refuse(~np.isfinite(values) & ~self.gaps, f"is not a finite number; {way_on}")
        self._check_units((unit or "").lower(), ~self.gaps & (values != 0), way_on)
        return np.where(self.units == "%", values / 100, values)[column.codes]

    def _mark(self, likely: Callable[[], set]) -> DecimalMark:
        column = self.column
        pointed = column.shaped(lambda text: "." in text) & ~column.typed & ~np.isnan(self.plain)
        pointed[list(self.odd)] = False
        if "comma" in (shown := marks_shown(self.odd.values())):
            column.refuse(pointed, "has a point where others have a decimal comma")
            return "comma"
        doubtful = self._where(lambda each: each.point != each.comma)
        if shown or pointed.any() or not doubtful.any():
            return "point"
        if (commas := self._where(lambda each: each.has_comma)).any():
            column.refuse(commas & (len(marks := likely()) != 1 or (doubtful & ~commas).any()), _ASK.format("comma"))
            return next(iter(marks))
        column.refuse(doubtful & ("comma" in likely()), _ASK.format("point"))
        return "point"

    def _check_units(self, expected: str, present: np.ndarray, way_on: str) -> None:
        """A currency may be left off or added. 12 beside 12% could be either 12% or 1,200%."""
        if not expected and self.unit and is_currency(self.unit):
            expected = self.unit
        may_be_bare = is_currency(expected) or (expected != "%" and self.unit is None)
        wrong = present & (self.units != expected) & ~((self.units == "") & may_be_bare)
        if not expected:
            # A workbook holds the fraction itself, however it shows it.
            wrong &= ~(self.column.typed & (self.units == "%"))
        self.column.refuse(wrong, f"is not {f'in {expected}' if expected else 'a plain number'}; {way_on}")
