"""Whose row each row is, so that nobody is both trained on and scored."""

import logging
import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas

from hedgerow.common.errors import InputError, excerpt
from hedgerow.tasks.own.splitting import every_fifth, groups_of
from hedgerow.tasks.own.windows import TimeSplit, split_in_time

from .column import Column, Parsed, floats
from .file import TableFile
from .kinds import MANY, has_fractions, is_id, words_of
from .spelling import key, loose

log = logging.getLogger(__name__)

_WHO = (
    r"(?:patient|paciente|paziente|subject|subj|participant|person|individual|respondent|volunteer|beneficiary"
    r"|customer|client|user|student|pupil|employee|speaker|player)"
)
_WHO_IN_SHORT = r"(?:patienten|pat|pt|sub|usubj|donor|resident|member|bene|cust|child|infant|mother|animal)"
_NUMBER = r"(?:id|identifier|uid|uuid|guid|key|code|no\.?|nr\.?|nbr|num|number|nummer|ref|hash|pseudonym|#)"
_PERSON_ID = re.compile(
    rf"(?:.* |unique|anon)?(?:{_WHO}|{_WHO_IN_SHORT}) ?{_NUMBER}(?<!child num)(?<!child number)"
    rf"|(?:id|nr|code) ?(?:del? |du )?{_WHO}|uniquepid|seqn|(?:.* )?(?:mrn|ssn|empi)"
    rf"|(?:medical record|med rec|nhs|chi|chart|social security|national) ?{_NUMBER}"
)
# These may also name something else, such as a school's subject or a drug.
_MAYBE_PERSON = re.compile(
    rf"(?:hashed |anon )?(?:{_WHO}|[pser]?id)(?: hash)?|patient\w+id|nhs"
    rf"|(?:(?:{_WHO}|full) ?)?name|e ?mail(?: address)?|pseudonym"
)
_MAYBE_ID = re.compile(rf"(?:case|record|study|hospital|account|file|sample|family|household) ?{_NUMBER}|case|record")
_FEWEST = 5


class People(NamedTuple):
    numbers: np.ndarray
    """Each row's person, counted from 0 in the order of their first rows."""
    column: Column | None = None

    def is_in(self, column: Column) -> bool:
        return self.column is not None and column.name == self.column.name

    @property
    def repeat(self) -> bool:
        return bool(self.numbers.max(initial=-1) + 1 < len(self.numbers))


def people_in(table: TableFile, skipped: tuple[str | None, ...] = ()) -> People:
    """`skipped` are the names of columns with another purpose."""
    options, each_their_own = table.options, People(np.arange(len(table.lines)))
    if options.person and (key(options.person) in table.columns or key(options.person) != "none"):
        return _by(table.find(options.person))
    if options.person or options.reads_as_released:
        return each_their_own
    others = {key(name) for name in skipped if name}
    columns = [column for name, column in table.columns.items() if name not in others]
    people = next(_candidates(columns, table.row_names), each_their_own)
    if people.repeat and people.column:
        log.info(
            "%s: rows with the same %r are held out together; person=NAME chooses another column, and person=none none",
            *(table.origin, excerpt(people.column.name, 40)),
        )
    if people.repeat or not (codes := [_bits(column) for column in columns if column.different < len(column)]):
        return people
    # Copies of a row are one person too, whatever ids they were given.
    return People(pandas.factorize(groups_of(np.column_stack(codes), None))[0], people.column)


def _bits(column: Column) -> np.ndarray:
    return column.cells.view(np.int64) if isinstance(column, Parsed) else column.codes


def is_personal(column: Column) -> bool:
    """Whether its name and values say that it tells people apart."""
    name = words_of(column.name)
    if not (_PERSON_ID.fullmatch(name) or _MAYBE_PERSON.fullmatch(name)) or has_fractions(column):
        return False
    present = ~column.gaps()
    # A few clients are sites, and a few codes are kinds of patient.
    if re.search("client|code", name):
        return present.sum() > MANY
    if _PERSON_ID.fullmatch(name):
        return present.sum() > 1
    return present.sum() > MANY or (
        present.sum() >= _FEWEST and all(re.search(r"\d", text) for text in column.texts[present])
    )


def _candidates(columns: list[Column], row_names: Column | None) -> Iterator[People]:
    """The surest first. Where a patient's id never repeats, it does not matter that a doctor's does."""
    personal = list(filter(is_personal, columns))
    sure = [column for column in personal if _PERSON_ID.fullmatch(words_of(column.name))]
    yield from _fewest_first([_by(column) for column in sure if column.counts[column.gaps()].sum() < len(column) / 2])
    yield from (people for people in _fewest_first(list(map(_by, personal))) if people.repeat)
    ids = [column for column in columns if MANY < column.different < len(column) and _may_be_id(column)]
    for people in _fewest_first(list(map(_by, [*ids, *filter(None, [row_names])]))):
        if people.repeat and np.bincount(people.numbers).max() <= len(people.numbers) / 10:
            yield people


