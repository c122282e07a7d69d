"""Cells as people write them, and schemas as people edit them."""

import json
import re
import tracemalloc
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas
import pytest

from hedgerow.common.errors import InputError
from hedgerow.experiment.defaults import dataset_spec
from hedgerow.tasks import DATASETS, partition
from hedgerow.tasks.tables.schema import Schema, read_schema
from hedgerow.tasks.tables.sites import SiteTable

RANDOM = np.random.default_rng(0)
AMOUNTS = (RANDOM.normal(size=30) * 10.0 ** RANDOM.integers(1, 7, 30)).round(2)
DAYS = RANDOM.integers(15_000, 20_000, 30)


def read(text, parameters="", name="t.csv"):
    if text is not None:
        Path(name).write_text(text)
    dataset = DATASETS.build(dataset_spec(f"{name}:{parameters}"))
    dataset.fetch()
    return dataset


def with_column(cells, parameters="", name="x"):
    rows = "".join(f'{n % 3},"{cell}",{"ab"[n % 2]}\n' for n, cell in enumerate(cells))
    return read(f"other,{name},label\n{rows}", parameters)


def values(cells, parameters=""):
    dataset = with_column(cells, parameters)
    assert dataset.notes()["features"] == ["other", "x"]
    return dataset.contents.inputs[:, 1]


NUMERALS = {
    "thousands": lambda x: f"{x:,.2f}",
    "German": lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")),
    "French": lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", "\u202f,")),
    "Swiss": lambda x: f"CHF {x:,.2f}".replace(",", "'"),
    "dollars": lambda x: f"{'-' * bool(x < 0)}${abs(x):,.2f}",
    "accounts": lambda x: f"(${-x:,.2f})" if x < 0 else f" ${x:,.2f} ",
    "per cent": lambda x: f"{100 * x:.0f}%",
    "unit": lambda x: f"{x} kg",
    "minus sign": lambda x: f"{x}".replace("-", "\u2212"),
    "exponent": lambda x: f"{x:.12E}",
}


@pytest.mark.parametrize("way", NUMERALS)
def test_numbers_as_people_write_them(way):
    assert values(map(NUMERALS[way], AMOUNTS)) == pytest.approx(AMOUNTS, rel=1e-12)


@pytest.mark.parametrize(
    "layout",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT01:00+01:00"],
)
def test_dates_as_people_write_them(layout):
    assert values((date(1970, 1, 1) + timedelta(int(n))).strftime(layout) for n in DAYS).tolist() == DAYS.tolist()


