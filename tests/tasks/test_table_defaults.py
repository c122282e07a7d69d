"""What a table gets with no options: people kept apart, nothing rare shared, and no cell taken for what it is not."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import held_out_samples, training_shares
from hedgerow.tasks import DATASETS
from hedgerow.tasks.tables import preparation
from hedgerow.tasks.tables.file import TableFile
from hedgerow.tasks.tables.inference import describe
from hedgerow.tasks.tables.options import FileOptions, options_of
from hedgerow.tasks.tables.sites import SiteTable

PERSON = np.random.default_rng(0).permutation(np.arange(240) // 4)


def patients(count=240, seed=0, **columns):
    random = np.random.default_rng(seed)
    usual = {
        "age": random.integers(20, 90, count),
        "weight": random.normal(75, 12, count).round(1),
        "fever": random.normal(37.2, 0.7, count).round(2),
        "label": random.choice(["well", "ill"], count),
    }
    return pandas.DataFrame(usual | columns)


def saved(frame, options="", name="t.csv"):
    frame.to_csv(name, index=False)
    return f"{name}:{options}"


def read(frame, options=""):
    dataset = DATASETS.build("csv:path=" + saved(frame, options).replace(":", ",", 1))
    dataset.fetch()
    return dataset


def schema_of(frame, options="", classes=()):
    return describe(options_of(saved(frame, options), "table"), classes)


def at_site(frame, schema, options=""):
    return SiteTable(saved(frame, options, "site.csv")).samples(schema).inputs.numpy()


def with_cell(frame, column, cell):
    return frame.assign(**{column: [*frame[column][:-1], cell]})


def on_both_sides(held_out, people=PERSON):
    return set(people[held_out]) & set(people[~held_out])


@pytest.mark.parametrize("written", ["{}", "P-{:03}"])
@pytest.mark.parametrize(
    "name",
    [
        "patient_id",
        "PatientID",
        "patient_nbr",
        "Subject",
        "USUBJID",
        "MRN",
        "NHS number",
        "id",
        "study.id",
        "case",
        "SEQN",
        "patientunitstayid",
        "pid_hash",
    ],
)
def test_a_person_is_on_one_side_of_every_split(name, written):
    frame = patients(**{name: [written.format(500 + 7 * number) for number in PERSON]})
    dataset = read(frame)
    assert dataset.notes()["features"] == ["age", "weight", "fever"]
    site = SiteTable("t.csv", schema_of(frame))
    for held_out in (dataset.contents.held_out, site.held_out):
        assert held_out.sum() == 48 and not on_both_sides(held_out)


def test_validation_takes_whole_people():
    dataset, settings = read(patients(mrn=PERSON, weight=PERSON / 3)), Training(clients=2, evaluate_on="both")
    samples, shares = training_shares(dataset, settings)
    trained = set(samples.inputs[np.concatenate(shares), 1].tolist())
    scored = set(held_out_samples(dataset, settings, "validation").inputs[:, 1].tolist())
    assert scored and not scored & trained


def test_the_person_is_chosen_among_other_ids_or_named():
    visits = patients(visit_id=np.arange(240), doctor_id=np.arange(240) % 30, patient_id=PERSON, site=PERSON % 3)
    for options in ("", "ignore=patient_id", "client=site", "client=patient_id,person=patient_id"):
        assert not on_both_sides(read(visits, options).contents.held_out)
    assert on_both_sides(read(visits, "person=none").contents.held_out)
    assert not on_both_sides(read(visits.assign(client_id=np.arange(240) % 4)).contents.held_out)
    named = read(patients(x=PERSON), "person=x")
    assert not on_both_sides(named.contents.held_out) and "x" not in named.notes()["features"]
    with pytest.raises(InputError, match=r"names too few people.*person=none"):
        read(patients(patient_id=PERSON % 3))


def test_copies_of_a_row_stay_together_without_an_id():
    assert not on_both_sides(read(patients(60).iloc[PERSON]).contents.held_out)


def test_the_classes_are_those_of_the_table():
    assert read(patients(label=[1, 3] * 120)).notes()["classes"] == [1, 3]


@pytest.mark.parametrize(
    ("labels", "text"), [(["ill", "well"], "Unknown"), (["yes", "no"], "None"), ([0, 1], "-99"), ([0, 1], "x")]
)
def test_a_label_that_says_nothing_is_refused_until_an_option_explains_it(labels, text):
    frame = with_cell(patients(label=labels * 120), "label", text)
    with pytest.raises(InputError, match=f"line 241.*missing={text} .*categories=label"):
        read(frame)
    assert (read(frame, f"missing={text}").class_count, read(frame, "categories=label").class_count) == (2, 3)


def test_a_quantity_is_not_taken_for_classes_and_none_can_be_one():
    with pytest.raises(InputError, match=r"task=regression.*categories=age"):
        read(patients(), "label=age")
    assert read(patients(label=["none", "mild", "severe"] * 80)).class_count == 3


SEEN = pandas.date_range("2020-01-01", periods=240)[PERSON]


@pytest.mark.parametrize(
    ("column", "text", "layout"),
    [
        *(("seen", text, "%Y-%m-%d") for text in ("9999-12-31", "0001-01-01", "1900-01-01", "1970-01-01")),
        ("seen", "2200-01-01", "%Y-%m-%d"),
        ("seen", "31/12/9999", "%d/%m/%Y"),
        *(("age", text, "%Y-%m-%d") for text in ("-999", "-99", "999")),
        ("weight", "999.9", "%Y-%m-%d"),
    ],
)
def test_a_placeholder_is_refused_until_it_is_called_missing(column, text, layout):
    clean = patients(seen=SEEN.strftime(layout))
    frame, schema = with_cell(clean, column, text), schema_of(clean)
    for attempt in (lambda: read(frame), lambda: at_site(frame, schema)):
        with pytest.raises(InputError, match=f"line 241, column '{column}': '{text}'.*missing="):
            attempt()
    expected = read(with_cell(clean, column, "")).contents.inputs
    assert (read(frame, f"missing={text}").contents.inputs == expected).all()


def test_a_value_that_only_looks_like_a_placeholder_is_kept():
    assert read(with_cell(patients(), "age", 99)).contents.inputs[-1, 0] == 99
    assert read(with_cell(patients(), "age", 999), "unusual=age").contents.inputs[-1, 0] == 999
    gains = patients(gain=[0] * 236 + [2174, 7688, 15024, 99999])
    assert at_site(gains, schema_of(gains))[-1, -1] > 10


@pytest.mark.parametrize(
    ("column", "factor", "offset"), [("weight", 2.2, 0), ("weight", 1000, 0), ("age", 1 / 100, 0), ("fever", 1.8, 32)]
)
def test_a_column_in_another_unit_is_refused_until_the_site_accepts_it(column, factor, offset):
    schema, site = schema_of(patients()), patients(60, seed=1)
    site[column] = (site[column] * factor + offset).round(4)
    with pytest.raises(InputError, match=f"'{column}' seems to be in another unit.*unusual={column}"):
        at_site(site, schema)
    assert len(at_site(site, schema, f"unusual={column}")) == 60 and len(at_site(site[:3], schema)) == 3


@pytest.mark.parametrize("load", [load_breast_cancer, load_iris, load_wine])
def test_a_site_with_other_patients_is_not_refused(load):
    sites = [rows for _, rows in load(as_frame=True).frame.groupby("target")]
    for author in sites:
        schema = schema_of(author, classes=["0", "1", "2"])
        assert [len(at_site(site, schema)) for site in sites] == list(map(len, sites))


def test_nor_is_a_childrens_hospital_years_later():
    random, schema = np.random.default_rng(2), schema_of(patients(seen=SEEN))
    age = random.integers(1, 17, 240)
    children = patients(age=age, weight=8 + 3.1 * age, seen=SEEN + pandas.Timedelta(days=3000))
    assert len(at_site(children, schema)) == 240


def test_other_codes_for_the_categories_are_refused_and_other_categories_are_not():
    schema = schema_of(patients(sex=["female", "male"] * 120, ward=["North", "South"] * 120))
    for codes in (["F", "M"], [0, 1]):
        with pytest.raises(InputError, match=r"seems to be a code.*unusual=sex"):
            at_site(patients(sex=codes * 120, ward="North"), schema)
    assert not at_site(patients(sex="male", ward=["East", "West"] * 120), schema)[:, -2:].any()


def test_the_schemas_author_does_not_settle_a_sites_doubts():
    schema = schema_of(patients(seen=SEEN.strftime("%d/%m/%Y"), dose=["1,5", "1,1"] * 120)[["seen", "dose", "label"]])
    site = pandas.DataFrame({"seen": ["02/01/2020"], "dose": ["1,300"], "label": ["ill"]})
    for options, cause in [("decimal=comma", "add dates="), ("dates=day-first", "add decimal=")]:
        with pytest.raises(InputError, match=cause):
            at_site(site, schema, options)
    shift, scale = schema.scaling
    found = at_site(site, schema, "decimal=comma,dates=month-first")[0] * scale + shift
    assert found == pytest.approx([(np.datetime64("2020-02-01") - np.datetime64("1970-01-01")).astype(int), 1.3])


def test_a_schema_to_share_has_no_rare_text():
    history = np.where(PERSON == 0, "Huntington", np.where(PERSON % 2, "flu", "asthma"))
    names = [f"Anna {'ABCDEFGHIJ'[number % 10]}{'aeiouy'[number // 10]}nd" for number in PERSON]
    frame = patients(name=names, history=history, load=np.where(PERSON == 0, 4321.0, np.nan))
    twice = pandas.concat([frame, frame])
    assert not re.search("Anna|Huntington|4321", (schema := schema_of(twice)).text())
    assert schema.features[3:] == ["history=asthma", "history=flu"]
    assert (at_site(frame, schema)[:, 3:].sum(axis=1) == (PERSON > 0)).all()
    assert "Huntington" in schema_of(twice, "categories=history").text()
    with pytest.raises(InputError, match=r"'Huntington' is a class that fewer than 5 people have.*--classes"):
        schema_of(twice, "label=history")
    assert schema_of(twice, "label=history", ["flu", "asthma", "Huntington"]).label.classes


def test_a_workbook_a_text_file_and_a_frame_agree_on_percentages_and_placeholders():
    percent = 88 + PERSON % 12
    texts = patients(oxygen=[f"{each}%" for each in percent], seen=[*SEEN[:-1].strftime("%Y-%m-%d"), "1900-01-01"])
    frame = texts.assign(oxygen=percent / 100, seen=pandas.to_datetime(texts["seen"]))
    with pandas.ExcelWriter("t.xlsx") as book:
        pandas.DataFrame({"About": ["Exported on Monday"]}).to_excel(book, sheet_name="notes", index=False)
        frame.to_excel(book, sheet_name="rows", index=False)
        for oxygen, weight in zip(book.sheets["rows"]["E"][1:], book.sheets["rows"]["B"][1:], strict=True):
            oxygen.number_format, weight.number_format = "0%", '0.0"%"'
    schema = schema_of(texts, "missing=1900-01-01")
    assert describe(options_of("t.xlsx:missing=1900-01-01", "table")) == schema
    expected = at_site(texts, schema)
    assert SiteTable("t.xlsx").samples(schema).inputs.numpy() == pytest.approx(expected)
    assert preparation.inputs(TableFile.of_frame(frame, FileOptions(), schema), schema) == pytest.approx(expected)
    with pytest.raises(InputError, match="is not in %"):
        preparation.inputs(TableFile.of_frame(frame.assign(oxygen=percent), FileOptions(), schema), schema)


def test_too_many_columns_are_refused_before_any_is_read():
    Path("t.csv").write_text("".join(f"c{n}," for n in range(70_000)) + "label\n" + "1," * 70_000 + "a\n")
    with pytest.raises(InputError, match="70,001 columns, and the limit is 65,536"):
        describe(options_of("t.csv", "table"))
