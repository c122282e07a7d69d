from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap, summary
from leaf_files import picture
from torch import nn
from torch.utils.data import TensorDataset

import hedgerow as api
from hedgerow.client.participant import Participant
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config, Training
from hedgerow.study.report.writing import write_report
from hedgerow.tasks import DATASETS
from hedgerow.tasks.tables import file as table_file

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 2)).round(2)
Y = (X[:, 0] > X[:, 1]).astype(int)
CLEAN = "width,height,colour,label,site\n" + "".join(
    f"{a},{b},{('red', 'blue')[n % 2]},{('cat', 'dog')[Y[n]]},s{n % 5}\n" for n, (a, b) in enumerate(X)
)
HONEST = "--attack none --strategy mean --rounds 15 --out run"


def table(text, parameters="client=site"):
    Path("My, Data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
    return DATASETS.build(Config(dataset=f"My, Data.CSV:{parameters}").dataset)


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper(),
    "mixed case": CLEAN.replace("dog", "Dog", 7).replace("s1", "S1", 3),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n", 9) + "\n \n",
    "title": "Pets; by size, 2026\n\n" + CLEAN,
    "padded title": "Pets,,,,\n,,,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "row numbers": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_reads_like_the_clean_one(way):
    expected = table(CLEAN).notes()
    assert expected["features"] == ["width", "height", "colour=blue", "colour=red"]
    assert (dataset := table(SAVED[way])).notes() == expected
    assert dataset.users("train")[1].names.tolist() == ["s0", "s1", "s2", "s3", "s4"]


@pytest.mark.parametrize(
    ("text", "parameters", "cause"),
    [
        (CLEAN, "label=lable", "did you mean 'label'"),
        (CLEAN, "client=sight", "unknown column 'sight'"),
        (CLEAN.replace("label", "kind"), "", "label=NAME"),
        (CLEAN.replace("colour", "class"), "", "choose one"),
        (CLEAN.replace("height", "WIDTH"), "", "two columns"),
        (CLEAN + "tall,1,red,cat,s0", "", "'tall' is not a finite number"),
        (CLEAN + "1,1,red,cat,", "client=site", "line 202, column 'site': '' is empty"),
        (CLEAN + "1,1,red,cat,s0,extra", "", "line 202"),
        (CLEAN.encode("utf-16"), "", "not UTF-8"),
        (CLEAN, "label=width", "task=regression"),
        (CLEAN, "task=regression", "labels that are numbers"),
        ("a;label\n" + "1,234;x\n2,500;y\n" * 5, "", "decimal=comma"),
        ("a,label\n" + "".join(f"id{n},{n % 2}\n" for n in range(200)), "", "ignore=a"),
        ("a;b;label\n" + "0,5;2.452;x\n1,5;950;y\n" * 5, "", "'2.452' may have a decimal point or thousands"),
        ("a,label\n" + "1,\u00e9\n2,e\u0301\n" * 5, "", "only one class"),
        ("a,label\n", "", "no rows"),
        ("", "", "is empty"),
        ("a,label\n1,0\n2,1\n", "", "too few samples"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_ambiguous_or_broken_table_is_refused_with_the_cause(text, parameters, cause):
    with pytest.raises(InputError, match=cause):
        table(text, parameters).fetch()


def test_decimals_on_request_and_the_size_limit(monkeypatch):
    for decimal, first in (("comma", 1.234), ("point", 1234)):
        assert table("a;label\n" + "1,234;x\n2,500;y\n" * 5, f"decimal={decimal}").contents.inputs[0, 0] == first
    monkeypatch.setattr(table_file, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="larger than the limit"):
        table(CLEAN).fetch()


@pytest.mark.slow
def test_a_table_trains_on_each_engine_and_notices_a_change(hedgerow):
    Path("Pets.csv").write_text(CLEAN)
    line = "run --dataset Pets.csv:client=site --byzantine 1 --rounds 15"
    hedgerow(f"{line} --out local")
    hedgerow(f"{line} --out grpc --engine grpc")
    assert summary("local")["accuracy"] > 0.85 and model_gap("local", "grpc") < 1e-5
    Path("Pets.csv").write_text(CLEAN.replace("cat", "dog", 1))
    assert "data has changed" in hedgerow(f"{line} --out local --resume", status=2)


@pytest.mark.parametrize("spec", ["secret.csv", "secret.npz", "secret/", "torch:factory=os:abort"])
def test_a_server_cannot_name_a_clients_files_or_code(spec):
    request = {protocol.PROTOCOL: protocol.VERSION, protocol.SETTINGS: Training(dataset=spec).model_dump_json()}
    with pytest.raises(InputError, match="give this client its copy"):
        Participant(0, torch.device("cpu")).handle(protocol.QUERY, {}, request)


def test_regression_is_reported_in_the_targets_units(hedgerow):
    target = 1000 + 50 * X @ [1, -2]
    np.savez("data.npz", X_train=X[:150], y_train=target[:150], x_test=X[150:], y_test=target[150:])
    assert "Mean squared error" in hedgerow(f"run --dataset data.npz:task=regression --clients 4 {HONEST}")
    run = api.load("run")
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
    model.load_state_dict(run.state_dict())
    inputs = torch.tensor((X[150:] - run.data["input_shift"]) / run.data["input_scale"]).float()
    guesses = model(inputs).detach().double().numpy()[:, 0] * run.data["target_scale"] + run.data["target_shift"]
    assert run.summary["loss"] == pytest.approx(np.mean((guesses - target[150:]) ** 2), rel=1e-3)
    assert run.summary["loss"] < 0.05 * target.var() and run.accuracy is None
    assert "loss-curves" in write_report(Path("run"), Path("report")).read_text()


def test_an_image_folder(hedgerow):
    for number in range(40):
        Path(folder := f"Photos/{('dark', 'light')[number % 2]}").mkdir(parents=True, exist_ok=True)
        pixels = RANDOM.integers(60, size=(9 + number, 12)) + 150 * (number % 2)
        Path(folder, f"{number}.PNG").write_bytes(picture(pixels))
    Path("Photos/dark/._0.PNG").write_text("from macOS")
    hedgerow(f"run --dataset Photos/:size=4 --clients 4 {HONEST}")
    assert summary("run")["accuracy"] == 1
    Path("Photos/dark/broken.png").write_text("no image")
    assert "broken.png" in hedgerow("data Photos/", status=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_notebook_passes_objects_and_gets_the_model_back_in_its_types(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(dtype)
    data = TensorDataset(torch.tensor(X), torch.tensor(Y))
    run = api.run(dataset=data, model=model, clients=5, byzantine=1, rounds=10, evaluate_every=5, out="run")
    assert run.accuracy > 0.85 and run.history["accuracy"].count() == 2 and len(run.history) == 10
    assert {key: t.dtype for key, t in run.state_dict().items()} == {
        key: t.dtype for key, t in model.state_dict().items()
    }
    assert run.plot().axes[0].lines[0].get_ydata()[-1] == run.accuracy
    with pytest.raises(api.InputError, match="other processes"):
        api.run(model=model, engine="grpc")
    assert api.make_rule("median")(X).tolist() == np.median(X, axis=0).tolist()
