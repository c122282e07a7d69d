"""What a column holds: numbers, dates, categories, or nothing to learn from."""

import re
from functools import lru_cache

import numpy as np

from .column import Column, Parsed
from .dates import dated, is_date
from .numerals import Numbers, has_symbol, numeral
from .spelling import key

# With no more different values than this, a column such as 1, 2, 3+ is a list of options.
FEW = 10
MANY = 2 * FEW
_ID = re.compile(r"(.* )?(id|uuid|guid|mrn|identifier|s?no\.)|id .*|unnamed: 0|row ?(names?|number|no)")
_ID_IF_UNIQUE = re.compile(r"#|index|idx|row|key|obs|case|subject|patient|record|(.* )?(no|nr|number|code)")
_NAME = re.compile(r"(first|last|given|family|middle|maiden|sur|fore) ?name")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]")
_POINT = re.compile(r"\.")
_HASH = re.compile(r"(?=.*[a-f])[\da-f-]{16,}", re.IGNORECASE)
_COUNTS_TIME = re.compile(r"day|doy|week|month|year|hour|minute|time|\bage")
_MEASURES = re.compile(
    r"\b(years?|age|dose|weight|mass|height|length|depth|distance|altitude|elevation|area|size|volume|speed|score|level"
    r"|temp(erature)?|pressure|price|cost|income|salary|amount|duration|mileage|population|[kmc]?[gm]|ml)\b"
)
_NUMBERS_ROWS = re.compile(
    r"\b(id|key|index|idx|row|n[or]?|num|number|serial|seq(uence)?|ref(erence)?|accession|entry|order|invoice|ticket"
    r"|record|sample|case|line|counter|unnamed)\b"
)
_STARTS = {"0", "1", "100", "101", "1000", "1001", "10000", "10001", "100000", "100001"}
_YEAR_AND_MONTH = len("2024-01")


def kind_of(read: Numbers) -> str:
    """A few words among many numbers or dates are mistakes, which reading the column then refuses."""
    if isinstance(read.column, Parsed):
        return "number"
    column, dates = read.column, dated(read.column)
    # Seasons such as 2010-11 and 2012-13 only start out like months.
    seasons = not dates[~read.gaps].all() and (column.each(len, int)[~read.gaps] == _YEAR_AND_MONTH).all()
    if _mostly(read, dates) and not seasons:
        return "date"
    words = [unit for unit in set(read.units) if unit and not has_symbol(unit)]
    one_unit = len(words) == 1 and read.readable.sum() > FEW
    numeric = read.readable & (one_unit | ~np.isin(read.units, words))
    return "number" if _mostly(read, numeric) else "category"


def checked_kind_of(read: Numbers) -> str:
    """The ids of a few wards are categories. Measurements that are partly words, or in two units, are not."""
    column, kind = read.column, kind_of(read)
    if kind == "number" and _ID.fullmatch(words_of(column.name)) and _are_whole(read):
        return "category"
    if kind == "category":
        plain = read.readable & (read.units == "")
        in_few_units = read.share(read.readable) > 0.9 and len(set(read.units[read.readable])) <= 3
        if read.readable.sum() > MANY and (in_few_units or (plain.sum() > MANY and read.share(plain) > 0.1)):
            usual = read.readable & (read.units == (read.unit or ""))
            column.refuse(
                ~usual & ~read.gaps,
                f"is not written like the numbers in its column; correct it, or add missing=TEXT, "
                f"categories={column.option} or ignore={column.option}",
            )
    return kind


@lru_cache(2**12)
def words_of(name: str) -> str:
    """PatientID and patient.id are both "patient id"."""
    return key(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\w)[.](?=\w)", " ", name))


def _are_whole(read: Numbers) -> bool:
    plain = read.plain[read.readable]
    return bool((plain == plain.round()).all())


def _mostly(read: Numbers, texts: np.ndarray) -> bool:
    return read.share(texts) > (0.5 if texts.sum() > FEW else 0.95)


