"""Reading a table by a stored schema. In a run without one, data.json names the features, scaling and classes."""

from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError, excerpt

from .file import TableFile
from .options import USUAL_LABELS, TableOptions
from .schema import Schema, read_json
from .spelling import key


def open_by(path: Path, options: TableOptions) -> tuple[TableFile, Schema, bool]:
    """The table, the schema at `path`, and whether it was there as a schema."""
    values = read_json(path)
    if isinstance(values, dict) and "input_shift" in values:
        if (whole := path.with_name("schema.json")).exists():
            raise InputError(f"this run's schema is {whole}")
        table = TableFile.read(options, [options.label] if options.label else USUAL_LABELS, lenient=True)
        return table, from_features(values, options, table), False
    for name in ("ignore", "numbers", "categories"):
        if getattr(options, name):
            raise InputError(f"{name}= has no effect beside schema=; edit {path} instead")
    schema = Schema.of(values, path)
    if options.label and key(options.label) != key(schema.label.name):
        raise InputError(f"label={options.label}, but the label in {path} is {excerpt(schema.label.name, 60)!r}")
    return TableFile.read(options, schema=schema), schema, True


def possible_names(notes: dict[str, Any]) -> set[str]:
    """A feature is NAME or NAME=CATEGORY, and either part may hold an equals sign."""
    features = notes["features"]
    return {text[:end] for text in features for end, mark in enumerate(text + "=") if mark == "="}


def from_features(notes: dict[str, Any], options: TableOptions, table: TableFile | None) -> Schema:
    """The table's own names tell a column called a>=5 from a category of a column called a>."""
    known, columns = table.columns if table else {}, dict[str, dict[str, Any]]()
    for feature in notes["features"]:
        ends = [end for end, mark in enumerate(feature + "=") if mark == "="]
        end = next((end for end in reversed(ends) if feature[:end] in known), ends[0])
        name, category = feature[:end], feature[end + 1 :]
        column = columns.setdefault(name, {"name": name, "type": "category" if category else "number"})
        if category:
            column.setdefault("categories", []).append(category)
    label: dict[str, Any] = {
        "name": options.label or next((n for n in USUAL_LABELS if n in known and n not in columns), "label")
    }
    if "classes" in notes:
        label["classes"] = [text if isinstance(text, str) else str(int(text)) for text in notes["classes"]]
    else:
        label |= {"shift": notes["target_shift"], "scale": notes["target_scale"]}
    values = {"label": label, "columns": list(columns.values()), "decimal": options.decimal}
    scaling = np.stack([np.full(len(notes["features"]), notes[name]) for name in ("input_shift", "input_scale")])
    return Schema.of(values, "the run's data.json").scaled(scaling)
