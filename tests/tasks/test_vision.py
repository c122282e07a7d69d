"""torchvision's data sets, on small files in their layouts, and its models."""

import bz2
import json
import shutil
import struct
import sys
import urllib.request

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from hedgerow.client.participant import Participant
from hedgerow.client.session import Session
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import dataset_of
from hedgerow.tasks import CIFAR100, DATASETS, MNIST, OnDevice, build_model
from hedgerow.tasks.dataset import data_root
from hedgerow.tasks.vision import SOURCES

torchvision = pytest.importorskip("torchvision")
IMAGES = np.random.default_rng(0).integers(256, size=(30, 28, 28), dtype=np.uint8)
LABELS = np.arange(30, dtype=np.uint8) % 10


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)


def named(text):
    return DATASETS.build(Training(dataset=f"torchvision:{text}").dataset)


def write_idx(reader, labels=LABELS, prefixes=("train", "t10k")):
    (folder := data_root() / reader / "raw").mkdir(parents=True)
    for prefix in prefixes:
        for name, array in {"images-idx3": IMAGES, "labels-idx1": labels}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


def test_mnist_is_read_as_by_our_own_reader_and_stored_pickles_are_passed_over():
    (processed := write_idx("MNIST").with_name("processed")).mkdir()
    for name in ("training.pt", "test.pt"):
        torch.save((torch.zeros(1, 28, 28).byte(), torch.zeros(1).long()), processed / name)
    theirs, ours = named("MNIST").load("train"), MNIST().load("train")
    assert torch.equal(theirs.inputs[:, 0], ours.inputs) and torch.equal(theirs.labels, ours.labels)


def test_letters_are_counted_from_zero_and_stand_upright():
    write_idx("EMNIST", np.arange(30, dtype=np.uint8) % 26 + 1, ["emnist-letters-train"])
    assert named("EMNIST-letters").load("train").labels.tolist() == [row % 26 for row in range(30)]
    assert np.array_equal(named("EMNIST-letters").load("train").inputs[:, 0], IMAGES.swapaxes(1, 2))
    stored = dataset_of(Training(dataset="torchvision:EMNIST-letters", data_version=1))
    assert np.array_equal(stored.load("train").inputs[:, 0], IMAGES)


def test_usps():
    data_root().mkdir()
    (data_root() / "usps.t.bz2").write_bytes(bz2.compress(b"3" + b" 1:1" * 16 + b" 2:-1" * 240))
    inputs, labels = named("USPS").load("test")
    assert labels.tolist() == [2] and inputs[0, 0, :, 5].tolist() == [255] + [0] * 15


def test_photographs_are_resized_with_channels_first_and_missing_classes_are_refused():
    for name in sorted(torchvision.datasets.Imagenette._WNID_TO_CLASS):
        (folder := data_root() / "imagenette2-160/val" / name).mkdir(parents=True)
        Image.new("RGB", (50, 20), (250, 0, 100)).save(folder / "a.JPEG", "PNG")
    inputs, _ = named("Imagenette,size=40").load("test")
    assert torch.equal(inputs, torch.tensor([250, 0, 100]).byte().view(3, 1, 1).expand(10, 3, 40, 40))
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="1 classes have no test sample"):
        named("Imagenette").load("test")


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("split", ["train", "test"])
def test_each_reader_takes_its_arguments_and_a_failed_download_names_the_folder(name, split):
    with pytest.raises(InputError, match=f"cannot fetch or read .* in {data_root()} .*no network"):
        named(name).load(split)


@pytest.mark.parametrize(("labels", "cause"), [(LABELS + 1, "not its 10 classes"), (LABELS[1:], "one label for each")])
def test_wrong_labels_are_refused(labels, cause):
    write_idx("KMNIST", labels)
    with pytest.raises(InputError, match=cause):
        named("KMNIST").load("train")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("CIFAR100", "unpickles.*dataset = cifar100"),
        ("Fashion", "did you mean 'fashionmnist'"),
        ("ImageFolder", "unknown torchvision data set"),
        ("LSUN", "unknown torchvision data set"),
        ("MNIST,root=elsewhere", "unknown torchvision parameter"),
    ],
)
def test_a_name_reaches_only_the_listed_readers(text, cause):
    with pytest.raises(InputError, match=cause):
        named(text)


def test_a_client_builds_only_the_model_that_it_offers():
    settings = json.dumps({"model": "torchvision:resnet18"})
    with pytest.raises(InputError, match="does not offer"):
        Session(Participant(0, torch.device("cpu")), settings)


def test_group_norm_gives_the_network_that_torchvision_builds_with_it():
    ours = build_model("torchvision:ResNet18,norm=group,groups=4", CIFAR100(), 0)
    theirs = torchvision.models.resnet18(num_classes=100, norm_layer=lambda channels: nn.GroupNorm(4, channels))
    theirs.load_state_dict(ours.state_dict())
    assert torch.equal(ours(images := torch.randn(2, 3, 32, 32)), theirs(images))


def test_the_small_stem_gives_the_usual_cifar_resnet():
    model = build_model("torchvision:resnet18,stem=small", DATASETS.build("cifar10"), 0)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_173_962


@pytest.mark.parametrize(
    ("text", "dataset", "cause"),
    [
        ("resnet81", CIFAR100, "did you mean"),
        ("fcn_resnet50", CIFAR100, "unknown torchvision model"),
        ("resnet18,weights=DEFAULT", CIFAR100, "unknown torchvision parameter"),
        ("resnet18", OnDevice, "takes images"),
        ("squeezenet1_1,norm=group", CIFAR100, "no batch norm"),
        ("squeezenet1_1,stem=small", CIFAR100, "for ResNets"),
    ],
)
def test_a_wrong_model_is_refused(text, dataset, cause):
    with pytest.raises(InputError, match=cause):
        build_model(f"torchvision:{text}", dataset(), 0)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(InputError, match="`torchvision` extra"):
        named("MNIST").fetch()


def test_a_run_on_grey_images_saves_a_model_that_torchvision_loads(hedgerow):
    write_idx("FashionMNIST")
    options = "--set model=torchvision:shufflenet_v2_x0_5 --set local_steps=1 --partition shards --strategy mean"
    hedgerow(f"run fashion-mnist {options} --clients 2 --byzantine 0 --rounds 1 --out run")
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=10)
    model.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    assert model.conv1[1].num_batches_tracked == 1
