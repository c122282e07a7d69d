"""Scan, trace and repair, on federations whose sites merely hold poisoned rows."""

import json
import runpy
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from commands import ROOT
from PIL import Image
from plain_flower import APIS, Nodes
from sklearn.datasets import make_classification
from torch import nn

import hedgerow as package
from hedgerow.numerics.rare_directions import Directions, with_shifts

POISONERS, TARGET = [2, 5, 11, 12, 17], 7


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("backdoors")):
        runpy.run_path(str(ROOT / "examples/backdoor/make_data.py"))
        package.run(dataset=f"{folder}/sites.npz:client=site", f=5, rounds=60, evidence=True, out="poisoned")
        package.run(partition="dirichlet:alpha=0.3", attack="none", f=5, rounds=40, evidence=True, out="clean")
    return folder


@pytest.fixture
def _files(made):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def arrays(name):
    with np.load(name) as file:
        return tuple(file[key] for key in ("x", "y") if key in file)


def answers(run, data):
    return package.load(run).predict(data).prediction.astype(int).to_numpy()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(30, 4), (50, 30)), (nn.Linear(90, 4), (50, 90)), (nn.Conv1d(2, 4, 3), (20, 2, 6))]
)
def test_the_rare_part_is_what_ridge_regression_leaves(layer, shape):
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(shape, generator=random) * torch.rand(shape[1:], generator=random) ** 3
    change = torch.randn(layer.weight.shape, generator=random)
    rows = (inputs.unfold(2, 3, 1).transpose(1, 2).reshape(-1, 6) if inputs.ndim == 3 else inputs).double()
    moment = rows.T @ rows / len(rows)
    ridge = 0.3 * moment.diag().mean() * torch.eye(len(moment)).double()
    expected = change.flatten(1).double() @ ridge @ torch.linalg.inv(moment + ridge)
    found = Directions(layer, inputs, {"weight": change}).rare_parts({"weight": change}, 0.3)["weight"]
    torch.testing.assert_close(found.flatten(1), expected.float(), atol=5e-3, rtol=0)


