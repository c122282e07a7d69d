"""`predict` and `export` for runs on pictures and arrays."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from picture_folders import COLOURS, picture, write_pictures

import hedgerow as api
from hedgerow.tasks import DATASETS

QUICK = {"clients": 3, "rounds": 10, "strategy": "mean", "attack": "none", "out": "run"}


def exported(hedgerow):
    hedgerow("export run --out model.onnx")
    return pytest.importorskip("onnxruntime").InferenceSession("model.onnx")


def test_every_picture_gets_a_row_and_onnx_resizes_as_pillow_does(hedgerow):
    write_pictures("train", COLOURS, range(15))
    run = api.run(dataset="images:path=train,size=20", **QUICK)
    Path("train").rename("new")
    Path("new/=broken(.png").write_text("no picture")
    Path("new/.hidden.png").write_text("no picture")
    assert "broken" in hedgerow("predict run new --out out.csv")
    found = pandas.read_csv("out.csv", index_col="file")
    assert len(found) == 46 and found.loc["'=broken(.png"].isna().all()
    assert all(name.lower().startswith(colour) for name, colour in found["prediction"].dropna().items())
    session = exported(hedgerow)
    for seed in range(5):
        pixels, expected = np.asarray(picture("Red", seed))[None], found.loc[f"Red/{seed}.png"].to_list()
        names, shares = session.run(None, {"pictures": pixels})
        assert names[0] == expected[0] and shares[0] == pytest.approx(expected[1:], abs=1e-3)
        assert run.predict(pixels / 255).iloc[0, 1:].to_list() == pytest.approx(expected[1:], abs=1e-6)


def test_a_quantity_is_predicted_in_its_units_from_unlabelled_arrays(hedgerow):
    x = np.random.default_rng(0).normal(size=(200, 3)) * [1, 50, 10] + [0, 7, 1.7e9]
    y = 100 + 5 * x[:, 0] + (x[:, 2] - 1.7e9)
    np.savez("d.npz", x=x, y=y)
    api.run(dataset="d.npz:task=regression", **QUICK)
    np.savez("d.npz", x=x)
    hedgerow("predict run d.npz --out out.csv")
    found = pandas.read_csv("out.csv")["prediction"].to_numpy()
    assert np.abs(found - y).mean() < y.std() / 5
    assert exported(hedgerow).run(None, {"x": x})[0] == pytest.approx(found, rel=1e-5)
    np.savez("d.npz", x=x[:, :2])
    assert "shape" in hedgerow("predict run d.npz", status=2)


def test_a_run_on_a_built_in_data_set_predicts_what_it_scored():
    run, test = api.run(**QUICK), DATASETS.build("digits").load("test")
    right = run.predict(test.inputs.numpy())["prediction"].astype(int) == test.labels.numpy()
    assert right.mean() == pytest.approx(run.summary["accuracy"])