def why_not_a_feature(read: Numbers) -> str | None:
    column = read.column
    if column.gaps().all():
        return "is empty, and is left out"
    cells, different = column.counts[~read.gaps].sum(), (~read.gaps).sum()
    numeric = read.share(read.readable) > 0.5
    if numeric and not _are_whole(read):
        return None
    name = key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", column.name))
    named = _ID.fullmatch(name) and (different == cells or different > MANY)
    likely = _ID_IF_UNIQUE.fullmatch(name) and different == cells >= FEW
    words = not numeric and cells >= FEW and different >= 0.9 * cells and not _mostly(read, dated(column))
    return left_out(read, "looks like an id") if named or likely or words else None


def left_out(read: Numbers, reason: str) -> str:
    keep = f"{'numbers' if read.share(read.readable) > 0.5 else 'categories'}={read.column.option}"
    return f"{reason}, and is left out, as with ignore={read.column.option}; {keep} keeps it"


def has_fractions(column: Column) -> bool:
    """With a decimal point, since a comma may also part the pieces of an id."""
    if isinstance(column, Parsed):
        return column.mark != "comma" and column.has_fractions
    return any(map(_FRACTION.fullmatch, column.texts[column.shaped(_POINT.search)]))


def is_id(column: Column) -> bool:
    """Whether many different values only tell rows or people apart, by the column's name or by their look."""
    if column.different <= MANY:
        return False
    if _ID.fullmatch(name := words_of(column.name)) or _NAME.fullmatch(name):
        return not has_fractions(column)
    if has_fractions(column):
        return False
    if isinstance(column, Parsed):
        return column.different < len(column) and column.is_in_blocks and is_id(column.written)
    if any(map(is_date, column.texts[:MANY])):
        return False
    texts = column.texts[~column.gaps()]
    if all(map(str.isdecimal, texts)):
        # 1, 1, 2, 2, 2, 3 and so on, from where people start to count.
        counted = texts[0] in _STARTS and (np.diff(texts.astype(float)) == 1).mean() >= 0.9
        return bool(counted and column.is_in_blocks and len(texts) < len(column) and not _COUNTS_TIME.search(name))
    if all(map(_HASH.fullmatch, texts)):
        return True
    if sum(any(numeral(text)[:2]) for text in texts[:100]) > len(texts[:100]) / 10:
        return False
    # Codes such as P-001 differ only in their digits. Other texts are ids if each has only a few rows.
    are_codes = len({re.sub(r"\d+", "0", text) for text in texts}) == 1
    return len(column) - column.counts[column.gaps()].sum() < len(texts) * (FEW if are_codes else 4)


def counts_rows(read: Numbers, values: np.ndarray, label: Column) -> bool:
    """Whole numbers that tell a row's place in the file, or its place before the rows were shuffled."""
    values = values[~np.isnan(values)]
    if len(values) < FEW or read.unit or (values % 1).any():
        return False
    steps, different, name = np.diff(values), len(np.unique(values)), words_of(read.column.name)
    says_so = bool(_NUMBERS_ROWS.search(name))
    if _MEASURES.search(name) and not says_so:
        return False
    # A measurement by which the rows were sorted has wide and uneven steps, or else many ties.
    step = np.median(np.abs(steps))
    even = step <= 3 or (np.abs(steps) == step).mean() >= 0.5
    # So has what is left of a counter in a sample of rows. It fills its range evenly, and gives sorted labels away.
    bend = np.abs(np.sort(values) - np.linspace(values.min(), values.max(), len(values))).max()
    flat = bend <= 1.63 * np.ptp(values) / len(values) ** 0.5  # Kolmogorov's bound, at 1%.
    sampled = says_so or (flat and (len(name) <= 2 or label.is_in_blocks))
    distinct = (different >= 0.95 * len(values) and even) or (different == len(values) and sampled)
    runs_one_way = distinct and max((steps > 0).mean(), (steps < 0).mean()) >= 0.95
    # So many measurements in so narrow a range would have repeated, but for a chance of 1 in 20,000.
    never_repeats = different == len(values) >= MANY and len(values) ** 2 >= 20 * np.ptp(values)
    # Joined files each count from the start, but so do ages and the days of a year.
    restarts = (steps == 1).mean() >= 0.95 and values.min() in (0, 1) and different > 60
    return bool(runs_one_way or never_repeats or (restarts and not _COUNTS_TIME.search(key(read.column.name))))
