"""The schema: everything that turns a table's cells into a model's inputs, and no rows."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError, model_validator

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.limits import MAX_CLASSES

from .options import DateOrder, DecimalMark
from .spelling import fold, key
from .text import parse_json, read_text

if TYPE_CHECKING:
    from hedgerow.tasks.description import Description

FORMAT_VERSION = 1
MAX_FEATURES = 65_536
MAX_SCHEMA_BYTES = 2**24
EPOCH = date(1970, 1, 1)


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _as_days(value: Any) -> Any:
    return (date.fromisoformat(value) - EPOCH).days if isinstance(value, str) else value


def _as_date(days: float) -> float | str:
    return days if days % 1 or abs(days) > 700_000 else (EPOCH + timedelta(days)).isoformat()


def _require_distinct(texts: Iterable[str], same: Callable[[str], str]) -> None:
    for text, count in Counter(map(same, texts)).items():
        if count > 1:
            raise ValueError(f"{excerpt(text, 40)!r} is listed twice")


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Day = Annotated[float, BeforeValidator(_as_days), PlainSerializer(_as_date)]
Scale = Annotated[float, Field(gt=0)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)


class Number(_Part):
    """One feature: (value - shift) / scale."""

    name: Text
    type: Literal["number"] = "number"
    unit: Text | None = None
    shift: float = 0.0
    scale: Scale = 1.0
    fill: float | None = None
    """Stands in for a missing cell. Without it, `shift` does."""


class Date(_Part):
    """One feature, counted in days."""

    name: Text
    type: Literal["date"] = "date"
    shift: Day = 0.0
    scale: Scale = 1.0
    fill: Day | None = None


class Category(_Part):
    """A feature for each category, of which a cell sets one. An unknown text sets none."""

    name: Text
    type: Literal["category"] = "category"
    categories: Annotated[list[Text], Field(min_length=1, max_length=MAX_FEATURES)]
    shift: list[float] | None = None
    scale: list[Scale] | None = None
    fill: Text | None = None
    """The category of a missing cell. Without it, a missing cell sets none."""

    @model_validator(mode="after")
    def _check(self) -> "Category":
        _require_distinct(self.categories, fold)
        if any(each is not None and len(each) != len(self.categories) for each in (self.shift, self.scale)):
            raise ValueError("shift and scale need a number for each category, or can be left out")
        if self.fill is not None and self.fill not in self.categories:
            raise ValueError("fill must be one of the categories")
        return self


class Label(_Part):
    """What is predicted: one of `classes` or, without them, a quantity."""

    name: Text
    classes: Annotated[list[Text], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    unit: Text | None = None
    shift: float | None = None
    scale: Scale | None = None

    @model_validator(mode="after")
    def _check(self) -> "Label":
        _require_distinct(self.classes or [], fold)
        if (self.shift is None, self.scale is None) != (bool(self.classes),) * 2:
            raise ValueError("give either classes, or the shift and scale of a quantity")
        return self


Feature = Annotated[Number | Date | Category, Field(discriminator="type")]


class Schema(_Part):
    label: Label
    columns: Annotated[list[Feature], Field(min_length=1, max_length=MAX_FEATURES)]
    missing: list[Text] | None = None
    """Texts that mark a missing cell, beyond the usual ones."""
    # How the first table was written. Another site may write otherwise, so only `header` is taken on trust.
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    header: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "Schema":
        _require_distinct((part.name for part in (self.label, *self.columns)), key)
        if sum(map(width, self.columns)) > MAX_FEATURES:
            raise ValueError(f"its columns unfold to more than {MAX_FEATURES:,} features")
        return self

    @property
    def features(self) -> list[str]:
        """The names of the model's inputs, in order."""
        return [
            key(column.name) + suffix
            for column in self.columns
            for suffix in ([f"={fold(text)}" for text in column.categories] if column.type == "category" else [""])
        ]

    @property
    def scaling(self) -> np.ndarray:
        """A row of what to subtract from each feature, and a row of what to divide it by."""
        pairs = ((column.shift or 0.0, column.scale or 1.0, width(column)) for column in self.columns)
        return np.hstack([[np.full(count, shift), np.full(count, scale)] for shift, scale, count in pairs])

    def describe(self) -> "Description":
        from hedgerow.tasks.description import Description

        label, features = self.label, self.features
        return Description(
            shape=(len(features),),
            classes=label.classes,
            target=(label.shift or 0.0, label.scale or 1.0),
            scaling=self.scaling.tolist(),
            features=features,
        )

    def scaled(self, scaling: np.ndarray) -> "Schema":
        """With this in place of its `scaling`."""
        parts = np.split(scaling, np.cumsum([width(column) for column in self.columns])[:-1], axis=1)
        columns = []
        for column, part in zip(self.columns, parts, strict=True):
            shift, scale = (part if column.type == "category" else part[:, 0]).tolist()
            columns.append(column.model_copy(update={"shift": shift, "scale": scale}))
        return self.model_copy(update={"columns": columns})

    def values(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.model_dump(mode="json", exclude_none=True)

    def text(self) -> str:
        """JSON with a line for each column, for people to edit."""
        values = self.values()
        columns = ",\n".join(f"    {json.dumps(column, ensure_ascii=False)}" for column in values.pop("columns"))
        head = "".join(f'  "{name}": {json.dumps(value, ensure_ascii=False)},\n' for name, value in values.items())
        return f'{{\n{head}  "columns": [\n{columns}\n  ]\n}}\n'

    @classmethod
    def of(cls, values: Any, origin: object) -> "Schema":
        """Validate `values`, with an error that names the first wrong one."""
        if not isinstance(values, dict):
            raise InputError(f'{origin} must be a JSON object with "label" and "columns"')
        values = without_version(values, FORMAT_VERSION, origin)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{origin}: {excerpt(_explain(error, values), 300)}") from None


def without_version(values: dict[str, Any], readable: int, origin: object) -> dict[str, Any]:
    """A schema that was written by hand may state no version."""
    values = dict(values)
    if (version := values.pop("format_version", readable)) != readable:
        raise InputError(f"{origin} has format version {excerpt(version, 20)}, and this Hedgerow reads {readable}")
    return values


def width(column: Number | Date | Category) -> int:
    return len(column.categories) if column.type == "category" else 1


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = list(problem["loc"])
    if place[:1] == ["columns"] and len(place) > 1 and isinstance(column := values["columns"][place[1]], dict):
        place[:3] = [f"column {column.get('name', int(place[1]) + 1)!r}"]
    wording = {
        "extra_forbidden": "there is no such key",
        "model_type": "it must be an object, in braces",
        "union_tag_invalid": "its type must be number, date or category",
        "union_tag_not_found": "it needs a type: number, date or category",
    }
    reason = wording.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    return ": ".join(filter(None, [", ".join(map(str, place)), reason]))


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, MAX_SCHEMA_BYTES), path)


def read_schema(path: Path) -> Schema:
    return Schema.of(read_json(path), path)
