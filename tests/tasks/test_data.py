import functools
import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
from pathlib import Path

import leaf_files
import numpy as np
import pytest
import torch
from commands import free_port
from sklearn.datasets import load_digits

from hedgerow.common.errors import InputError
from hedgerow.tasks import CIFAR10, CIFAR100, MNIST, Digits, OnDevice, build_model, mnist, partition
from hedgerow.tasks.augment import crop_flip_erase
from hedgerow.tasks.download import Remote, download
from hedgerow.tasks.leaf import shakespeare
from hedgerow.tasks.on_device import DataFile

RANDOM = np.random.default_rng(0)
LABELS = np.arange(6000) % 10


@pytest.fixture
def publish(tmp_path):
    """Serves a file on loopback."""
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def add(name, content):
            (folder / name).write_bytes(content)
            return Remote(f"http://127.0.0.1:{server.server_port}/{name}", hashlib.md5(content).hexdigest())

        yield add
        server.shutdown()


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def test_mnist_downloads_reads_and_names_a_damaged_file(publish, monkeypatch):
    images, labels = RANDOM.integers(256, size=(6, 28, 28), dtype=np.uint8), np.arange(6, dtype=np.uint8)
    files = [
        publish(file.name, gzip.compress(idx(images if "images" in file.name else labels))) for file in mnist.FILES
    ]
    monkeypatch.setattr(mnist, "FILES", files)
    samples = MNIST().load("test")
    assert np.array_equal(samples.inputs, images) and samples.labels.tolist() == list(range(6))
    torch.testing.assert_close(MNIST().prepare(samples.inputs), torch.tensor(images) / 255)
    (MNIST().folder / "train-images-idx3-ubyte").write_bytes(idx(images)[:-1])
    with pytest.raises(InputError, match="train-images-idx3-ubyte is damaged"):
        MNIST().load("train")


def test_cifar10_downloads_and_reads(publish, monkeypatch):
    records = RANDOM.integers(10, size=(2, 3073), dtype=np.uint8)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = records.size
            archive.addfile(member, io.BytesIO(records.tobytes()))
    monkeypatch.setattr(CIFAR10, "archive", publish("cifar-10-binary.tar.gz", packed.getvalue()))
    samples = CIFAR10().load("train")
    assert samples.labels.tolist() == records[:, 0].tolist() * 5
    assert samples.inputs[1, 2, 3, 4] == records[1, 1 + 2 * 1024 + 3 * 32 + 4]


def test_cifar100_downloads_and_reads_the_fine_labels(publish, monkeypatch):
    records = RANDOM.integers(100, size=(4, 3074), dtype=np.uint8)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, part in {"train.bin": records[:3], "test.bin": records[3:]}.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = part.size
            archive.addfile(member, io.BytesIO(part.tobytes()))
    monkeypatch.setattr(CIFAR100, "archive", publish("cifar-100-binary.tar.gz", packed.getvalue()))
    train, test = map(CIFAR100().load, ("train", "test"))
    assert [*train.labels, *test.labels] == records[:, 1].tolist()
    assert train.inputs[1, 2, 3, 4] == records[1, 2 + 2 * 1024 + 3 * 32 + 4]


def test_a_wrong_checksum_keeps_nothing_and_deletes_nothing(publish):
    remote = publish("file.gz", b"content")
    with pytest.raises(InputError, match="did not arrive whole"):
        download([Remote(remote.url, "0" * 32)], Path("folder"))
    assert not list(Path("folder").iterdir())
    Path("folder/file.gz").write_bytes(b"mine")
    with pytest.raises(InputError, match="damaged or another file"):
        download([remote], Path("folder"))
    assert Path("folder/file.gz").read_bytes() == b"mine"


@pytest.mark.parametrize("fault", ["gone", "unreachable", "altered"])
def test_the_second_source_is_tried(publish, fault):
    mirror = publish("file.gz", b"content")
    url = {
        "gone": mirror.url.replace("file", "moved/file"),
        "unreachable": f"http://127.0.0.1:{free_port()}/file.gz",
        "altered": publish("page.gz", b"<html>").url,
    }[fault]
    download([Remote(url, mirror.md5, mirror)], Path("folder"))
    assert {path.name: path.read_bytes() for path in Path("folder").iterdir()} == {"file.gz": b"content"}


