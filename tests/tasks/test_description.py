"""A description prepares samples without its source, and odd labels and test sets are read or refused."""

import numpy as np
import pandas
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import TensorDataset

import hedgerow as api
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import dataset_of
from hedgerow.tasks import Description
from hedgerow.tasks.on_device import open_data
from hedgerow.tasks.tables.schema import Schema
from hedgerow.tasks.tables.sites import SiteTable, sites_spec

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(50, 9, size=(200, 6))
Y = X[:, :3].argmax(axis=1)
SERIES = RANDOM.normal(size=(2, 1000)).cumsum(axis=1)
HONEST = {"rounds": 1, "device": "cpu", "strategy": "mean", "attack": "none"}


def read(spec, **settings):
    return dataset_of(Training(dataset=spec, **settings))


def arrays(parameters="", **named):
    np.savez("data.npz", **named)
    return read(f"data.npz:{parameters}")


@pytest.mark.parametrize("x", [X, X.reshape(200, 2, 3), X.astype(np.uint8).reshape(200, 2, 3)])
@pytest.mark.parametrize(("y", "task"), [(np.array(["a", "b", "c"])[Y], "classification"), (X[:, 0], "regression")])
def test_a_stored_description_prepares_samples_as_their_source_does(x, y, task):
    source = arrays(f"task={task}", x=x, y=y)
    copy = Description.model_validate_json(text := source.description.model_dump_json())
    inputs, labels = copy.samples_of(x, y)
    expected = source.batch(source.everything)
    torch.testing.assert_close((copy.prepare(inputs), copy.objective.targets(labels)), expected, rtol=0, atol=0)
    assert copy.model(0)(expected[0]).shape == (200, source.class_count)
    assert copy.digest() == source.preparation and "data.npz" not in text


def test_one_hot_labels_are_classes():
    assert arrays(x=X, y=np.eye(3)[Y]).everything.labels.tolist() == Y.tolist()
    assert sum(len(side.labels) for side in open_data("data.npz").fitted_to(read("on-device:features=6"))) == 200


@pytest.mark.parametrize("y", [X[:, :5] > 50, X[:, :5], np.ones((200, 5, 2), int)])
def test_several_labels_are_refused_with_their_shape(y):
    np.savez("data.npz", x=X, y=y)
    given = TensorDataset(torch.tensor(X), torch.tensor(y))
    for attempt in (read("data.npz").fetch, lambda: open_data("data.npz"), lambda: api.run(dataset=given, **HONEST)):
        with pytest.raises(InputError, match=r"label of shape \(5,"):
            attempt()


@pytest.mark.parametrize("form", ["tuples", "dictionaries", "npz"])
def test_a_test_set_that_belongs_to_no_client_is_scored_whole(form):
    x, y, owners = torch.tensor(X).float(), torch.tensor(Y), torch.arange(150) % 3
    data = TensorDataset(x[:150], y[:150], owners), TensorDataset(x[150:], y[150:])
    if form == "dictionaries":
        data = tuple([dict(zip(("input", "label", "client"), item, strict=False)) for item in side] for side in data)
    if form == "npz":
        np.savez("data.npz", x=X[:150], y=Y[:150], client=owners, x_test=X[150:], y_test=Y[150:])
        data = "data.npz:client=client"
    run = api.run(dataset=data, partition="natural", out="run", **HONEST)
    weights = list(run.state_dict().values())
    first, first_bias, last, last_bias = sorted(weights, key=lambda t: (t.shape[0] == 3, -t.ndim))
    inputs = ((x[150:] - torch.tensor(run.data["input_shift"])) / torch.tensor(run.data["input_scale"])).float()
    right = ((inputs @ first.T + first_bias).relu() @ last.T + last_bias).argmax(dim=1) == y[150:]
    assert run.config.clients == 3 and run.accuracy == pytest.approx(right.double().mean().item())
    with pytest.raises(InputError, match="no client that trains has test samples;"):
        api.run(dataset=data, partition="natural", evaluation="clients", **HONEST)


def shared_steps(train, test):
    return len(np.intersect1d(train, test))


