"""Follows each tutorial in an empty folder: saves its titled blocks as files, and runs its `sh` blocks in one shell."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas
import pytest
from commands import BIN, ROOT, free_port, records, summary
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hedgerow


def pooled_predictions():
    pooled = pandas.concat(map(pandas.read_csv, sorted(Path().glob("clinic-*.csv"))))
    known, new = (
        pandas.get_dummies(t.drop(columns="patient_id"), columns=["sex"]) for t in (pooled, pandas.read_csv("new.csv"))
    )
    labels = known.pop("outlook")
    return (
        make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
        .fit(known, labels)
        .predict(new[known.columns])
    )


def follow(commands, page, environment=os.environ):
    text = (ROOT / "docs/tutorials" / page).read_text()
    for name, content in re.findall(r'(?ms)^```\w+ title="(.*?)"\n(.*?)^```', text):
        Path(name).write_text(content)
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", text)
    Path("tutorial.sh").write_text("".join(blocks).replace(":9092", f":{free_port()}") + "wait\n")
    environment = environment | {"HEDGEROW": str(ROOT), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return commands.start("bash", "-eu", "tutorial.sh", env=environment).ends_with(0, seconds=900)


@pytest.mark.slow
def test_the_first_experiment(commands):
    output = follow(commands, "first-experiment.md")
    accuracy = {run.name: summary(run)["accuracy"] for run in Path("runs").iterdir()}
    assert accuracy["honest"] == pytest.approx(0.95, abs=0.02) and accuracy["median"] > 0.9
    assert summary("runs/attacked")["diverged"] and summary("runs/median")["attackers_kept"] == 0
    assert max(accuracy["attacked"], accuracy["uneven"]) < 0.2 and accuracy["recommended"] > 0.7
    assert f"recommended  {accuracy['recommended']:.1%}" in output
    assert Path("runs/recommended/report/index.html").exists()


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler")
def test_from_a_new_defence_to_a_pdf(commands):
    follow(commands, "defence.md")
    tried, audit = summary("runs/try"), json.loads(Path("runs/audit/audit.json").read_text())
    assert tried["attackers_kept"] == 0 and tried["accuracy"] > 0.85
    assert audit["worst"] < tried["accuracy"] - 0.03 and audit["backdoor"]
    runs, paper = hedgerow.load("runs/table"), Path("runs/table/report/paper")
    ours = runs.query("chosen and strategy == 'near-median' and attack == 'search'")["accuracy"]
    text = subprocess.check_output(["pdftotext", "-layout", paper / "paper.pdf", "-"], text=True)
    assert len(runs) == 54 and re.search(rf"Near-median \(ours\) .*{100 * ours.mean():.2f} ?± ?\d", text)
    assert "test accuracy (%)" in text, "the figures are missing"
    assert all((paper / name).exists() for name in ("table.tex", "curves-search.pdf", "comparisons.csv"))


@pytest.mark.slow
def test_protecting_a_flower_app(commands, flower_environment):
    output = follow(commands, "protect.md", flower_environment)
    unprotected, protected = map(float, re.findall(r"Accuracy: ([\d.]+)%", output))
    assert unprotected < 15 and protected == pytest.approx(90, abs=4)
    assert "Trust: [0.0, 0.0, 0.2, 0.2, 0.2, 0.2, 0.2]" in output


@pytest.mark.slow
def test_the_sites_tutorial(commands):
    output = follow(commands, "sites.md")
    assert "'patient_id' looks like an id" in output and "held-out rows" in output
    found = pandas.read_csv("predictions.csv")
    worse = load_diabetes().target[found["patient_id"] - 1000] > 140
    accuracy = ((found["prediction"] == "Worse") == worse).mean()
    assert len(found) == 82 and accuracy > (pooled_predictions() == np.where(worse, "Worse", "Stable")).mean() - 0.05
    assert summary("run")["accuracy"] == pytest.approx(accuracy, abs=0.15)


@pytest.mark.slow
def test_the_operating_tutorial(commands):
    output = follow(commands, "operating.md")
    assert "3 of 4 are connected" in output and re.search(r"(?m)^3 +revoked", output)
    poisoned, recovered = records("run/superseded/1"), records("run")
    assert poisoned[20]["loss"] > 1.3 * poisoned[19]["loss"] and poisoned[-1]["auc"] < 0.5
    assert recovered[:20] == poisoned[:20] and len(recovered) == 40 and summary("run")["auc"] > 0.75