def test_an_option_settles_a_doubt():
    assert values(["01/02/1970"] * 10, "dates=day-first")[0] == 31
    assert values(["01/02/70"] * 10, "dates=month-first")[0] == 1
    assert values(["1", "n/k", "-999", "3", "3"] * 2, "missing=n/k/-999").tolist() == [1, 3, 3, 3, 3] * 2
    assert with_column([1, 2] * 5, "categories=x").notes()["features"] == ["other", "x=1", "x=2"]
    assert with_column(range(10), "ignore=km/h", "km/h").notes()["features"] == ["other"]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2024"] * 20, "line 2, column 'x': '01/02/2024' may have the day or the month first; add dates="),
        (["13/02/2024"] * 20 + ["02/14/2024"], "line 22, column 'x': '02/14/2024' is not a date when read day-first"),
        (["2024-02-28"] * 20 + ["2024-02-30"], "line 22, column 'x': '2024-02-30' is not a date"),
        (["13/02/24"] * 20, "has a short year"),
        (["$1", "$2", "€3"] * 5, "line 4, column 'x': '€3' is not in $"),
        (["12%", "0.12"] * 5, "line 3, column 'x': '0.12' is not in %"),
        (["1,5", "2.5"] * 5, "'2.5' has a point where others have a decimal comma"),
        ([*range(20), "<5"], "'<5' is not a finite number, as others in its column are; correct it, or add missing="),
        ([*range(20), "7b"], "'7b' is not a plain number"),
        ([*range(20), "inf"], "'inf' is not a finite number"),
        ([f"{n} {'kg' if n % 3 else 'lb'}" for n in range(50, 90)], "'51 lb' is not written like the numbers"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_place(cells, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        with_column(cells)


ROWS = "".join(f"{n % 7}.5,{'xy'[n % 2]},{n % 2}\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "parameters", "cause"),
    [
        (ROWS, "label=1", "header=false"),
        (ROWS, "", "header=false"),
        ("a,b,label\n" + ROWS + "Total,,15\n", "", "line 32: 'Total' marks a row of totals"),
        ("a,b,label\n" + ROWS + "a,b,label\n" + ROWS, "", "line 32 repeats the header"),
        ('a,b,label\n1,"two\nlines",0\n\n' + ROWS + "4,1\n", "", "line 35: it has 2 of the 3 cells"),
        ("a,b,label\nkg,,0\n" + ROWS, "", "line 2, column 'a': 'kg'"),
        ('a,label,b\n1,0,"open\n' + ROWS, "", "EOF inside string"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_row_that_is_no_sample_is_refused(text, parameters, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(text, parameters)


def test_other_layouts_and_formats_read_like_the_clean_file():
    expected = read("a,b,label\n" + ROWS).notes()["sha256"]
    frame = pandas.read_csv("t.csv")
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", startrow=2)
    named = "a,b,label\n" + "".join(f"r{n},{row}\n" for n, row in enumerate(ROWS.split()))
    others = [read(None, name="t.parquet"), read(None, name="t.xlsx"), read(ROWS, "header=false,label=3"), read(named)]
    assert [other.notes()["sha256"] for other in others] == [expected] * 4
    for name in ("t.parquet", "t.xlsx"):
        with pytest.raises(InputError, match=f"cannot read {name} as"):
            read("not that", name=name)


def test_gaps_are_filled_from_the_training_rows_and_reported(caplog):
    cells = [str(n * n % 23) for n in range(30)]
    cells[3:7] = ["", "NA", "?", "#DIV/0!"]
    dataset = with_column(cells)
    known = [
        int(cell) for cell, out in zip(cells, dataset.contents.held_out, strict=True) if cell.isdigit() and not out
    ]
    assert dataset.contents.inputs[3:7, 1].tolist() == [np.median(known)] * 4 and "4 in x" in caplog.text
    assert with_column(["u", "", "v", "N/A"] * 3).contents.inputs[:4, 1:].tolist() == [[1, 0], [0, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [("yes no NA -", ["no", "yes"], 10), ("0 1 ? None", [0, 1], 10), ("+ - + ?", ["+", "-"], 15)],
)
def test_rows_without_a_label_are_left_out(labels, classes, rows, caplog):
    dataset = read("x,label\n" + "".join(f"{n % 3},{label}\n" for n, label in enumerate(labels.split() * 5)))
    assert dataset.notes()["classes"] == classes and len(dataset.contents.labels) == rows
    assert f"{20 - rows} of 20" in caplog.text


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("PassengerId", range(30)),
        ("patient_id", [n // 2 for n in range(60)]),
        ("Unnamed: 0", range(30)),
        ("who", [f"P-{n}" for n in range(30)]),
        ("remark", ["checked"] * 30),
        ("t", range(30)),
        ("t", range(900, 0, -7)),
        ("t", RANDOM.integers(1, 5000, 50).cumsum()),
        ("t", RANDOM.permutation(200)[:150]),
        ("t", [*range(1, 81), *range(1, 71)]),
        ("t", [*range(20), "", *range(21, 40)]),
        ("t", [f"{n}.0" for n in range(30)]),
        ("t", [1 + n // 3 for n in range(90)]),
    ],
)
def test_an_id_a_counter_or_a_remark_is_left_out(name, cells, caplog):
    assert with_column(cells, name=name).notes()["features"] == ["other"] and "ignore=" in caplog.text


def test_measurements_are_not_taken_for_ids(caplog):
    for name in ("paid", "valid", "lipid"):
        assert with_column(AMOUNTS, name=name).notes()["features"] == ["other", name]
    ages = RANDOM.integers(20, 90, 200)
    for name, cells in [
        ("x", np.sort(ages)),
        ("pt", ages),
        ("NO", ages),
        ("patient_age", ages),
        ("x", np.sort(DAYS / 7)),
    ]:
        assert with_column(cells, name=name).notes()["features"] == ["other", name.lower().replace("_", " ")]
    assert with_column([1, 5] * 9, name="ward_id").notes()["features"] == ["other", "ward id=1", "ward id=5"]
    assert with_column(range(30), "numbers=id", "id").notes()["features"] == ["other", "id"] and not caplog.text


def test_one_long_cell_costs_only_its_own_length():
    with_column(["ok", "late"] * 5)
    tracemalloc.start()
    with_column(["z" * 200_000, *["ok", "late"] * 2500])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * Path("t.csv").stat().st_size


def test_dirichlet_deals_two_classes_to_twenty_clients():
    labels = np.arange(11_000) % 2
    shares = partition("dirichlet", labels, 20, 0)
    assert sorted(np.concatenate(shares)) == list(range(11_000)) and min(map(len, shares)) >= 10
    assert np.mean([abs(labels[rows].mean() - 0.5) for rows in shares]) > 0.3


BY_HAND = {
    "label": {"name": "sick", "classes": [1, 0]},
    "columns": [
        {"name": "age", "type": "number", "shift": 50, "scale": 10, "fill": 45},
        {"name": "ward", "type": "category", "categories": ["B", "A"], "fill": "A"},
        {"name": "seen", "type": "date", "shift": "2024-01-01", "scale": 2},
    ],
}


def test_a_schema_written_by_hand_reads_a_table_in_any_order(caplog):
    Path("site.csv").write_text("Seen;note;SICK;ward;age\n2024-01-05;hi;0;b;60\n;;1.0;;\n2024-01-01;;0;C;30,5\n")
    schema = Schema.of(BY_HAND, "it")
    inputs, labels = SiteTable("site.csv").samples(schema)
    assert inputs.numpy() == pytest.approx(np.array([[1, 1, 0, 2], [-0.5, 0, 1, 0], [-1.95, 0, 0, 0]]))
    assert labels.tolist() == [1, 0, 1] and "line 4, column 'ward': 'C' is not among" in caplog.text
    assert Schema.of(json.loads(schema.text()), "it") == schema


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"scale": 10', '"scale": 0', "column 'age', scale: Input should be greater than 0"),
        ('"scale": 10', '"scael": 10', "column 'age', scael: there is no such key"),
        ('"shift": 50', '"shift": NaN', "finite"),
        ('"number"', '"float"', "column 'age': its type must be number, date or category"),
        ('["B", "A"]', '["a", "A"]', "'a' is listed twice"),
        ('"fill": "A"', '"fill": "C"', "fill must be one of the categories"),
        ('"name": "age"', '"name": "Sick"', "'sick' is listed twice"),
        (', "classes": [1, 0]', "", "give either classes"),
        ('{"label"', '{"format_version": 2, "label"', "format version 2"),
        ("]}", "],}", "is not JSON"),
    ],
)
def test_a_mistake_in_a_schema_is_named(old, new, cause):
    Path("schema.json").write_text(json.dumps(BY_HAND).replace(old, new))
    with pytest.raises(InputError, match=re.escape(cause)):
        read_schema(Path("schema.json"))


def test_the_schema_command_keeps_rows_out_and_edits_safe(hedgerow):
    rows = "".join(f"Person {n},{1000.123 + n * n},{'AB'[n % 2]},no\n" for n in range(30))
    Path("t.csv").write_text("name,pay,ward,sick\n" + rows)
    assert "--classes" in hedgerow("schema t.csv:label=sick", status=2)
    assert "reveals" in hedgerow("schema t.csv:label=sick --classes no,yes --out schema.json")
    pay = 1000.123 + np.arange(30) ** 2
    assert json.loads(Path("schema.json").read_text()) == {
        "format_version": 1,
        "label": {"name": "sick", "classes": ["no", "yes"]},
        "columns": [
            {
                "name": "pay",
                "type": "number",
                "shift": round(pay.mean()),
                "scale": round(pay.std()),
                "fill": round(np.median(pay)),
            },
            {"name": "ward", "type": "category", "categories": ["A", "B"]},
        ],
    }
    assert "--force" in hedgerow("schema t.csv:label=sick --classes no,maybe --out schema.json", status=2)
    assert "30 rows agree" in hedgerow("schema t.csv --check schema.json")
    Path("t.csv").write_text("name,pay,ward,sick\n" + rows + "X,1,A,maybe\n")
    assert "line 32, column 'sick': 'maybe'" in hedgerow("schema t.csv --check schema.json", status=2)
