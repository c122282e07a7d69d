"""Follows each tutorial in an empty folder: saves its titled blocks as files, and runs its `sh` blocks in one shell."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas
import pytest
from commands import BIN, ROOT, free_port, records, summary, until
from federations import Site
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from watching import fetch, headlines

import hedgerow
from hedgerow.runs.event_log import read_log
from hedgerow.tasks.on_device import open_data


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


def start(commands, page, environment=os.environ):
    text = (ROOT / "docs/tutorials" / page).read_text()
    for name, content in re.findall(r'(?ms)^```\w+ title="(.*?)"\n(.*?)^```', text):
        Path(name).write_text(content)
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", text)
    script = "".join(blocks).replace(":9092", f":{free_port()}").replace(":9093", f":{free_port()}")
    Path("tutorial.sh").write_text(script + "wait\n")
    environment = environment | {"HEDGEROW": str(ROOT), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return commands.start("bash", "-eu", "tutorial.sh", env=environment)


def follow(commands, page, environment=os.environ):
    return start(commands, page, environment).ends_with(0, seconds=900)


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
def test_the_operating_drill(commands):
    shell, doubted_on_page = start(commands, "operating.md"), set()
    address = until(lambda: re.search(r"http://\S+token=\S+(?=\n)", shell.output), 300)[0]
    while not Path("run/superseded").exists() and shell.poll() is None:
        doubted_on_page.add(headlines(fetch(address)[1])["Doubted"][0])
        time.sleep(0.5)
    output = shell.ends_with(0, seconds=900)
    assert "'patient_id' looks like an id" in output and re.search(r"(?m)^4 +revoked", output)

    (alert,) = Path("alerts.txt").read_text().splitlines()
    assert 21 <= int(re.search(r"Client 4 is doubted since round (\d+)", alert)[1]) <= 30
    assert "Client 4" in doubted_on_page

    story = [(event["event"], event.get("client")) for event in read_log(Path("run"))]
    lives = [("started", None), ("doubted", 4), ("stopped", None), ("revoked", 4), ("rolled back", None)]
    lives += [("resumed", None), ("resumed", None), ("finished", None)]
    assert [entry for entry in story if entry[0] not in ("enrolled", "joined", "left", "refused", "renewed")] == lives
    assert story[:5] == [("enrolled", site) for site in range(5)]
    assert sorted(story[6:11]) == [("joined", site) for site in range(5)]
    after = story[story.index(("resumed", None)) + 1 :]
    assert ("refused", 4) in after and ("joined", 4) not in after
    assert "renewed" in dict(after[: after.index(("resumed", None))]) and "It had ended without a word" in output

    recovered = records("run")
    assert recovered[:20] == records("run/superseded/1")[:20] and len(recovered) == 100
    assert not any(record["trust"][4] for record in recovered[20:])
    assert summary("run")["accuracy"] == pytest.approx(without_the_fifth_site(commands)["accuracy"], abs=0.02)

    found = pandas.read_csv("predictions.csv")
    truth = np.where(load_diabetes().target[found["patient_id"] - 1000] > 140, "Worse", "Stable")
    assert len(found) == 82 and (found["prediction"] == truth).mean() > (pooled_predictions() == truth).mean() - 0.05


def without_the_fifth_site(commands):
    site = Site(commands, 4, secure=False)
    site.serve("--schema schema.json --out alone")
    for client in range(4):
        site.join(client, data_file=open_data(Path(f"clinic-{client}.csv"), None))
    site.server.ends_with(0)
    return summary("alone")
