"""Dates as people write them, counted in days from 1970."""

import re

import numpy as np
import pandas

from .column import MISSING_QUANTITY, Column
from .options import DateOrder

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"(?P<time>,?[ t]\d\d?:\d\d(?::\d\d(?:\.\d{1,9})?)?(?: ?[ap]m)?(?: ?(?:z|utc|[-+]\d\d(?::?\d\d)?))?)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CERTAIN = re.compile(
    rf"(?:\d{{4}}(?P<mark>[-/.])\d\d?(?P=mark)\d\d?|\d{{4}}-(?:0\d|1[012])|(?:[a-z]{{3,9}},? )?"
    rf"(?:{_DAY}[-/ ]?{_MONTH}|{_MONTH}(?:[-/ ]{_DAY})?),?[-/ ]?\d{{4}}){_TIME}",
    re.IGNORECASE,
)
_YEAR_LAST = re.compile(
    rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?|{_MONTH})(?P=mark)(?P<year>\d{{4}}|\d\d){_TIME}", re.IGNORECASE
)
_ASK = "add dates=day-first or dates=month-first"


def is_date(text: str) -> bool:
    return bool(_CERTAIN.fullmatch(text) or _YEAR_LAST.fullmatch(text))


def dated(column: Column) -> np.ndarray:
    """Which texts are dates. Only in a year and a month does it matter what the digits are."""
    found, months = column.shaped(is_date), column.shaped(re.compile(r"0000-00(?![-0])").match)
    found[months] = list(map(is_date, column.texts[months]))
    return found


def order_shown(column: Column) -> DateOrder | None:
    """Which of the day and the month comes first, if some date settles it."""
    for found in filter(None, map(_YEAR_LAST.fullmatch, column.texts[column.shaped(_YEAR_LAST.fullmatch)])):
        if found["second"].isdigit() and int(found["second"]) > 12:
            return "month-first"
        if found["second"].isdigit() and (int(found["first"]) > 12 or found["mark"] == "."):
            return "day-first"
    return None


def days(column: Column, given: DateOrder | None, usual: DateOrder | None, way_on: str) -> np.ndarray:
    """Each row's day, or NaN where it is missing. `usual` is the order to take where the column shows none."""
    gaps = column.gaps(MISSING_QUANTITY)
    found = {
        k: each
        for k in np.flatnonzero(column.shaped(_YEAR_LAST.fullmatch) & ~gaps)
        if (each := _YEAR_LAST.fullmatch(column.texts[k]))
    }
    column.refuse(~gaps & ~dated(column), f"is not a date; {way_on}")
    short = column.shaped(lambda shape: (each := _YEAR_LAST.fullmatch(shape)) and len(each["year"]) == 2) & ~gaps
    column.refuse(short & (not (given or usual)), f"has a short year; write it in full or, for 1969 to 2068, {_ASK}")
    order = given or order_shown(column)
    open_ = column.shaped(lambda shape: (each := _YEAR_LAST.fullmatch(shape)) and each["second"].isdigit()) & ~gaps
    if not order and open_.any():
        column.refuse(open_ & (not usual), f"may have the day or the month first; {_ASK}")
        order = usual
    texts = column.texts.copy()
    texts[list(found)] = [_year_first(each, order) for each in found.values()]
    moments = pandas.to_datetime(
        pandas.Series(texts, dtype=object).mask(gaps), format="mixed", errors="coerce", utc=True
    )
    counted = (moments.dt.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    column.refuse(np.isnan(counted) & ~gaps, f"is not a date{f' when read {order}' if order else ''}; {way_on}")
    return counted[column.codes]


def _year_first(found: re.Match[str], order: DateOrder | None) -> str:
    """Empty if it has no such month, since pandas would swap the day and the month to make it fit."""
    day, month, year = found["first"], found["second"], int(found["year"])
    if order == "month-first" and month.isdigit():
        day, month = month, day
    if len(found["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    return "" if month.isdigit() and int(month) > 12 else f"{year:04}-{month:0>2}-{day:0>2}{found['time'] or ''}"
