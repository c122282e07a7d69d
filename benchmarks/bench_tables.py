"""`schema`, `run` and `predict` on large tables, beside the same work in pandas and scikit-learn."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas
from measuring import HEDGEROW, Line, race_commands

LIMIT = 1.5
_READ = """
import sys, joblib, pandas
from sklearn.compose import make_column_selector as of, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
table = pandas.read_csv("table.csv").drop(columns=["id", "visit"], errors="ignore")
for name in {"day", "moment"} & set(table):
    table[name] = pandas.to_datetime(table[name]).astype("int64")
labels = table.pop("label")
preparation = make_column_transformer(
    (StandardScaler(), of(dtype_include="number")),
    (OneHotEncoder(sparse_output=False), of(dtype_exclude="number")),
)
"""
# Both train the same perceptron for one pass over four fifths of the rows, and score it on the rest.
_TRAIN = """
table = table.fillna(table.median(numeric_only=True))
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
train, test, known, sought = train_test_split(table, labels, test_size=0.2, random_state=0)
model = make_pipeline(preparation, MLPClassifier((64,), solver="sgd", batch_size=128, max_iter=1)).fit(train, known)
model.score(test, sought)
joblib.dump(model, "model.joblib")
"""
_PREDICT = """
model = joblib.load("model.joblib")
shares = pandas.DataFrame(model.predict_proba(table.fillna(0)), columns=model.classes_)
shares.insert(0, "prediction", model.classes_[shares.to_numpy().argmax(axis=1)])
shares.to_csv("peer.csv", index=False)
"""


def numbers(rows: int, columns: int) -> dict:
    return {f"x{k}": values for k, values in enumerate(np.random.default_rng(0).normal(size=(columns, rows)).round(6))}


def mixed(rows: int) -> dict:
    random, start = np.random.default_rng(1), np.datetime64("2020-01-01")
    table = {name: np.where(random.random(rows) < 0.05, np.nan, values) for name, values in numbers(rows, 10).items()}
    table |= {f"kind{k}": random.choice(["north", "south", "east", "west"], rows) for k in range(8)}
    table |= {f"count{k}": random.poisson(3 * 10**k, rows) + 10**5 for k in range(4)}
    table |= {"id": random.permutation(rows), "visit": [f"V-{k:07}" for k in random.permutation(rows)]}
    moments = start + random.integers(0, 10**8, rows).astype("timedelta64[s]")
    return table | {"day": start + random.integers(0, 1000, rows), "moment": moments}


TABLES: dict[str, Callable[[], dict]] = {
    "500,000 x 30 numbers": lambda: numbers(500_000, 30),
    "200,000 x 26 with categories, dates and ids": lambda: mixed(200_000),
    "2,000 x 3,000 numbers": lambda: numbers(2000, 3000),
}


def write_table(name: str, folder: Path) -> int:
    table = pandas.DataFrame(TABLES[name]())
    table.assign(label=np.where(table["x0"] > 0, "yes", "no")).to_csv(folder / "table.csv", index=False)
    return len(table)


def compare(name: str, rows: int, folder: Path, laps: int) -> Iterator[Line]:
    steps = max(rows * 4 // 5 // (128 * 10 * 5), 1)
    training = f"--clients 10 --rounds 5 --attack none --set batch_size=128 --set local_steps={steps}"
    for command, peer in {
        "schema table.csv": "preparation.fit(table.fillna(table.median(numeric_only=True)))",
        f"run --dataset table.csv --out run {training}": _TRAIN,
        "predict run table.csv --out ours.csv --force": _PREDICT,
    }.items():
        work = command.split()[0]
        ours, theirs = [*HEDGEROW, *command.split()], [sys.executable, "-c", _READ + peer]
        reset = (lambda: shutil.rmtree(folder / "run", ignore_errors=True)) if work == "run" else (lambda: None)
        # Ours comes last, so that its run is there to predict from.
        cost = race_commands({"theirs": theirs, "ours": ours}, laps, folder, reset)
        for unit, own, other in zip(("s", "MB"), cost["ours"], cost["theirs"], strict=True):
            yield Line(f"`{work}`", name, own, "pandas and scikit-learn", other, LIMIT, unit)


def lines(device: str) -> Iterator[Line]:
    for name in TABLES:
        with tempfile.TemporaryDirectory() as scratch:
            yield from compare(name, write_table(name, Path(scratch)), Path(scratch), laps=3)
