"""pandas reads whole columns of numbers, and the result is that of reading each cell as text."""

from pathlib import Path

import numpy as np
import pandas
import pytest

from hedgerow.common.errors import InputError
from hedgerow.tasks.tables import delimited, preparation
from hedgerow.tasks.tables.column import Parsed
from hedgerow.tasks.tables.file import TableFile
from hedgerow.tasks.tables.inference import describe
from hedgerow.tasks.tables.options import options_of

ROWS = 60


def write(columns, separator=","):
    columns = columns | {"label": ["yes", "no"] * (len(next(iter(columns.values()))) // 2)}
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path("t.csv").write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def outcome(options):
    try:
        schema = describe(options_of(f"t.csv:{options}", "table"))
        return schema, preparation.features(TableFile.read(options_of("t.csv"), schema=schema), schema).tolist()
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(40))
def test_parsing_a_column_changes_no_result_and_no_refusal(seed, monkeypatch):
    random = np.random.default_rng(seed)
    separator, mark = [",.", ";,", ";."][seed % 3]
    kinds = [
        [f"{x:.{random.integers(1, 17)}f}".replace(".", mark) for x in random.normal(size=ROWS)],
        [f"{x:.3f}" for x in random.uniform(1, 9, ROWS)],
        [f"{x:03}" for x in random.integers(0, 8, ROWS)],
        [str(2**60 + x) for x in range(ROWS)],
        [str(x // 2 + 1) for x in range(ROWS)],
        random.choice(["True", "False", "None", "-"], ROWS).tolist(),
    ]
    columns = {name: list(kinds[random.integers(len(kinds))]) for name in ("a", "b", "c", "patient_id")}
    for cells in columns.values():
        if random.random() < 0.4:
            cells[random.integers(ROWS)] = random.choice(["", "NA", "n.a", "-999", "-999.0", "inf", "99.9"])
    write(columns, separator)
    options = random.choice(["", "missing=-999", "missing=99.9", "categories=a", "decimal=comma"])
    monkeypatch.setattr(delimited, "_SAMPLED_CELLS", 20)
    parsed, grid_of = outcome(options), delimited.Delimited.grid

    def as_text(*arguments):
        grid = grid_of(*arguments)
        return grid._replace(columns=list(map(grid.written, range(len(grid.columns)))))

    monkeypatch.setattr(delimited.Delimited, "grid", as_text)
    assert outcome(options) == parsed


@pytest.mark.parametrize("columns", [3, 100])
def test_a_table_of_numbers_is_read_once_and_never_as_text(columns, monkeypatch):
    numbers = np.random.default_rng(0).normal(size=(columns, ROWS)).round(3)
    numbers[0, 7] = np.nan
    write({f"x{k}": cells for k, cells in enumerate(numbers)})
    readings, read_csv = [], pandas.read_csv
    monkeypatch.setattr(pandas, "read_csv", lambda *given, **how: readings.append(how) or read_csv(*given, **how))
    schema = describe(options_of("t.csv", "table"))
    assert len(readings) == 1
    assert [column.fill for column in schema.columns] == pytest.approx(np.nanmedian(numbers, axis=1), abs=0.006)


def test_a_column_of_numbers_keeps_its_spelling():
    write({"code": ["007", "7", "1.10", "1.1"]})
    table = TableFile.read(options_of("t.csv"), ["label"])
    assert isinstance(table.columns["code"], Parsed)
    table.keep(np.array([True, True, True, False]))
    column = table.find("code")
    assert column.texts[column.codes].tolist() == ["007", "7", "1.10"]


def test_a_file_that_changes_between_two_readings_is_refused():
    write({"code": [1, 2]})
    table = TableFile.read(options_of("t.csv"), ["label"])
    write({"code": [20, 10]})
    with pytest.raises(InputError, match="changed while it was being read"):
        table.find("code")


def test_a_word_far_down_a_long_column_is_refused_with_its_line():
    write({"x": [*(np.arange(299_999) % 50 / 4), "oops"]})
    assert "line 300001, column 'x': 'oops' is not a finite number" in outcome("")
