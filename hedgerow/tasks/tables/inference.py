"""Working out a schema from a table."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import pandas

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.limits import MAX_CLASSES

from .column import Column, Parsed
from .dates import order_shown
from .file import TableFile
from .kinds import FEW, MANY, checked_kind_of, counts_rows, has_fractions, is_id, kind_of, left_out, why_not_a_feature
from .numerals import Numbers
from .options import USUAL_LABELS, TableOptions
from .people import People, is_personal, people_in
from .plausibility import is_yes_or_no, mark_no_label, refuse_placeholders
from .preparation import drop_unlabelled, labels
from .schema import Schema
from .spelling import key, loose, whole_number

log = logging.getLogger(__name__)

MAX_CATEGORIES = 100
MAX_NAMED_CATEGORIES = 1000
FEWEST_TO_SHARE = 5


def open_table(options: TableOptions, classes: Sequence[str] = ()) -> tuple[TableFile, Column]:
    """The table without its unlabelled rows, and its label column."""
    table = TableFile.read(options, [options.label] if options.label else USUAL_LABELS)
    found = [options.label] if options.label else [name for name in USUAL_LABELS if name in table.columns]
    if len(found) > 1:
        raise InputError(f"{table.origin} has columns {' and '.join(found)}; choose one with label=NAME")
    if not found:
        raise InputError(
            f"{table.origin}: name its label column with label=NAME; it has {excerpt(', '.join(table.columns))}"
        )
    label = table.find(found[0], "label column", parsed=True)
    return table, drop_unlabelled(table, label, options.task == "regression", classes)


def infer(
    table: TableFile,
    label: Column,
    options: TableOptions,
    people: People,
    training: np.ndarray,
    classes: Sequence[str] = (),
    fewest: int = 0,
) -> Schema:
    """Categories come from every row, and the fills and scaling from the training rows.

    A text or a whole column that fewer than `fewest` people have is left out, unless the options name it.
    """
    skipped = {key(label.name), *table.find_all(options.ignore), *table.find_all(options.client)}
    told = dict.fromkeys(table.find_all(options.numbers), "number")
    told |= dict.fromkeys(table.find_all(options.categories), "category")
    columns, reasons = [], []
    for name, column in ((name, column) for name, column in table.columns.items() if name not in skipped):
        least = 0 if name in told else fewest
        feature = _feature(table, column, label, told.get(name), people, training, least)
        if isinstance(feature, str):
            reasons.append(f"column {excerpt(column.name, 40)!r} {feature}")
            log.warning("%s: %s", table.origin, reasons[-1])
        else:
            columns.append({"name": column.name, **feature})
    if not columns:
        raise InputError("; ".join([f"{table.origin} has no column left to learn from", *reasons[:1]]))
    if classes:
        outcome = {"classes": classes}
    elif options.task == "regression":
        outcome = _quantity(table, label, training)
    else:
        label = label.written
        is_told = key(label.name) in table.unusual or told.get(key(label.name)) == "category"
        outcome = {"classes": _classes(table, label, is_told)}
        _refuse_rare_classes(label, people, 0 if told.get(key(label.name)) == "category" else fewest)
    values = {"label": {"name": label.name, **outcome}, "columns": columns, **_conventions(table, options, columns)}
    return Schema.of(values, f"the schema of {table.origin}")


def describe(options: TableOptions, classes: Sequence[str] = ()) -> Schema:
    """A schema to share. It has no rare text, and its numbers keep the digits that training needs, and no more."""
    if classes and options.task == "regression":
        raise InputError("task=regression has no classes")
    table, label = open_table(options, classes)
    people, every_row = people_in(table, (label.name, options.client)), np.ones(len(label), bool)
    values = infer(table, label, options, people, every_row, classes, FEWEST_TO_SHARE).model_dump()
    for part in (part for part in (values["label"], *values["columns"]) if part["scale"]):
        digits = 2 - math.floor(math.log10(part["scale"]))
        digits = min(digits, 0) if part.get("type") == "date" and part["scale"] >= 10 else digits
        part |= {
            name: round(part[name], digits) for name in ("shift", "scale", "fill") if isinstance(part.get(name), float)
        }
    schema = Schema.of(values, f"the schema of {table.origin}")
    labels(table, schema.label)
    return schema


def _feature(
    table: TableFile, column: Column, label: Column, told: str | None, people: People, training: np.ndarray, fewest: int
) -> dict | str:
    """Its entry in the schema, or why it has none."""
    if isinstance(column, Parsed) and has_fractions(column) and told != "category" and not people.is_in(column):
        return _measured(table, column, column.cells, {"type": "number"}, people, training, fewest)
    read, checked = Numbers(column), not (told or table.options.reads_as_released)
    if not told and (reason := why_not_a_feature(read)):
        return reason
    if checked and (people.is_in(column) or is_personal(column) or is_id(column)):
        return left_out(read, "looks like an id")
    kind = told or (checked_kind_of(read) if checked else kind_of(read))
    if kind == "category":
        column = column.written
        # In a schema to share it stays, since other sites may have other texts.
        if checked and not fewest and len(column.texts) == 1:
            return left_out(read, "is the same in every row")
        categories = _categories(table, column, bool(told), _held_by(column, people, fewest))
        return {"type": kind, "categories": categories} if categories else left_out(read, "has only rare texts")
    way_on = f"correct it, or add missing=TEXT, categories={column.option} or ignore={column.option}"
    values = table.days(column, way_on) if kind == "date" else table.numbers(read, read.unit, way_on)
    if checked and kind == "number" and counts_rows(read, values, label):
        return left_out(read, "only counts the rows")
    entry = {"type": kind, **({"unit": read.unit} if kind == "number" else {})}
    return _measured(table, column, values, entry, people, training, fewest)


def _measured(
    table: TableFile, column: Column, values: np.ndarray, entry: dict, people: People, training: np.ndarray, fewest: int
) -> dict | str:
    has_gaps = np.count_nonzero(gaps := np.isnan(values))
    if has_gaps and np.count_nonzero(np.bincount(people.numbers[~gaps])) < fewest <= people.numbers.max():
        return f"is filled in for fewer than {fewest} people, and is left out; add it by hand if it may be shared"
    refuse_placeholders(table, column, values, entry["type"] == "date")
    return entry | _statistics(values[training])


def _held_by(column: Column, people: People, fewest: int) -> np.ndarray:
    """Which texts at least so many people have, in any spelling."""
    if not fewest:
        return np.ones(len(column.texts), bool)
    same = pandas.factorize(column.each(loose, object))[0]
    pairs = pandas.unique(same[column.codes] * len(column) + people.numbers)
    return np.bincount(pairs // len(column))[same] >= fewest


def _conventions(table: TableFile, options: TableOptions, columns: list[dict]) -> dict:
    dated, numeric = (
        [table.find(c["name"], parsed=True) for c in columns if c["type"] == kind] for kind in ("date", "number")
    )
    has_commas = any("," in "".join(c.written.texts) for c in numeric if not isinstance(c, Parsed) or c.mark == "comma")
    marks, orders = table.decimal_marks if has_commas else set(), set(map(order_shown, dated)) - {None}
    return {
        "missing": table.missing or None,
        "decimal": options.decimal or (next(iter(marks)) if len(marks) == 1 else None),
        "dates": options.dates or (next(iter(orders)) if len(orders) == 1 else None),
        "header": None if options.header else options.header,
    }


def _categories(table: TableFile, column: Column, told: bool, common: np.ndarray) -> list[str]:
    present = ~column.gaps()
    categories, limit = column.spellings(present & common), MAX_NAMED_CATEGORIES if told else MAX_CATEGORIES
    place = f"{table.origin}: column {excerpt(column.name, 40)!r}"
    if len(categories) > limit:
        more = "" if told else f", or allow {MAX_NAMED_CATEGORIES:,} with categories={column.option}"
        raise InputError(
            f"{place} holds {len(categories):,} different texts, and the limit is {limit:,}; "
            f"leave it out with ignore={column.option}{more}"
        )
    if categories and (rare := len(column.spellings(present & ~common))):
        log.warning(
            "%s: texts that fewer than %d people have stay out of the schema, %d in all; categories=%s keeps them",
            *(place, FEWEST_TO_SHARE, rare, column.option),
        )
    return categories


def _statistics(values: np.ndarray) -> dict:
    """In few and plain calls, since a table may have thousands of columns."""
    ordered = np.sort(values := np.minimum(np.maximum(values, -1e100), 1e100))
    count = int(ordered.searchsorted(np.nan))
    fill = float(ordered[(count - 1) // 2] + ordered[count // 2]) / 2 + 0.0 if count else 0.0
    if not count or ordered[0] == ordered[count - 1]:
        return {"shift": fill, "scale": 1.0, "fill": fill}
    values = np.where(np.isnan(values), fill, values) if count < len(values) else values
    shift = float(values.sum()) / len(values)
    return {"shift": shift, "scale": math.sqrt(np.square(values - shift).sum() / len(values)) or 1.0, "fill": fill}


def _quantity(table: TableFile, column: Column, training: np.ndarray) -> dict:
    read = Numbers(column)
    if not read.readable.any():
        raise InputError(f"{table.origin}: task=regression needs labels that are numbers")
    values = table.numbers(read, read.unit, "correct it, or add missing=TEXT")
    refuse_placeholders(table, column, values, dated=False)
    statistics = _statistics(values[training])
    return {"unit": read.unit, "shift": statistics["shift"], "scale": statistics["scale"]}


def _classes(table: TableFile, column: Column, told: bool) -> list[str]:
    read, classes = Numbers(column), column.spellings(np.ones(len(column.texts), bool))
    whole = (read.plain == read.plain.round()).all() and np.isfinite(read.plain).all()
    quantities = not np.isnan(read.plain).any() or (len(classes) > MANY and read.share(read.readable) > 0.9)
    doubt = f"{table.origin} has {len(classes):,} different labels that do not look like classes"
    if len(classes) > MAX_CLASSES or (quantities and not whole):
        raise InputError(f"{doubt}; to predict a quantity, add task=regression")
    if len(classes) < 2:
        raise InputError(
            f"{table.origin} has only one class; if other sites have more, list them with `hedgerow schema --classes`"
        )
    if not told:
        if whole and len(classes) > max(MANY, len(column) / FEW):
            raise InputError(f"{doubt}; add task=regression for a quantity, or categories={column.option} for classes")
        doubtful = mark_no_label(column, read.readable)
        column.refuse(
            doubtful,
            f"may mark a missing label; add missing={excerpt(column.texts[doubtful.argmax()], 40)} to leave such rows "
            f"out, or categories={column.option} if it is a class",
        )
    return sorted(classes, key=lambda text: int(float(text))) if whole else classes


def _refuse_rare_classes(column: Column, people: People, fewest: int) -> None:
    """A class cannot be left out as a category can, since a site that has it would be refused."""
    tells_nothing = column.each(lambda text: len(text) == 1 or whole_number(text) is not None or is_yes_or_no(text))
    column.refuse(
        ~_held_by(column, people, fewest) & ~tells_nothing,
        f"is a class that fewer than {fewest} people have, and a schema is shared; to name it anyway, list the "
        f"classes with --classes or add categories={column.option}, and to leave its rows out add missing=TEXT",
    )