def _may_be_id(column: Column) -> bool:
    """A bare "no" or "code" is as often a measurement, and counts only if the rows are in its order."""
    name = words_of(column.name)
    return bool(_MAYBE_ID.fullmatch(name) or (re.fullmatch(_NUMBER, name) and column.is_in_blocks) or is_id(column))


def _fewest_first(choices: list[People]) -> list[People]:
    """A person's visits have ids too, and there are more of those."""
    return sorted(choices, key=lambda people: people.numbers.max())


def _by(column: Column) -> People:
    """A row with no id is a person of its own."""
    column = column.written if column.gaps().any() else column
    same = column.codes if isinstance(column, Parsed) else pandas.factorize(column.each(loose, object))[0][column.codes]
    ids = np.where(column.gaps()[column.codes], -1 - np.arange(len(column)), same)
    return People(pandas.factorize(ids)[0], column)


def split(table: TableFile, skipped: tuple[str | None, ...], owners: np.ndarray | None) -> tuple[People, np.ndarray]:
    """Whose each row is, and which are held out. Rows that would give the test rows away leave the table."""
    people = people_in(table, skipped)
    if in_time := _split_in_time(table, people):
        table.keep(in_time.kept)
        return People(pandas.factorize(in_time.groups[in_time.kept])[0]), in_time.held_out[in_time.kept]
    return people, _held_out(table, people, owners)


def _split_in_time(table: TableFile, people: People) -> TimeSplit | None:
    """Neighbouring columns that hold mostly the same values may be the lags of one series."""
    if table.options.person or table.options.reads_as_released or (people.repeat and people.column):
        return None
    columns = [column for column in table.columns.values() if column.different > MANY]
    seen = ((column, np.unique(_steps(column))) for column in columns)
    shared = ((a, b, 2 * len(np.intersect1d(x, y, assume_unique=True)) > len(x)) for (a, x), (b, y) in pairwise(seen))
    if not (pairs := max((list(run) for alike, run in groupby(shared, itemgetter(2)) if alike), key=len, default=[])):
        return None
    steps = np.column_stack([_steps(pairs[0][0]), *(_steps(column) for _, column, _ in pairs)])
    # The latest step may come first.
    ahead, behind = (steps[1:, :-1] == steps[:-1, 1:]).mean(), (steps[1:, 1:] == steps[:-1, :-1]).mean()
    return split_in_time(steps[:, ::-1] if behind > max(ahead, 0.5) else steps, table.origin)


def _steps(column: Column) -> np.ndarray:
    """A number for each row, which an equal cell has in any column."""
    if isinstance(column, Parsed):
        return np.where(gaps, np.inf, column.cells) if (gaps := np.isnan(column.cells)).any() else column.cells
    values = floats(text.replace(",", ".") for text in column.texts)
    hashes = pandas.util.hash_array(column.texts, categorize=False)  # pyright: ignore[reportAttributeAccessIssue]
    values = np.where(np.isnan(values), hashes, values)
    return np.where(column.gaps(), np.inf, values)[column.codes]


def _held_out(table: TableFile, people: People, owners: np.ndarray | None) -> np.ndarray:
    """The rows of a fifth of each client's people, or of a fifth of the clients where each is one person."""
    each_is_a_client = people.repeat and owners is not None and len(np.unique(owners)) == people.numbers.max() + 1
    chosen = every_fifth(len(people.numbers), None if each_is_a_client else owners, people.numbers)
    if people.repeat and people.column and not chosen.any():
        raise InputError(
            f"{table.origin}: column {excerpt(people.column.name, 40)!r} names too few people to test on a fifth of "
            "them; name the right column with person=NAME, or add person=none to split the rows"
        )
    return chosen


def split_at_site(table: TableFile, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to use, and which of those are held out.

    That is every fifth person in order of label, so that each class has its share. The server cannot choose the seed.
    """
    people = people_in(table)
    if in_time := _split_in_time(table, people):
        return np.flatnonzero(in_time.kept), in_time.held_out[in_time.kept]
    first = np.unique(people.numbers, return_index=True)[1]
    chosen = np.zeros(len(first), bool)
    chosen[np.lexsort((np.random.RandomState(0).random_sample(len(first)), labels[first]))[2::5]] = True
    return np.arange(len(labels)), chosen[people.numbers]
