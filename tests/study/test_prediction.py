import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import tomli
import tomli_w
from torch import nn

import hedgerow as api
from hedgerow.tasks import DATASETS

QUICK = {"clients": 3, "attack": "none", "strategy": "mean", "rounds": 15}


@pytest.fixture
def table():
    random, rows = np.random.default_rng(1), 150
    pay, ward, days = (
        random.normal(3000, 900, rows),
        random.choice(["North", "South"], rows),
        random.integers(400, size=rows),
    )
    risk = (pay - 3000) / 900 + (ward == "North") + days / 200 - 1.5
    frame = pandas.DataFrame({"id": range(rows), "Pay": pay.round(2), "Ward": ward})
    frame["Seen"] = pandas.Timestamp("2024-01-01") + pandas.to_timedelta(days, "D")
    frame[["Pay", "Ward"]] = frame[["Pay", "Ward"]].mask(random.random((rows, 2)) < 0.05)
    frame = frame.assign(label=np.where(risk > 0, "High Risk", "OK"), cost=100 + 20 * risk)
    frame.assign(Pay=frame["Pay"].map("${:,.2f}".format, na_action="ignore")).to_csv("t.csv", index=False)
    return frame


def test_predictions_give_the_runs_own_score(table, hedgerow):
    run = api.run(dataset="t.csv:ignore=cost", out="run", **QUICK)
    hedgerow("predict run t.csv --out out.csv --keep id")
    found, held_out = pandas.read_csv("out.csv"), DATASETS.build(run.config.dataset).contents.held_out
    assert list(found) == ["id", "prediction", "probability_High Risk", "probability_OK"]
    assert (found["prediction"] == table["label"])[held_out].mean() == run.accuracy > 0.85
    chances = np.where(table["label"] == "OK", found["probability_OK"], found["probability_High Risk"])
    assert -np.log(chances[held_out]).mean() == pytest.approx(run.summary["loss"], rel=1e-5)

    shuffled = table.sample(frac=1, random_state=0)[["Seen", "Ward", "Pay"]]
    pandas.testing.assert_frame_equal(run.predict(shuffled), found.drop(columns="id").loc[shuffled.index], atol=1e-6)
    assert list(run.predict(shuffled[:0])) == list(found)[1:]
    with pytest.raises(api.InputError, match="no column 'Ward'"):
        run.predict(table.drop(columns="Ward"))


def test_every_row_of_a_short_file_gets_its_prediction(table, hedgerow):
    run = api.run(dataset="t.csv:ignore=cost", out="run", **QUICK)
    Path("new.csv").write_text('ward,pay,seen,note\nnorth,"4,100",2024-06-01,=1+1\n,,,\nWest,900,2024-01-09,\n')
    assert "'West' is not among" in hedgerow("predict run new.csv:decimal=point --out out.csv --keep note")
    typed = {"Ward": ["North", None, None], "Pay": [4100, None, 900], "Seen": ["1 June 2024", None, "9 Jan 2024"]}
    found = pandas.read_csv("out.csv")
    pandas.testing.assert_frame_equal(found.drop(columns="note"), run.predict(pandas.DataFrame(typed)))
    assert found["note"][0] == "'=1+1"
    Path("new.csv").write_text("ward,pay,seen\n,-,-\nNorth,1,2024-01-01\n")
    assert "line 2: '-' alone marks a row of units" in hedgerow("predict run new.csv", status=2)
    assert "would replace" in hedgerow("predict run new.csv --out new.csv", status=2)


@pytest.mark.parametrize("labels", [[3, 10], [False, True], [1, 2]])
def test_predictions_have_the_type_of_the_labels(table, labels):
    table["label"] = np.array(labels)[(table["label"] == "OK").astype(int)]
    table.to_parquet("t.parquet")
    found = api.run(dataset="t.parquet:ignore=cost", out="run", **QUICK).predict(table)["prediction"]
    assert found.dtype == table["label"].dtype and (found == table["label"]).mean() > 0.85


class Squeezed(nn.Linear):
    def forward(self, inputs):
        return {"logits": super().forward(inputs).squeeze()}


def test_regression_with_a_model_given_as_an_object(table):
    run = api.run(dataset="t.csv:label=cost,task=regression,ignore=label", model=Squeezed(4, 1), out="run", **QUICK)
    errors = run.predict(table)["prediction"] - table["cost"]
    held_out = DATASETS.build(run.config.dataset).contents.held_out
    assert (errors[held_out] ** 2).mean() == pytest.approx(run.summary["loss"], rel=1e-4)
    with pytest.raises(api.InputError, match="pass it again"):
        api.load("run").predict(table)
    assert api.load("run").predict(table, model=Squeezed(4, 1)).equals(run.predict(table))


