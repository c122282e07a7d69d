"""Cells that can be read, but do not mean what they say: placeholders, other units and other codes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hedgerow.common.errors import excerpt

from .column import Column, ColumnError
from .file import TableFile
from .kinds import FEW
from .spelling import key, loose

_NINES = [sign * (10.0**digits - 1 + tail) for sign in (1, -1) for digits in range(2, 11) for tail in (0, 0.9, 0.99)]
_NUMBERS = np.array([*_NINES, -9, -88, -888, -8888, 888, 8888, 998, 9998, 2**31 - 1, -(2**31)]).round(2)
_INNOCENT = _NUMBERS[_NUMBERS < 0].max(), _NUMBERS[_NUMBERS > 0].min()


def _day(text: str) -> float:
    return float(np.datetime64(text, "D").astype(int))


# Where databases, spreadsheets and Unix begin to count, and the far ends that people make up.
_DAYS = np.array(
    [
        *map(_day, ["1753-01-01", "1800-01-01", "1840-12-31", "1899-12-30", "1899-12-31", "1900-01-01", "1901-01-01"]),
        *map(_day, ["1904-01-01", "1960-01-01", "1969-12-31", "1970-01-01", "2049-12-31", "2050-01-01", "2079-06-06"]),
    ]
)
_EARLIEST, _FAR_OFF, _LATEST = map(_day, ["1678-01-01", "2099-01-01", "2262-01-01"])
_YES_OR_NO = {"yes", "no", "y", "n", "true", "false", "t", "f", "positive", "negative", "pos", "neg", "0", "1"}
_NO_LABEL = {
    *("unknown", "unk", "missing", "not known", "n/k", "not recorded", "not available", "not reported", "undefined"),
    *("unlabelled", "unlabeled", "pending", "tbd", "-9", "-99", "-999", "-9999", "99", "999", "9999"),
}


class Measured(NamedTuple):
    """A site's column of numbers, beside the shift and the scale that the schema has for it."""

    column: Column
    values: np.ndarray
    shift: float
    scale: float


def refuse_placeholders(
    table: TableFile, column: Column, values: np.ndarray, dated: bool, scaling: tuple[float, float] | None = None
) -> None:
    """Refuse a value such as -999 or 1900-01-01 that lies apart from the others, and from a schema's `scaling`."""
    if key(column.name) in table.unusual:
        return
    if not dated and np.fmin.reduce(values) > _INNOCENT[0] and np.fmax.reduce(values) < _INNOCENT[1]:
        return
    impossible = dated & ((values < _EARLIEST) | (values > _LATEST))
    suspect = impossible | (
        np.isin(np.floor(values), _DAYS) | (values >= _FAR_OFF) if dated else np.isin(values, _NUMBERS)
    )
    rest, wrong = values[~suspect & ~np.isnan(values)], impossible
    for value in np.unique(values[suspect & ~impossible]):
        distance = abs(value - scaling[0]) / scaling[1] if scaling else math.inf
        if len(rest) >= FEW and np.ptp(rest):
            # A long tail reaches far from the schema's shift too, but only on the positive side.
            is_wrong = _lies_apart(value, rest, dated) and distance > (5 if dated or value < 0 else 30)
        else:
            is_wrong = bool(scaling) and distance > 30 and (dated or value < 0)
        wrong = wrong | ((values == value) & is_wrong)
    if wrong.any():
        column = column.written
        text = excerpt(column.texts[column.codes[wrong.argmax()]], 40)
        column.refuse(
            column.texts_in(wrong),
            f"looks like a placeholder; add missing={text} if it is one, and otherwise unusual={column.option}",
        )


def _lies_apart(value: float, rest: np.ndarray, dated: bool) -> bool:
    least, lower, median, upper, most = np.percentile(rest, [0, 25, 50, 75, 100])
    if not dated and value <= -99 and least >= 0:
        return True
    long_tailed = not dated and most - median > 10 * (upper - lower)
    return max(least - value, value - most) > (most - least) * (20 if long_tailed else 0.25 if dated else 1.5)


