"""Runs on a table that earlier releases stored.

In `messy`, 0.1.0 took an id, $30 and NA as features and categories. In `visits`, 0.2.0 took a row count, -999 and
1900-01-01 as values, dropped a per cent sign, made up a class 0, and put patients on both sides of its splits.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from commands import model_gap, summary

from hedgerow import load


@pytest.fixture(autouse=True)
def _stored():
    for release in ("0.1.0", "0.2.0"):
        shutil.copytree(Path(__file__).with_name(f"tables-{release}"), ".", dirs_exist_ok=True)


def outputs_by_hand(run, table):
    data, weights = run.data, {key: tensor.double().numpy() for key, tensor in run.state_dict().items()}
    columns = {"id": table["id"], "body mass": table["Body_Mass"], "age>=65": table["age>=65"]}
    for name in ("Band", "fee", "region", "Outcome"):
        columns |= {f"{name}={text}".lower(): table[name] == text for text in set(table[name])}
    inputs = (np.stack([columns[name] for name in data["features"]], axis=1) - data["input_shift"]) / data[
        "input_scale"
    ]
    hidden = np.maximum(inputs @ weights["1.weight"].T + weights["1.bias"], 0)
    return hidden @ weights["3.weight"].T + weights["3.bias"]


def test_they_predict_with_the_preparation_that_they_had(hedgerow):
    table = pandas.read_csv("wards.csv", keep_default_na=False)
    table.iloc[:, ::-1].drop(columns="Outcome").to_csv("new.csv", index=False)
    hedgerow("predict messy new.csv --out out.csv")
    found, logits = pandas.read_csv("out.csv"), outputs_by_hand(load("messy"), table)
    assert found["prediction"].tolist() == np.array(["ICU", "Sent Home"])[logits.argmax(axis=1)].tolist()
    assert found["probability_ICU"].to_numpy() == pytest.approx(1 / (1 + np.exp(logits @ [-1, 1])), abs=1e-5)

    Path("wards.csv").unlink()
    assert load("messy").predict(table)["prediction"].tolist() == found["prediction"].tolist()
    run = load("clean")
    days = outputs_by_hand(run, table)[:, 0] * run.data["target_scale"] + run.data["target_shift"]
    assert run.predict(table)["prediction"].to_numpy() == pytest.approx(days, abs=1e-4)


@pytest.mark.parametrize("name", ["clean", "messy"])
def test_they_resume(hedgerow, name):
    hedgerow(f"run --resume --out {name}-killed")
    assert model_gap(name, f"{name}-killed") < 1e-5
    hedgerow(f"run --resume --out {name}-killed")
    before, after = (load(run).predict("wards.csv") for run in (name, f"{name}-killed"))
    pandas.testing.assert_frame_equal(before, after, atol=1e-4)


def test_a_clean_table_trains_as_it_did(hedgerow):
    hedgerow("run clean/config.toml --out again")
    assert model_gap("clean", "again") < 1e-5


def test_a_run_keeps_the_features_classes_and_splits_that_a_new_one_would_not_have(hedgerow):
    assert "sheet=NAME" in hedgerow("run --dataset visits.xlsx:label=grade --out new", status=2)
    hedgerow("predict visits visits.xlsx --out out.csv")
    pandas.testing.assert_frame_equal(pandas.read_csv("out.csv"), pandas.read_csv("visits-predictions.csv"), atol=1e-6)
    schema = Path("visits/schema.json").read_text()
    for rounds in (3, 4):
        hedgerow(f"run --resume --rounds {rounds} --out visits")
    assert model_gap("visits", "visits-longer") < 1e-5 and Path("visits/schema.json").read_text() == schema
    assert summary("visits")["loss"] == pytest.approx(summary("visits-longer")["loss"], abs=1e-5)