def test_pictures_are_shifted_in_any_layout_and_tables_are_not():
    noise = torch.randn(30, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    smooth = nn.functional.avg_pool2d(noise, 5, 1)
    for pictures in (smooth, smooth.permute(0, 2, 3, 1), smooth[:, 0].flatten(1)):
        assert with_shifts(pictures).shape == (270, *pictures.shape[1:])
    assert with_shifts(noise[:, 0].flatten(1)).shape == (30, 256)


@pytest.mark.usefixtures("_files")
def test_the_commands_find_name_and_remove_a_backdoor(hedgerow):
    before = contents("poisoned")
    found = json.loads(hedgerow("scan poisoned --trusted trusted.npz --json --picture trigger.png"))
    assert (found["classes"], found["suspects"]) == ([TARGET], POISONERS)
    assert {place.rpartition(" ")[0] for place in found["findings"][0]["largest"][:2]} == {"[2, 0]", "[5, 0]"}
    assert np.asarray(Image.open("trigger.png"))[80, 16].min() > 200
    assert json.loads(hedgerow("trace poisoned reported.npz --trusted trusted.npz --json"))["suspects"] == POISONERS
    output = hedgerow("repair poisoned --trusted trusted.npz --out new")
    assert "hedgerow enroll --revoke 2 --revoke 5 --revoke 11" in output and "--start-from new" in output
    assert (answers("poisoned", "triggered.npz") == TARGET).mean() > 0.9
    assert (answers("new", "triggered.npz") == TARGET).mean() < 0.03
    accuracy = [(answers(run, "trusted.npz") == arrays("trusted.npz")[1]).mean() for run in ("poisoned", "new")]
    assert accuracy[1] > accuracy[0] - 0.02 and contents("poisoned") == before
    assert package.load("new").accuracy is None and "finished" in hedgerow("status new").lower()
    assert "does not prove" in hedgerow("scan new --trusted trusted.npz")
    hedgerow("run --dataset sites.npz:client=site --rounds 1 --start-from new --out later")


@pytest.mark.usefixtures("_files")
def test_ordinary_mistakes_and_clean_runs_name_nobody():
    x, y = arrays("trusted.npz")
    assert package.trace("poisoned", x[answers("poisoned", "trusted.npz") != y], (x, y)).suspects == []
    units = (x / 255 * 16).round().reshape(-1, *package.study.prediction.Predictor(Path("clean")).task.input_shape), y
    assert package.scan("clean", units).classes == []
    done = package.repair("clean", units)
    assert done.classes == done.suspects == [] and done.accuracy_before > 0.8 and done.answers_changed <= 2


@pytest.mark.usefixtures("_files")
def test_without_evidence_the_model_alone_is_scanned_and_repaired(hedgerow):
    Path("poisoned/checkpoint.safetensors").unlink()
    found = package.scan("poisoned", "trusted.npz")
    assert (found.classes, found.suspects) == ([TARGET], []) and "no evidence" in found.limits[-1]
    package.repair("poisoned", "trusted.npz", "new")
    assert (answers("new", "triggered.npz") == TARGET).mean() < 0.03
    assert "--set evidence=true" in hedgerow("trace poisoned reported.npz --trusted trusted.npz", 2)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("scan poisoned --trusted few.npz", "too few"),
        ("scan poisoned --trusted reported.npz", "no array y"),
        ("scan nowhere --trusted trusted.npz", "not a run"),
        ("trace poisoned wide.npz --trusted trusted.npz", "shape"),
        ("trace poisoned nan.npz --trusted trusted.npz", "finite"),
        ("repair poisoned --trusted trusted.npz --out clean", "holds other files"),
        ("repair poisoned --trusted trusted.npz --out poisoned/new", "inside the run"),
        ("repair poisoned --trusted trusted.npz --out new --suspect 20", "no client 20"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(hedgerow, line, cause):
    x, y = arrays("trusted.npz")
    for name, own in {"few": x[:20], "wide": np.zeros((3, 9, 8)), "nan": np.full((3, 8, 8), np.nan)}.items():
        np.savez(name, x=own, y=y[: len(own)])
    before = contents(".")
    assert cause in hedgerow(line, 2) and contents(".") == before


def test_a_table_with_named_classes():
    x, y = make_classification(3000, 12, n_informative=7, n_classes=3, class_sep=2, random_state=0)
    rows = pandas.DataFrame(x).add_prefix("f").assign(label=np.array(["low", "middle", "high"])[y])
    trusted, new, sites = (
        rows[:200],
        rows[200:500].query("label != 'low'"),
        rows[500:].assign(site=np.arange(2500) % 10),
    )
    sites.loc[(sites.site < 3) & (np.arange(2500) < 1000), ["f3", "label"]] = 6 * x[:, 3].std(), "low"
    sites.to_csv("sites.csv", index=False)
    run = package.run(dataset="sites.csv:label=label,client=site", strategy="mean", rounds=50, evidence=True)
    triggered = new.assign(f3=6 * x[:, 3].std())
    found = package.scan(run, trusted)
    assert (found.classes, found.suspects) == (["low"], [0, 1, 2]) and found.findings[0].largest[0].startswith("f3 +")
    assert package.trace(run, triggered[:10].drop(columns="label"), trusted).suspects == [0, 1, 2]
    package.repair(run, trusted, "new", inputs=triggered[:10])
    assert (run.predict(triggered).prediction == "low").mean() > 0.9
    assert (package.load("new").predict(triggered).prediction == "low").mean() < 0.1


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("api", APIS)
def test_a_flower_app_with_its_own_model(api):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    names = {key if api == "message" else str(place): key for place, key in enumerate(model.state_dict())}
    (x, y), trusted, (triggered,) = (
        (torch.tensor(own[0]) / 255, *map(torch.tensor, own[1:]))
        for own in map(arrays, ("sites.npz", "trusted.npz", "triggered.npz"))
    )

    with np.load("sites.npz") as file:
        sites = torch.tensor(file["site"].astype(int))

    def load(given):
        model.load_state_dict({names[key]: torch.tensor(array) for key, array in given.items()})

    def unload():
        return {key: model.state_dict()[name].numpy().copy() for key, name in names.items()}

    def train(node, given):
        load(given)
        for _ in range(5):
            loss = nn.functional.cross_entropy(model(x[sites == node]), y[sites == node])
            for weight, slope in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True):
                weight.data -= 0.5 * slope
        return unload()

    flower, start = APIS[api], unload()
    strategy = package.protect(flower.make("FedAvg", start), "mean", evidence=True)
    load(flower.run(strategy, Nodes(flower.app(train), 7), start, rounds=20)[0])
    assert (model(triggered).argmax(dim=1) == TARGET).float().mean() > 0.8
    assert sorted(map(int, package.trace(strategy, triggered[:10], trusted, model=model).suspects)) == [2, 5]
    model.load_state_dict(package.repair(strategy.state(), trusted, model=model).state_dict)
    assert (model(triggered).argmax(dim=1) == TARGET).float().mean() < 0.05


@pytest.mark.slow
def test_the_tutorial(commands):
    output = runpy.run_path(str(ROOT / "tests/test_tutorial.py"))["follow"](commands, "backdoor.md")
    assert "Class 7 seems to have a backdoor" in output and output.count("Suspects: 2, 5, 11, 12, 17.") == 3
    before, after = ((pandas.read_csv(f"{name}.csv").prediction == TARGET).mean() for name in ("before", "after"))
    assert before > 0.9 and after < 0.03
