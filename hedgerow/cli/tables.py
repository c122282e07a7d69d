"""`hedgerow schema`, `hedgerow predict` and `hedgerow export`."""

import gc
import re
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing
from hedgerow.common.text import printable

from .console import log, require_extra

if TYPE_CHECKING:
    from hedgerow.study.prediction import Predictor

RunArgument = Annotated[Path, Argument(metavar="RUN", help="The directory of a run.")]
Model = Annotated[
    str | None, Option(metavar="MODULE:FUNCTION", help="The run's own model, if it has one. It is imported.")
]
Force = Annotated[bool, Option("--force", help="Replace a different file at --out.")]
# What a spreadsheet would run. A label such as -1 or +ve cannot call anything, and keeps its spelling.
_FORMULA = re.compile(r"[=@].|[-+].*[(|!]", re.DOTALL)


def schema(
    table: Annotated[
        str, Argument(metavar="DATA", help="Data like the clients': FILE.csv:label=NAME, FOLDER or FILE.npz.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the schema. The default prints it.")
    ] = None,
    classes: Annotated[str, Option(metavar="A,B", help="Every class, if this data lacks some.")] = "",
    check: Annotated[Path | None, Option(metavar="FILE", help="Check the data against this schema instead.")] = None,
    force: Force = False,
) -> None:
    """Describe a table, a picture folder or arrays without any sample: inputs, classes and scaling."""
    from hedgerow.tasks.tables.options import names_a_table, options_of

    if check:
        if out or classes:
            raise InputError("--check writes nothing, so it takes neither --out nor --classes")
        return _check(table, check)
    names = [name.strip() for name in classes.split(",") if name.strip()]
    if not names_a_table(table):
        return _describe_samples(table, names, out, force)
    from hedgerow.tasks.tables.inference import describe

    _require_apart(out, options_of(table, "table").path)
    # A wide table makes many small objects, and each full collection would walk all of pandas again.
    gc.freeze()
    described = describe(options_of(table, "table"), names)
    _write(out, described.text().encode(), force)
    label = described.label
    log.info(
        "%s %d columns, to predict %s%s. It reveals their names, the classes, each category that at least 5 people "
        "have, and each number's mean, spread and median: read it before you share it.",
        *(f"{out} describes" if out else "This describes", len(described.columns), label.name),
        f" among {len(label.classes)} classes" if label.classes else "",
    )


def _check(source: str, path: Path) -> None:
    from hedgerow.tasks.on_device import open_data
    from hedgerow.tasks.tables.options import names_a_table
    from hedgerow.tasks.tables.schema import read_schema
    from hedgerow.tasks.tables.sites import SiteTable

    if names_a_table(source):
        SiteTable(source).samples(read_schema(path))
    else:
        open_data(source, path)


def _describe_samples(source: str, classes: list[str], out: Path | None, force: bool) -> None:
    from hedgerow.tasks.devices.inference import infer_schema
    from hedgerow.tasks.sample_files import split_options

    path = split_options(source)[0]
    if not (path.is_dir() or path.suffix.lower() == ".npz"):
        raise InputError(f"{source} is not a table, a folder of pictures or an NPZ file")
    _require_apart(out, str(path))
    described = infer_schema(source, classes)
    _write(out, described.text().encode(), force)
    log.info(
        "%s %s of shape %s, to predict %s. It reveals %s: read it before you share it.%s",
        *(f"{out} describes" if out else "This describes", described.kind, " x ".join(map(str, described.shape))),
        f"one of {len(described.classes)} classes" if described.classes else "a quantity",
        "the classes' names" if described.kind == "pictures" else "the classes and the values' means and spreads",
        " If other devices have more classes, add them to its list." if described.classes else "",
    )


def predict(
    run: RunArgument,
    table: Annotated[str, Argument(metavar="DATA", help="A table, a picture or a folder of them, or an NPZ file.")],
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Where to write. The default prints.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column, such as an id.")] = None,
    model: Model = None,
    force: Force = False,
) -> None:
    """Write a prediction for each row, picture or sample, in order, with each class's probability."""
    from hedgerow.tasks.tables.options import names_a_table, options_of

    _require_apart(out, options_of(table).path if names_a_table(table) else table)
    if out and out.suffix.lower() in (".xlsx", ".parquet"):
        raise InputError("predictions are written as CSV; give --out a name that ends in .csv")
    result = _predictor(run, model).of_file(table, keep or [])
    for name in result.select_dtypes(exclude="number"):
        result[name] = result[name].map(cache(_as_text))
    # Python writes the same digits as NumPy, in half the time.
    result = result.astype(dict.fromkeys(result.select_dtypes("float64"), object)).rename(columns=_as_text)
    separator = "\t" if out and out.suffix.lower() == ".tsv" else ","
    _write(out, result.to_csv(index=False, sep=separator).encode(), force)
    if out:
        print(f"{len(result):,} predictions are in {out}")


def export(
    run: RunArgument,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Where to write.")] = Path("model.onnx"),
    model: Model = None,
    force: Force = False,
) -> None:
    """Write a run's model and its preparation as one ONNX file, which takes raw columns, pictures or arrays."""
    require_extra("onnx", "onnx", "onnxscript")
    if out.suffix.lower() != ".onnx":
        raise InputError("give --out a name that ends in .onnx")
    from hedgerow.study.export import to_onnx

    _write(out, to_onnx(_predictor(run, model)), force)
    print(f"The model is in {out}")


def sites_dataset(source: str) -> str:
    """The data set for `hedgerow server --schema FILE`, or FILE:hidden=N."""
    from hedgerow.tasks.devices.dataset import devices_spec
    from hedgerow.tasks.devices.schema import SampleSchema, read_any_schema
    from hedgerow.tasks.tables.options import names_a_table
    from hedgerow.tasks.tables.sites import sites_spec

    path, parameters = found.groups() if (found := re.fullmatch(r"(.+):(\w+=.*)", source)) else (source, "")
    if names_a_table(path) or Path(path).is_dir() or path.lower().endswith(".npz"):
        raise InputError(f"--schema takes the file that `hedgerow schema {source} --out FILE` writes")
    found = read_any_schema(Path(path))
    return devices_spec(found, parameters) if isinstance(found, SampleSchema) else sites_spec(found, parameters)


def _predictor(run: Path, model: str | None) -> "Predictor":
    from hedgerow.runs.records import require_run
    from hedgerow.study.prediction import Predictor

    return Predictor(require_run(run), model)


def _as_text(cell: Any) -> Any:
    return "'" * bool(_FORMULA.match(cell)) + printable(cell) if isinstance(cell, str) else cell


def _require_apart(out: Path | None, table: str) -> None:
    """Not even --force replaces the table that is being read."""
    if out and out.resolve() == Path(table).expanduser().resolve():
        raise InputError(f"--out would replace the table {out}; choose another name")


def _write(path: Path | None, content: bytes, force: bool) -> None:
    if path is None:
        sys.stdout.write(content.decode())
    elif path.exists() and not path.is_file():
        # Such as /dev/stdout, which must not be replaced.
        with writing(path):
            path.write_bytes(content)
    elif force or not _holds_other(path, content):
        write_atomically(path.resolve(), content)
    else:
        raise InputError(f"{path} exists and holds something else; choose another --out, or add --force to replace it")


def _holds_other(path: Path, content: bytes) -> bool:
    """An empty file, as `mktemp` makes, has nothing to lose."""
    size = path.stat().st_size if path.exists() else 0
    return size > 0 and (size != len(content) or path.read_bytes() != content)