@pytest.mark.parametrize("stride", [1, 3, 10])
@pytest.mark.parametrize("form", ["flat", "time first", "time last", "shuffled", "split at random", "cut in time"])
def test_overlapping_windows_share_no_step_between_the_splits(form, stride):
    x = sliding_window_view(SERIES, 20, axis=1)[:, ::stride].transpose(1, 0, 2)
    x = {"flat": x[:, 0], "time first": x.transpose(0, 2, 1)}.get(form, x)
    x = x[RANDOM.permutation(len(x))] if form in ("shuffled", "split at random") else x
    y, cut = np.arange(len(x)) % 2, len(x) * 3 // 4
    given = form in ("split at random", "cut in time")
    dataset = arrays(x=x[:cut], y=y[:cut], x_test=x[cut:], y_test=y[cut:]) if given else arrays(x=x, y=y)
    inputs, held_out = dataset.contents.inputs, dataset.contents.held_out
    assert not shared_steps(inputs[~held_out], inputs[held_out])
    assert len(inputs) >= 0.7 * len(x) and held_out.sum() >= len(x) // 5


def test_windows_on_a_device_and_in_a_table_are_split_in_time_too():
    x = sliding_window_view(SERIES[0].round(6), 6)
    y = np.arange(len(x)) % 2
    np.savez("own.npz", x=x, y=y)
    assert not shared_steps(*(s.inputs for s in open_data("own.npz").fitted_to(read("on-device:features=6"))))
    pandas.DataFrame(x[:, ::-1]).add_prefix("lag").assign(noise=RANDOM.random(len(x)), label=y).to_csv("t.csv")
    table = read("t.csv")
    inputs, held_out = table.contents.inputs[:, :6], table.contents.held_out
    assert not shared_steps(inputs[~held_out], inputs[held_out]) and inputs[held_out][-1, 0] == x[-1, -1]
    site = SiteTable("t.csv")
    assert len(site.samples(table._reading.schema).labels) == len(inputs) and (site.held_out == held_out).all()
    assert len(read("t.csv:person=none").contents.labels) == len(x)


@pytest.mark.parametrize("x", [X, X > 50, X.round(-1), np.sort(X, axis=0), np.repeat(X[:, :1], 6, axis=1)])
def test_ordinary_rows_are_not_taken_for_windows(x):
    assert len(arrays(x=x, y=Y).contents.labels) == 200


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("platelets", np.sort(RANDOM.choice(400_000, 200, replace=False)), True),
        ("x", -np.sort(RANDOM.lognormal(15, 1, 200).astype(int)), True),
        ("year", np.arange(1820, 2020), True),
        ("dose_mg", np.arange(200) * 5, True),
        ("x", np.arange(200), False),
        ("x", 1000 + np.arange(200) * 10, False),
        ("x", RANDOM.integers(1, 4, 200).cumsum(), False),
        ("serial", np.sort(RANDOM.choice(400_000, 200, replace=False)), False),
    ],
)
def test_a_measurement_that_the_rows_are_sorted_by_is_no_row_counter(name, values, kept):
    pandas.DataFrame({name: values, "other": X[:, 0], "label": Y}).to_csv("t.csv", index=False)
    assert len(read("t.csv").notes()["features"]) == 1 + kept


def test_a_sampled_counter_cannot_give_sorted_labels_away():
    counter = np.sort(RANDOM.choice(400_000, 200, replace=False))
    pandas.DataFrame({"admission": counter, "other": X[:, 0], "label": np.sort(Y)}).to_csv("t.csv", index=False)
    assert read("t.csv").notes()["features"] == ["other"]


def test_a_site_reads_its_table_as_its_run_was_begun():
    rows = {"patient_id": np.arange(200) // 4, "age": [*RANDOM.integers(20, 90, 199), -999], "label": Y}
    pandas.DataFrame(rows).to_csv("t.csv", index=False)
    age = {"name": "age", "type": "number", "shift": 55, "scale": 20}
    schema = Schema.of({"label": {"name": "label", "classes": [0, 1, 2]}, "columns": [age]}, "")
    site = SiteTable("t.csv", schema)
    samples, _ = site.fitted_to(read(sites_spec(schema), data_version=1))
    every_fifth_row = np.sort(np.lexsort((np.random.RandomState(0).random_sample(200), Y))[2::5])
    assert samples.inputs[-1, 0] == pytest.approx(-52.7) and (np.flatnonzero(site.held_out) == every_fifth_row).all()
    with pytest.raises(InputError, match="disagrees with the schema"):
        site.fitted_to(read(sites_spec(schema)))