def test_shakespeare_falls_back_on_the_plain_text(publish, monkeypatch):
    leaf_files.shakespeare()
    text = publish("t8.txt", (path := leaf_files.folder("shakespeare", "raw") / "100.txt").read_bytes())
    path.unlink()
    monkeypatch.setattr(shakespeare, "ARCHIVE", Remote(text.url.replace(".txt", ".zip"), "0" * 32, text))
    assert len(shakespeare.Shakespeare().users("train")[1]) == 4


def test_an_offline_machine_is_told_what_to_put_where():
    remotes = [Remote(f"http://127.0.0.1:{free_port()}/{name}", "0" * 32) for name in ("a.gz", "b.gz")]
    mirrored = [remote.mirrored_in(f"http://127.0.0.1:{free_port()}/mirror") for remote in remotes]
    with pytest.raises(InputError, match=r"(?s)put them in folder:.*a\.gz or .*mirror/a\.gz.*b\.gz"):
        download(mirrored, Path("folder"))


@pytest.mark.parametrize(("dataset", "parameters"), [(MNIST(), 136_074), (CIFAR10(), 283_723)])
def test_model_sizes(dataset, parameters):
    assert sum(parameter.numel() for parameter in build_model("reference", dataset, 0).parameters()) == parameters


def test_digits_are_scikit_learns_and_the_splits_share_no_image():
    held_out, original = Digits().load("test"), load_digits()
    assert np.array_equal(held_out.inputs, original.images[::5]) and np.array_equal(
        held_out.labels, original.target[::5]
    )
    train, test = ({row.numpy().tobytes() for row in Digits().load(split).inputs} for split in ("train", "test"))
    assert (len(train), len(test), len(train & test)) == (1437, 360, 0)


@pytest.mark.parametrize(
    ("spec", "low", "high"), [("iid", 0.1, 0.15), ("dirichlet:alpha=100", 0.1, 0.16), ("dirichlet", 0.55, 0.9)]
)
@pytest.mark.parametrize("seed", range(3))
def test_partitions_are_complete_and_as_skewed_as_asked(spec, low, high, seed):
    shares = partition(spec, LABELS, 20, seed)
    assert sorted(np.concatenate(shares)) == list(range(6000)) and min(map(len, shares)) >= 10
    assert low < np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in shares]) < high
    assert np.array_equal(shares[0], partition(spec, LABELS, 20, seed)[0])
    assert not np.array_equal(shares[0], partition(spec, LABELS, 20, seed + 1)[0])


@pytest.mark.parametrize(("spec", "clients"), [("iid", 6001), ("dirichlet", 601), ("dirichlet:alpha=0.0001", 50)])
def test_impossible_partitions(spec, clients):
    with pytest.raises(InputError, match="cannot"):
        partition(spec, LABELS, clients, 0)


def test_augmentation_has_the_studys_rates():
    ramp = torch.arange(1.0, 33).expand(1, 4000, 1, 32, 32)
    images = crop_flip_erase(ramp, [np.random.default_rng(0)])[0, :, 0]
    erased = (images == 0).float().mean(dim=(1, 2))
    assert (erased > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert 0.01 < erased[erased > 0].min() < erased.max() < 0.36
    slopes = (images[:, 0, 20] - images[:, 0, 10])[erased == 0] / 10
    assert (slopes < 0).float().mean() == pytest.approx(0.5, abs=0.03)
    assert (slopes.square().min(), slopes.square().max()) == pytest.approx((0.75, 1), abs=0.005)


def test_a_data_file_holds_out_a_fifth():
    np.savez("own.npz", X=np.arange(40.0).reshape(20, 2), y=np.arange(20.0)[:, None] % 2)
    train, test = DataFile(Path("own.npz")).fitted_to(OnDevice(features=2, classes=2))
    assert len(test.labels) == 4 and sorted(torch.cat([train.inputs, test.inputs]).ravel()) == list(range(40))
    assert torch.equal(train.labels, train.inputs[:, 0].long() // 2 % 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.full((10, 2), np.nan)}, "finite"),
        ({"x": np.ones((10, 2), object)}, "cannot read"),
        ({"x": np.ones((9, 2))}, "a row for each"),
        ({"x": np.ones((10, 3))}, "shape"),
        ({"y": np.full(10, 0.5)}, "class numbers"),
        ({"y": np.full(10, 2)}, "beyond"),
        ({"x_test": np.ones((1, 2))}, "no array y_test"),
    ],
)
def test_a_bad_data_file_is_refused(change, message):
    np.savez("own.npz", **{"x": np.ones((10, 2)), "y": np.zeros(10)} | change)
    with pytest.raises(InputError, match=message):
        DataFile(Path("own.npz")).fitted_to(OnDevice(features=2, classes=2))
