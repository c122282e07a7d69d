"""A table's cells as a model's inputs and labels, by a schema. Training, sites and prediction all come through here."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.limits import MAX_BYTES

from .column import DASHES, MISSING_QUANTITY, Column, ColumnError, Parsed
from .file import TableFile
from .numerals import Numbers
from .plausibility import Measured, refuse_other_codes, refuse_other_units, refuse_placeholders
from .schema import Category, Date, Label, Number, Schema, width
from .spelling import key

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

WAY_ON = "correct it, or add missing=TEXT if it marks a missing cell"
_LARGEST = float(np.finfo(np.float32).max)
_LISTED = 8


def column_for(table: TableFile, name: str) -> Column:
    if key(name) not in table.columns:
        others = listed([column.name for column in table.columns.values()])
        raise ColumnError(
            f"{table.origin} has no column {excerpt(name, 60)!r}; add or rename one. It has {others}", name
        )
    return table.find(name, parsed=True)


def drop_unlabelled(table: TableFile, column: Column, quantity: bool, classes: Sequence[str]) -> Column:
    """The label column without those rows. A text among the `classes` is a label, however it looks."""
    column = column if quantity else column.written
    is_numeric = quantity or ((numbers := Numbers(column)).readable | numbers.gaps).all()
    gaps = column.gaps(MISSING_QUANTITY if is_numeric else () if "+" in column.texts else DASHES)
    gaps = gaps & (column.positions(classes) < 0) if classes else gaps
    if gaps.all():
        raise ColumnError(f"{table.origin}: column {excerpt(column.name, 60)!r} holds no labels", column.name)
    if count := gaps[column.codes].sum():
        log.warning("%s is a missing label; rows left out for this: %d of %d", column.first(gaps), count, len(column))
    table.keep(~gaps[column.codes])
    return table.find(column.name, parsed=quantity)


def labels(table: TableFile, label: Label) -> np.ndarray:
    """Class numbers, or quantities. Rows without a label leave the table."""
    column = drop_unlabelled(table, column_for(table, label.name), not label.classes, label.classes or [])
    if not label.classes:
        quantity = Number(name=label.name, unit=label.unit, shift=label.shift or 0, scale=label.scale or 1)
        # Runs keep a digest of these, to the last bit, which a stored float loses on its way through text.
        is_stored = isinstance(column, Parsed) and not column.mark and column.has_fractions
        values = _quantities(table, column.written if is_stored else column, quantity).copy()
        if _has_scaling(table, quantity):
            refuse_other_units(table, [Measured(column, values, quantity.shift, quantity.scale)])
        return values
    positions = column.positions(label.classes)
    column.refuse(positions < 0, f"is not one of the schema's classes, {listed(label.classes)}; {WAY_ON}")
    return positions[column.codes]


def features(table: TableFile, schema: Schema) -> np.ndarray:
    """Filled and unfolded, and not yet scaled."""
    shape = len(table.lines), sum(map(width, schema.columns))
    if 8 * shape[0] * shape[1] > MAX_BYTES:
        raise InputError(f"{table.origin}: its categories unfold to more than {MAX_BYTES // 2**30} GiB")
    columns = [column_for(table, feature.name) for feature in schema.columns]
    matrix, start, filled, measured = np.empty(shape), 0, [], []
    for feature, column in zip(schema.columns, columns, strict=True) if len(matrix) else ():
        if feature.type == "category":
            values, gaps = _unfold(table, column.written, feature)
        else:
            gaps = np.isnan(values := _quantities(table, column, feature))
            if feature.type == "number" and _has_scaling(table, feature):
                measured.append(Measured(column, values[~gaps] if gaps.any() else values, feature.shift, feature.scale))
            values = np.where(gaps, feature.shift if feature.fill is None else feature.fill, values)[:, None]
        matrix[:, start : (start := start + width(feature))] = values
        if gaps.any():
            filled.append(f"{gaps.sum():,} in {excerpt(column.name, 40)}")
    refuse_other_units(table, measured)
    if filled:
        log.warning("%s: missing cells were filled: %s", table.origin, listed(filled, str))
    return matrix


def inputs(table: TableFile, schema: Schema) -> "Tensor":
    """What the model is given. Columns that the schema does not name are passed over."""
    return schema.describe().store(features(table, schema))


def _quantities(table: TableFile, column: Column, feature: Number | Date) -> np.ndarray:
    """NaN where a cell is missing."""
    if feature.type == "date":
        values = table.days(column, WAY_ON)
    elif isinstance(column, Parsed) and feature.unit != "%":
        values = column.cells
    else:
        read = Numbers(column.written)
        values = table.numbers(read, None if _holds_fractions(read, feature) else feature.unit, WAY_ON)
    if (too_large := np.abs(values - feature.shift) > _LARGEST * feature.scale).any():
        column.refuse(column.texts_in(too_large), f"is too large; {WAY_ON}")
    if table.schema:
        scaling = (feature.shift, feature.scale) if _has_scaling(table, feature) else None
        refuse_placeholders(table, column, values, feature.type == "date", scaling)
    return values


def _holds_fractions(read: Numbers, feature: Number) -> bool:
    """A DataFrame or a Parquet file has no way to write 96% but as 0.96."""
    present = ~read.gaps
    if feature.unit != "%" or not present.any() or not read.column.typed[present].all():
        return False
    median = np.median(read.plain[present])
    return bool(abs(median - feature.shift) <= max(5 * feature.scale, abs(median / 100 - feature.shift)))


def _has_scaling(table: TableFile, feature: Number | Date) -> bool:
    """Whether the schema tells what to expect. Hedgerow writes a scale of 1 for a constant or an unscaled column."""
    return bool(table.schema) and not (
        feature.scale == 1 and feature.fill is not None and feature.shift in (0, feature.fill)
    )


def _unfold(table: TableFile, column: Column, feature: Category) -> tuple[np.ndarray, np.ndarray]:
    positions = column.positions(feature.categories)
    gaps = column.gaps() & (positions < 0)
    if (strange := (positions < 0) & ~gaps).any():
        refuse_other_codes(table, column, feature.categories, strange)
        log.warning(
            "%s is not among its categories, %s; rows that count as none of them: %d of %d",
            *(column.first(strange), listed(feature.categories), column.counts[strange].sum(), len(column)),
        )
    if feature.fill is not None:
        positions[gaps] = feature.categories.index(feature.fill)
    return positions[column.codes, None] == np.arange(width(feature)), gaps[column.codes]


def listed(texts: list[str], show: Callable[[str], str] = repr) -> str:
    shown = ", ".join(show(excerpt(text, 60)) for text in texts[:_LISTED])
    return shown + f" and {len(texts) - _LISTED} more" * (len(texts) > _LISTED)
