"""Pictures, arrays and PyTorch data sets are read as their owner means them, or refused."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import hedgerow as api
from hedgerow.client import data as client_data
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import dataset_of, held_out_samples, training_shares
from hedgerow.tasks import MNIST, OnDevice
from hedgerow.tasks.on_device import DataFile

HONEST = {"clients": 2, "rounds": 1, "device": "cpu", "strategy": "mean", "attack": "none"}
X = np.random.default_rng(0).normal(size=(200, 6))
Y = (X[:, 0] > 0).astype(int)


def read(spec, **settings):
    return dataset_of(Training(dataset=spec, **settings))


def arrays(parameters="", data_version=2, **named):
    np.savez("data.npz", **named)
    return read(f"data.npz:{parameters}", data_version=data_version)


def pictures(counts, root="p"):
    """Each pattern is filled with the classes cat and dog, and with that many numbers."""
    random = np.random.default_rng(0)
    for pattern, count in counts.items():
        for path in sorted({Path(root, pattern.format(c=c, n=n)) for c in ("cat", "dog") for n in range(count)}):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(path)
    return read(f"./{root}:size=4")


def sizes(dataset):
    return [len(dataset.load(split).labels) for split in ("train", "test")]


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("Training/{c}", "Testing/{c}", None),
        ("train/{c}", "valid/{c}", None),
        ("TRAIN/{c}", "Validation/{c}", "unlabelled"),
        ("training_set/{c}", "test_set/{c}", "single_prediction"),
        ("Training Data/{c}", "TestData/{c}", "val/{c}"),
        ("trainset/{c}", "dev/{c}", "test"),
        ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}", "seg_pred/seg_pred"),
        ("archive/train/{c}", "archive/eval/{c}", None),
        ("{c}/train", "{c}/test", "{c}/val"),
    ],
)
def test_split_folders_in_any_usual_spelling(train, test, other):
    dataset = pictures({f"{train}/{{n}}.png": 6, f"{test}/{{n}}.png": 4} | ({f"{other}/0.png": 1} if other else {}))
    assert dataset.classes.tolist() == ["cat", "dog"] and sizes(dataset) == [12, 8]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["car", "train", "test_tube"], ["car", "test_tube", "train"]),
        (["A", "a"], ["A", "a"]),
        (["train/{c}", "test"], ["cat", "dog"]),
        (["{c}/patient{n}"], ["cat", "dog"]),
        (["patient{n}/{c}"], ["cat", "dog"]),
        (["train/Cat", "train/Dog", "test/{c}"], ["cat", "dog"]),
    ],
)
def test_the_classes_of_other_layouts(folders, classes):
    assert pictures({f"{folder}/{{n}}.png": 10 for folder in folders}).classes.tolist() == classes


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["Training", "Testing"], "no folder for each class"),
        (["{c}", "test/{c}"], "cannot tell the splits"),
        (["train1/{c}", "train2/{c}"], "several train folders"),
        (["train/{c}", "test/{c}s"], "none to train on.*cats"),
        (["entrenamiento/{c}", "prueba/{c}"], "label=outer or label=inner"),
    ],
)
def test_a_doubtful_layout_is_refused(folders, cause):
    with pytest.raises(InputError, match=cause):
        pictures({f"{folder}/{{n}}.png": 10 for folder in folders}).fetch()


def test_the_level_of_the_classes_can_be_given_and_a_stored_run_keeps_its_own():
    pictures({"Training/{c}/{n}.png": 5, "Testing/{c}/{n}.png": 5})
    assert read("./p", data_version=1).classes.tolist() == ["testing", "training"]
    pictures({"north/{c}/{n}.png": 5, "south/{c}/{n}.png": 5}, "sites")
    assert read("./sites:label=inner").classes.tolist() == ["cat", "dog"]
    assert read("./sites:label=outer").classes.tolist() == ["north", "south"]


@pytest.mark.parametrize("pattern", ["{c}/person{n}_%d.png", "{c}/{c}{n}/%d.png", "Subject_{n}/{c}/%d.png"])
def test_one_persons_pictures_stay_on_one_side(pattern):
    for label, person, number in itertools.product("ab", range(20), range(3)):
        (path := Path("p", pattern.format(c=label, n=person) % number)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), (person, ord(label), number)).save(path)
    named = 2 if "{c}{n}" in pattern else 1
    train, test = ({*map(tuple, read("./p").load(s).inputs[:, :named, 0, 0].tolist())} for s in ("train", "test"))
    assert test and not train & test


@pytest.mark.parametrize("name", ["groups", "Patient_ID", "subjects", None])
def test_people_and_copies_in_arrays_stay_on_one_side(name):
    who = np.arange(200) // 4
    x = X[who] if name is None else np.column_stack([X[who, 0], X[:, 1:]])
    dataset = arrays("standardise=false", x=x, y=Y[who], **{name or "other": who})
    settings = Training(evaluate_on="both", clients=1)
    samples, (rows,) = training_shares(dataset, settings)
    sides = [samples.take(rows), held_out_samples(dataset, settings, "validation"), dataset.load("test")]
    assert [len(side.inputs[:, 0].unique()) for side in sides] == [36, 4, 10]
    sides = DataFile(Path("data.npz")).fitted_to(OnDevice(features=6, classes=2))
    assert [len(side.inputs[:, 0].unique()) for side in sides] == [40, 10]


def test_a_given_test_set_loses_what_is_trained_on():
    assert sizes(arrays(x=X[:150], y=Y[:150], x_test=X[140:], y_test=Y[140:])) == [150, 50]
    assert sizes(arrays(x=X, y=Y, x_test=X[:50], y_test=Y[:50])) == [160, 40]
    who = np.arange(200) // 20
    given = {"x": X[:150], "y": Y[:150], "x_test": X[150:], "y_test": Y[150:], "person": who[:150]}
    assert sizes(arrays(**given, person_test=who[150:])) == [150, 40]
    mixed = arrays(**given, person_test=who[:50])
    assert sum(sizes(mixed)) == 200 and not {*mixed.people("train")} & {*mixed.people("test")}
    assert sizes(arrays("person=none", **given, person_test=who[:50])) == [150, 50]
    assert sizes(arrays(x=X, y=Y, person=who % 2)) == [100, 100]
    # Six bits repeat by chance.
    assert sizes(arrays(x=X[:150] > 0, y=Y[:150], x_test=X[150:] > 0, y_test=Y[150:])) == [150, 50]


def test_no_class_is_invented_unless_a_users_model_has_its_output():
    assert arrays(x=X, y=Y + 1).notes()["classes"] == [1, 2]
    run = api.run(dataset="data.npz", model=lambda: nn.Linear(6, 3), **HONEST)
    assert run.data["classes"] == read("data.npz", data_version=1).notes()["classes"] == [0, 1, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("channels", [1, 2])
def test_each_sensor_of_a_window_is_standardised_whichever_axis_it_is_on(channels, dtype):
    windows = np.random.default_rng(0).normal([90_000, 0, 500], [2000, 30, 100], (200, 12, 3)).astype(dtype)
    inputs = arrays(x=windows.swapaxes(2, channels), y=Y).load("train").inputs.swapaxes(2, channels)
    assert inputs.mean(dim=(0, 1)).abs().max() < 1e-4 and (inputs.std(dim=(0, 1)) - 1).abs().max() < 1e-3
    assert read("data.npz", data_version=1).load("train").inputs.max() > 90_000


def test_the_pixels_of_floating_point_pictures_share_one_scale():
    x = np.pad(np.random.default_rng(0).random((200, 6, 6)), [(0, 0), (1, 1), (1, 1)])
    x[::50, 0, 3] = 0.01
    assert np.size(arrays(x=x, y=Y).notes()["input_scale"]) == 1


def test_a_torch_dataset_is_standardised_for_the_reference_model_alone():
    data = TensorDataset(torch.tensor(500 + 100 * X), torch.tensor(Y))
    assert api.run(dataset=data, **HONEST | {"rounds": 20}).accuracy > 0.85
    assert api.run(dataset=data, model=lambda: nn.Linear(6, 2), **HONEST).data["input_scale"] == 1


IDS, LENGTHS, SITES = torch.tensor(X), torch.arange(200) % 7 + 2, torch.arange(200) % 3
lengths, sites = TensorDataset(IDS, LENGTHS, torch.tensor(Y)), TensorDataset(IDS, torch.tensor(Y), SITES)
masked = TensorDataset(IDS, IDS > 0, torch.tensor(Y), SITES)
towns = list(zip(IDS, Y, np.array(["Ely", "Ayr", "Rye"])[SITES], strict=True))


@pytest.mark.parametrize(("items", "place"), [("lengths", 3), ("masked", 3), ("sites", 2)])
def test_two_single_values_in_an_item_need_the_labels_place(items, place):
    spec = f"torch:factory={__name__}:{items}"
    with pytest.raises(InputError, match=f"label={place}"):
        read(spec).fetch()
    assert read(f"{spec},label={place}").outcomes().tolist() == Y.tolist()


@pytest.mark.parametrize(("items", "partition"), [("masked", "natural"), ("sites", "natural"), ("towns", "iid")])
def test_the_last_item_is_the_client_where_that_is_plain(items, partition):
    dataset = read(f"torch:factory={__name__}:{items}", partition=partition)
    assert dataset.outcomes().tolist() == Y.tolist() and len(dataset.users("train")[1]) == 3


@pytest.mark.parametrize(
    ("x", "y", "parameters"),
    [
        (500 + 100 * X, Y + 1, ""),
        (500 + 100 * X.reshape(-1, 3, 2), np.array(["ill", "well"])[Y], ""),
        ((100 + 20 * X).astype(np.uint8), Y, ""),
        (X, 1000 * X[:, 1], "task=regression"),
    ],
)
def test_a_data_file_is_prepared_as_the_data_set_is(x, y, parameters):
    dataset = arrays(parameters, x=x, y=y)
    np.savez("own.npz", x=x[:9].astype(float), y=y[:9])
    own = DataFile(Path("own.npz"), holds_out=False).fitted_to(dataset)[0]
    torch.testing.assert_close(dataset.batch(own), dataset.batch(dataset.everything.take(slice(9))))


def test_a_data_files_pixels_may_run_to_one_or_to_255_but_not_be_normalised():
    pixels = np.random.default_rng(0).integers(256, size=(5, 28, 28))
    for x in (pixels / 255, pixels.astype(float), pixels / 128 - 1):
        np.savez("own.npz", x=x, y=Y[:5])
        file = DataFile(Path("own.npz"), holds_out=False)
        if x.min() < 0:
            with pytest.raises(InputError, match="pixels must run"):
                file.fitted_to(MNIST())
        else:
            assert np.allclose(MNIST().batch(file.fitted_to(MNIST())[0])[0], pixels / 255)


def test_a_copy_with_other_classes_or_units_has_another_preparation():
    theirs = arrays(x=X, y=np.array(["ant", "cat"])[Y]).preparation
    assert read("data.npz").preparation == theirs
    other = arrays(x=X, y=np.array(["cat", "dog"])[Y])
    assert "only this client has ['dog'], and only the server has ['ant']" in other.difference_from(theirs)
    other = arrays(x=2 * X, y=np.array(["ant", "cat"])[Y])
    assert other.preparation != theirs and "spreads" in other.difference_from(theirs)


@pytest.mark.parametrize("partition", ["shards:per_client=1", "dirichlet:alpha=0.3"])
def test_a_clients_test_samples_follow_its_own_classes(partition):
    settings = Training(partition=partition, clients=10)
    dataset = dataset_of(settings)
    own, scored = (
        np.array([np.bincount(shard(dataset, settings, client).labels, minlength=10) for client in range(10)])
        for shard in (client_data.training_shard, client_data.test_shard)
    )
    everyones = np.bincount(dataset.load("test").labels)
    assert (scored.sum(axis=0) == everyones).all()
    assert np.abs(scored - own / own.sum(axis=0) * everyones).max() <= 1


def test_classes_may_be_named_after_a_medical_test():
    assert pictures({"test_positive/{n}.png": 5, "test_negative/{n}.png": 5}).class_count == 2


def test_a_placeholder_in_arrays_is_refused_unless_other_values_come_near():
    marked = np.where(np.arange(200)[:, None] % 9, X, -999)
    with pytest.raises(InputError, match=r"-999.*standardise=false"):
        arrays(x=marked, y=Y).fetch()
    arrays("standardise=false", x=marked, y=Y).fetch()
    arrays(x=marked, y=Y, data_version=1).fetch()
    arrays(x=(X * 500).clip(min=-999), y=Y).fetch()


def test_a_feature_that_counts_sorted_samples_is_refused():
    numbered = np.column_stack([X, np.arange(200)])
    with pytest.raises(InputError, match="feature 6 only counts"):
        arrays(x=numbered, y=np.sort(Y)).fetch()
    arrays(x=numbered, y=Y).fetch()


def test_a_quantity_in_arrays_is_not_taken_for_classes():
    ages = 20 + np.arange(200) % 70
    with pytest.raises(InputError, match="task=regression"):
        arrays(x=X, y=ages).fetch()
    assert arrays(x=X, y=ages - 20).class_count == arrays(x=X, y=ages, data_version=1).class_count - 20
