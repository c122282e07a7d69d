"""The schema of pictures or arrays: their shape, classes and scaling, and no sample."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hedgerow.common.errors import InputError, excerpt
from hedgerow.tasks.description import MAX_CLASSES, Description
from hedgerow.tasks.tables.schema import Schema, read_json, without_version
from hedgerow.tasks.tables.spelling import fold, whole_number

# A table's schema is version 1, so a release that knows only those says that it is too old.
FORMAT_VERSION = 2
MAX_VALUES = 3 * 1024**2


class SampleSchema(BaseModel):
    """Apart from `kind`, the fields are those of a `Description`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Literal["pictures", "arrays"]
    """Pictures of any size are stretched to `shape`. Arrays must have it."""
    shape: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1, max_length=8)]
    classes: Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    target: tuple[float, Annotated[float, Field(gt=0)]] | None = None
    stored_as: Literal["float32", "uint8", "int64", "bool"] = "float32"
    scaling: list[Any] = [0.0, 1.0]
    magnitude: Annotated[float, Field(ge=0)] | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _as_texts(cls, classes: Any) -> Any:
        return list(map(label_text, classes)) if isinstance(classes, list) else classes

    @model_validator(mode="after")
    def _check(self) -> "SampleSchema":
        if (self.classes is None) == (self.target is None):
            raise ValueError("give either classes, or the target's shift and scale")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("a class is listed twice")
        if math.prod(self.shape) > MAX_VALUES:
            raise ValueError(f"a sample may have at most {MAX_VALUES:,} values")
        if self.kind == "pictures" and (len(self.shape), self.shape[0], self.stored_as) != (3, 3, "uint8"):
            raise ValueError("pictures have the shape [3, height, width], and are stored as uint8")
        scaling = np.array(self.scaling)
        if scaling.dtype.kind not in "fi" or len(scaling) != 2 or not np.isfinite(scaling).all():
            raise ValueError("scaling must hold what to subtract and what to divide by, as finite numbers")
        if (scaling[1] <= 0).any() or np.broadcast_shapes(scaling.shape[1:], self.shape) != self.shape:
            raise ValueError("scaling must fit the shape, and divide by positive numbers")
        return self

    def describe(self) -> Description:
        scaling = np.array(self.scaling, float).tolist()
        return Description(**self.model_dump(exclude={"kind"}, exclude_none=True) | {"scaling": scaling})

    def values(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.model_dump(mode="json", exclude_none=True)

    def text(self) -> str:
        """JSON with a line for each key, for people to edit."""
        lines = (f'  "{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in self.values().items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def of(cls, values: Any, origin: object) -> "SampleSchema":
        """Validate `values`, with an error that names the first wrong one."""
        if not isinstance(values, dict):
            raise InputError(f"{origin} must be a JSON object")
        values = without_version(values, FORMAT_VERSION, origin)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            parts = origin, *problem["loc"][:1], problem["msg"].removeprefix("Value error, ")
            raise InputError(excerpt(": ".join(map(str, parts)), 400)) from None

    @classmethod
    def describing(cls, kind: str, description: Description) -> "SampleSchema":
        values = description.model_dump(exclude={"features", "target" if description.classes else "classes"})
        return cls.of(values | {"kind": kind}, "the data's description")


def any_schema(values: Any, origin: object) -> Schema | SampleSchema:
    return (SampleSchema if isinstance(values, dict) and "kind" in values else Schema).of(values, origin)


def read_any_schema(path: Path) -> Schema | SampleSchema:
    return any_schema(read_json(path), path)


def label_text(label: Any) -> Any:
    """1, 1.0 and true are one class."""
    return str(int(label)) if isinstance(label, int | float) and label % 1 == 0 else label


def class_places(labels: Iterable[Any], classes: Sequence[str]) -> np.ndarray:
    """Each label's place among the classes, or -1. Letter case and leading zeros count only to tell two apart."""
    exact = {name: place for place, name in enumerate(classes)}
    keys = [_key(name) for name in classes]
    alike: dict[str, int] = {}
    for place, key in enumerate(keys):
        alike[key] = -1 if key in alike else place
    texts = [str(label_text(label)) for label in labels]
    places = {text: exact.get(text, alike.get(_key(text), -1)) for text in set(texts)}
    return np.array([places[text] for text in texts], np.int64)


def _key(name: str) -> str:
    return fold(name.strip()) if (number := whole_number(name)) is None else str(number)