def refuse_other_units(table: TableFile, columns: Sequence[Measured]) -> None:
    """Another unit multiplies a column's mean and its spread alike, and leaves the other columns where they were.

    A site with other patients seldom does both, so it may lie much further from the schema before it is refused.
    """
    columns = [each for each in columns if len(each.values) >= FEW]
    quartiles = [_quartiles(each.values) for each in columns]
    distances = [abs(median - each.shift) / each.scale for each, (_, median, _) in zip(columns, quartiles, strict=True)]
    judged = list(zip(columns, quartiles, distances, map(_factor, columns), strict=True))
    moved = sorted((distance for _, _, distance, factor in judged if factor == 1), reverse=True)
    for (column, values, shift, scale), (lower, median, upper), distance, factor in judged:
        others = max(moved[:2][int(factor == 1 and distance == moved[0]) :][:1], default=0)
        is_other = (
            factor > 50
            or (factor > 8 and distance > 3)
            or (factor > 1 and distance > 2.5 + 3 * others and len(values) >= 3 * FEW)
            # Degrees differ by more than a factor, and a mean near zero is the same in every unit.
            or (distance > 20 + 3 * others and abs(shift) > scale and not 2 / 3 < median / shift < 3 / 2)
            or upper - lower > 50 * scale
            or (upper > lower and np.abs(values).max() < scale / 100 and values.min() < 0)
        )
        if is_other and key(column.name) not in table.unusual:
            raise ColumnError(
                f"{table.origin}: column {excerpt(column.name, 60)!r} seems to be in another unit: the middle half of "
                f"its values lie from {lower:.4g} to {upper:.4g}, and the schema expects {shift:.4g} give or take "
                f"{scale:.4g}; convert it or, if it is right, add unusual={column.option}",
                column.name,
            )


def _quartiles(values: np.ndarray) -> list[float]:
    """One sort is several times as quick as NumPy's percentiles."""
    last = len(values) - 1
    return np.interp([last / 4, last / 2, 3 * last / 4], np.arange(last + 1.0), np.sort(values)).tolist()


def _factor(measured: Measured) -> float:
    """By how much the mean and the spread both differ from the schema's, up or down, or else 1."""
    _, values, shift, scale = measured
    mean, spread = values.mean(), values.std()
    # A mean near zero says nothing of the unit, and nor do a few rare events.
    if mean * shift <= 0 or abs(shift) < scale / 2 or not spread or np.count_nonzero(values) < len(values) / 2:
        return 1
    by_mean, by_spread = math.log(mean / shift), math.log(spread / scale)
    alike = abs(by_mean) > math.log(1.8) and abs(by_spread - by_mean) < min(abs(by_mean) / 2, 1)
    return math.exp(abs(by_mean)) if alike else 1


def refuse_other_codes(table: TableFile, column: Column, categories: Sequence[str], unknown: np.ndarray) -> None:
    """A site may have wards of its own, but M and F, or 0 and 1, only stand for the schema's categories."""
    if (~unknown & ~column.gaps()).any() or key(column.name) in table.unusual:
        return
    ours, theirs = set(map(loose, column.texts[unknown])), set(map(loose, categories))
    initials = ours <= {text[0] for text in theirs} or theirs <= {text[0] for text in ours}
    numbered = len(column) >= FEW and all(map(str.isdigit, ours)) != all(map(str.isdigit, theirs))
    if 2 <= len(ours) <= len(theirs) and (initials or numbered or ours | theirs <= _YES_OR_NO):
        column.refuse(
            unknown,
            f"seems to be a code for one of the schema's categories, {excerpt(', '.join(categories), 80)}; "
            f"spell them as the schema does or, if they differ, add unusual={column.option}",
        )


def mark_no_label(column: Column, numeric: np.ndarray) -> np.ndarray:
    """Which texts seem to say that the label is not known. `numeric` are those that are numbers."""
    texts = column.each(loose, object)
    doubtful = np.isin(texts, list(_NO_LABEL))
    if numeric.sum() > FEW:
        doubtful &= ~numeric
    # Beside mild and severe, none is a class.
    if set(texts[~doubtful]) - {"none"} <= _YES_OR_NO and len(set(texts[~doubtful])) > 2:
        doubtful |= texts == "none"
    if numeric.sum() > 1 and column.counts[numeric].sum() > 0.9 * len(column):
        doubtful |= ~numeric
    return doubtful


def is_yes_or_no(text: str) -> bool:
    return loose(text) in _YES_OR_NO
