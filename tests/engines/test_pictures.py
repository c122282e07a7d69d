"""Devices with their own pictures and arrays, and a server with none."""

import re
import runpy

import numpy as np
import pandas
import pytest
from commands import ROOT, summary
from federations import Gate, Site
from picture_folders import write_pictures

from hedgerow import load
from hedgerow.tasks.on_device import open_data


def test_a_class_that_arrives_during_the_run_is_learnt(commands, hedgerow, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for device, colours in enumerate([["red"], ["Blue"], ["RED", "Blue"]]):
        write_pictures(f"d{device}", colours, range(20 * device, 20 * device + 12))
    hedgerow("schema d0:size=16 --classes Red,Green,Blue --out schema.json")
    federation, gate = Site(commands, 3), Gate(2)
    server = federation.serve("--schema schema.json --rounds 6 --set skew_correction=true")
    for device in range(3):
        federation.join(device, kind=gate.Held, data_file=open_data(f"d{device}"))
    assert gate.reached.wait(120)
    for device in (0, 1):
        write_pictures(f"d{device}", ["Green"], range(20 * device, 20 * device + 12))
    gate.opened.set()
    server.ends_with(0)
    write_pictures("new", ["Red", "Green", "Blue"], range(100, 105))
    found = load("run").predict("new")
    assert (found["file"].str.partition("/")[0] == found["prediction"]).all() and summary("run")["accuracy"] > 0.9


@pytest.mark.slow
def test_an_on_device_run_exports(commands, hedgerow):
    x = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)
    np.savez("d.npz", x=x, y=x[:, 0] > 0)
    federation = Site(commands, 1)
    server = federation.serve("--dataset on-device:features=6,classes=2 --strategy mean --set evaluation=clients")
    federation.join(0, data_file=open_data("d.npz"))
    server.ends_with(0)
    hedgerow("export run --out model.onnx")
    names = pytest.importorskip("onnxruntime").InferenceSession("model.onnx").run(None, {"x": x})[0]
    assert (names.astype(int) == (x[:, 0] > 0)).mean() > 0.9


@pytest.mark.slow
def test_the_pictures_tutorial(commands):
    pytest.importorskip("onnxruntime")
    output = runpy.run_path(str(ROOT / "tests/test_tutorial.py"))["follow"](commands, "pictures.md")
    found = pandas.read_csv("predictions.csv", index_col="file")["prediction"]
    assert (found.index.str.partition("-").get_level_values(0) == found).mean() > 0.85
    assert dict(re.findall(r"(?m)^(\S+\.(?:png|jpg)) (\w+)$", output)) == found.to_dict()