def test_a_run_on_other_data_is_refused(hedgerow):
    hedgerow("run --rounds 1 --out run")
    assert "not trained on a table" in hedgerow("predict run t.csv", status=2)


@pytest.mark.parametrize("parameters", ["ignore=cost", "label=cost,task=regression,ignore=label"])
def test_onnx_runtime_gives_the_same_predictions(table, hedgerow, parameters):
    runtime = pytest.importorskip("onnxruntime")
    expected = api.run(dataset=f"t.csv:{parameters}", out="run", **QUICK).predict(table)
    hedgerow("export run --out model.onnx")
    days = (table["Seen"] - pandas.Timestamp(0)).dt.days
    columns = {
        "Pay": table["Pay"].to_numpy(),
        "Ward": table["Ward"].fillna("").to_numpy(object),
        "Seen": days.to_numpy(float),
    }
    prediction, *chances = runtime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"]).run(None, columns)
    assert prediction.tolist() == pytest.approx(expected["prediction"].tolist())
    assert np.allclose(chances[0] if chances else np.empty((150, 0)), expected.iloc[:, 1:].to_numpy(float), atol=1e-5)
    assert b"site-packages" not in Path("model.onnx").read_bytes()


def test_options_say_how_a_frame_is_written(table):
    run = api.run(dataset="t.csv:ignore=cost", out="run", **QUICK)
    row = pandas.DataFrame({"Pay": [3000], "Ward": ["North"], "Seen": ["02/11/2024"]})
    for order, day in (("day-first", "2024-11-02"), ("month-first", "2024-02-11")):
        assert run.predict(row, dates=order).equals(run.predict(row.assign(Seen=day)))
    with pytest.raises(api.InputError, match="did you mean 'dates'"):
        run.predict(row, date="day-first")


TELLTALE = "from pathlib import Path\nfrom torch import nn\nPath('imported').touch()\nmake = lambda: nn.Linear(4, 2)\n"


def test_no_code_is_imported_on_a_runs_word(table, hedgerow, monkeypatch):
    expected = api.run(dataset="t.csv:ignore=cost", model=nn.Linear(4, 2), out="run", **QUICK).predict("t.csv")
    for module in ("telltale_model", "telltale_other"):
        Path(f"{module}.py").write_text(TELLTALE)
    monkeypatch.syspath_prepend(".")
    settings = tomli.loads(Path("run/config.toml").read_text()) | {"model": "telltale_model:make"}
    settings |= {"plugins": ["telltale_other.py"], "loss": "telltale_other:make", "metrics": ["telltale_other:make"]}
    Path("run/config.toml").write_text(tomli_w.dumps(settings))

    for command in ("predict run t.csv", "export run"):
        assert "--model" in hedgerow(command, status=2)
    with pytest.raises(api.InputError, match="'telltale_model:make'"):
        api.load("run").predict(table)
    assert api.load("run").predict("t.csv", model=nn.Linear(4, 2)).equals(expected)
    assert api.load("run").state_dict() and "Finished" in hedgerow("status run")
    assert not Path("imported").exists()

    hedgerow("predict run t.csv --model telltale_model:make --out out.csv")
    pandas.testing.assert_frame_equal(pandas.read_csv("out.csv"), expected)
    assert "telltale_other" not in sys.modules
    assert "must return a torch.nn.Module" in hedgerow("predict run t.csv --model builtins:dict", status=2)


def test_a_model_that_was_named_for_training_need_not_be_named_again(table):
    Path("named_once.py").write_text(TELLTALE)
    run = api.run(dataset="t.csv:ignore=cost", model="named_once:make", out="run", **QUICK)
    assert run.predict(table).equals(api.load("run").predict(table, model="named_once:make"))


@pytest.mark.parametrize("command", ["predict run t.csv --out kept.csv", "export run --out kept.onnx"])
def test_a_different_file_is_replaced_only_with_force(table, hedgerow, command):
    api.run(dataset="t.csv:ignore=cost", out="run", **QUICK)
    (kept := Path(command.split()[-1])).write_text("months of work")
    assert "--force" in hedgerow(command, status=2) and kept.read_text() == "months of work"
    hedgerow(f"{command} --force")
    assert kept.stat().st_size > 100
    hedgerow(command)


def test_not_even_force_replaces_the_table_being_read(table, hedgerow):
    assert "would replace the table" in hedgerow("schema t.csv:ignore=cost --out t.csv --force", status=2)
