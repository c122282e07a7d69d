"""Four unlike sites, as real processes, beside scikit-learn's logistic regression on their pooled rows.

    python benchmarks/bench_sites.py penguins.csv species [--by body_mass_g]

A quarter of the rows is kept for the test. Each class of the rest is dealt out by a draw from Dir(0.5). With --by, the
rows are instead sorted by that column and cut into four unequal parts, so the sites differ in their features too.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

SITES, ALPHA = 4, 0.5
CUTS = (0.35, 0.6, 0.85)
ATTACK = "ipm:epsilon=100"


def owners(labels: pandas.Series, random: np.random.Generator) -> np.ndarray:
    """Drawn again until each site has a twelfth of the rows."""
    owner = np.zeros(len(labels), int)
    while np.bincount(owner, minlength=SITES).min() < len(labels) / 12:
        for label in sorted(set(labels)):
            rows = (labels == label).to_numpy()
            owner[rows] = random.choice(SITES, rows.sum(), p=random.dirichlet([ALPHA] * SITES))
    return owner


def pooled_accuracy(train: pandas.DataFrame, test: pandas.DataFrame, label: str) -> float:
    preparation = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    model = make_pipeline(preparation, LogisticRegression(max_iter=2000))
    return model.fit(train.drop(columns=label), train[label]).score(test, test[label])


def hedgerow(folder: Path, *lines: str) -> None:
    """Run these commands side by side."""
    command = [sys.executable, "-m", "hedgerow"]
    started = [subprocess.Popen([*command, *line.split()], cwd=folder, stdout=subprocess.DEVNULL) for line in lines]
    if any([process.wait() for process in started]):
        raise SystemExit("a command failed")


def federate(folder: Path, name: str, attacked: bool) -> tuple[pandas.Series, float]:
    """The predictions for the test rows, and the accuracy that the run reports."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    server = f"server --address {address} --schema schema.json --out {name} --clients {SITES + attacked}"
    clients = [f"client --server {address} --threads 1 --id {k + attacked} --data {k}.csv" for k in range(SITES)]
    if attacked:
        # The attacker is shown the honest updates, and sends a hundred times their mean, reversed.
        server += f" --attack {ATTACK} --byzantine 1"
        clients.append(f"client --server {address} --threads 1 --id 0 --data attacker.csv --attack {ATTACK}")
    hedgerow(folder, server, *clients)
    hedgerow(folder, f"predict {name} test.csv --out {name}.csv")
    reported = json.loads((folder / name / "summary.json").read_text())["accuracy"]
    return pandas.read_csv(folder / f"{name}.csv")["prediction"], reported


def measure(table: pandas.DataFrame, label: str, by: str | None, seed: int, folder: Path) -> str:
    table = table.sample(frac=1, random_state=seed, ignore_index=True)
    test, train = table[: len(table) // 4], table[len(table) // 4 :]
    places = train[by].rank(method="first", pct=True, na_option="top") if by else None
    owner = owners(train[label], np.random.default_rng(seed)) if places is None else np.searchsorted(CUTS, places)
    parts = dict(list(train.groupby(owner)))
    for name, rows in {**parts, "attacker": train[::4], "test": test, "train": train}.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    hedgerow(folder, f"schema train.csv:label={label} --out schema.json")
    cells = [f"{pooled_accuracy(train, test, label):.1%}"]
    for name in ("honest", "attacked"):
        predictions, reported = federate(folder, name, name == "attacked")
        cells += [f"{(predictions == test[label]).mean():.1%}", f"{reported:.1%}"]
    return " | ".join(cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("label")
    parser.add_argument("--by", metavar="COLUMN")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    print("| Table | Seed | Pooled | Sites | Reported | Attacked | Reported |")
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            labelled = pandas.read_csv(options.table).dropna(subset=options.label)
            cells = measure(labelled, options.label, options.by, seed, Path(scratch))
            print(f"| {options.table.stem} | {seed} | {cells} |", flush=True)
