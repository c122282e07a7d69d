"""A device's own pictures and arrays: their schema, their reading, and their changes between rounds."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from picture_folders import COLOURS, picture, write_pictures
from PIL import Image
from torch import nn

from hedgerow.client.participant import Participant
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.client.session import Session
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.common.modules import copy_to_train
from hedgerow.models.building import build
from hedgerow.models.state import ModelState
from hedgerow.tasks import DATASETS
from hedgerow.tasks.dataset import UnfitError
from hedgerow.tasks.devices.dataset import devices_spec
from hedgerow.tasks.devices.inference import infer_schema
from hedgerow.tasks.devices.schema import SampleSchema, read_any_schema
from hedgerow.tasks.on_device import open_data
from hedgerow.tasks.own.pixels import read_picture
from hedgerow.tasks.sample_files import read_samples

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def spec():
    write_pictures("first", COLOURS, range(10))
    return devices_spec(infer_schema("first:size=16"))


def session_of(source, spec, **settings):
    return Session(Participant(0, CPU, None, open_data(source)), json.dumps({"dataset": spec} | settings))


def sides(session):
    """The prepared samples that are trained on, and those that are scored."""
    trained = session.samples.take(np.flatnonzero(~session.site.held_out))
    return [{row.numpy().tobytes() for row in session.dataset.batch(s)[0]} for s in (trained, session.test_samples)]


def arrays(count, classes=("a", "b")):
    return {"x": np.random.default_rng(0).normal(size=(count, 5)), "y": np.resize(classes, count)}


def test_a_picture_schema_depends_on_no_pixel_and_keeps_the_spelling(hedgerow):
    write_pictures("one", ["Red", "Blue"], range(3))
    write_pictures("two", COLOURS, range(50, 55))
    Path("one/Green").mkdir()
    hedgerow("schema one --out one.json")
    hedgerow("schema two --out two.json")
    assert Path("one.json").read_text() == Path("two.json").read_text()
    assert read_any_schema(Path("one.json")).classes == ["Blue", "Green", "Red"]
    assert "samples to train on" in hedgerow("schema two --check one.json")
    assert "size" in hedgerow("schema two:sise=3", status=2)


def test_a_device_with_one_class_can_write_the_schema(hedgerow):
    np.savez("d.npz", **arrays(30, [7]))
    assert "--classes" in hedgerow("schema d.npz", status=2)
    hedgerow("schema d.npz --classes 3,7 --out s.json")
    assert session_of("d.npz", devices_spec(read_any_schema(Path("s.json")))).samples.labels.tolist() == [1] * 30


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"shape": [3, 10**5, 10**5]}, "at most"),
        ({"scaling": [0, 0]}, "positive"),
        ({"scaling": [[1, 2], [1]]}, "the schema"),
        ({"scaling": [[1, 2], [1, 2]]}, "the schema"),
        ({"scaling": ["a", {}]}, "finite numbers"),
        ({"classes": ["a", "a"]}, "twice"),
        ({"path": "/etc"}, "path"),
    ],
)
def test_a_bad_schema_is_refused(spec, change, message):
    with pytest.raises(InputError, match=message):
        SampleSchema.of(json.loads(spec.partition("=")[2]) | change, "the schema")


def test_pictures_are_read_as_a_viewer_shows_them():
    upright, turned = np.full((8, 8, 3), 255, np.uint8), Image.Exif()
    upright[:2], turned[0x0112] = 0, 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=turned)
    Image.fromarray(upright[..., 0]).save("grey.bmp")
    Image.fromarray(np.dstack([0 * upright, 255 - upright[..., 0]])).save("clear.png")
    Image.fromarray(upright).convert("CMYK").save("print.tif")
    Image.fromarray(upright).save("palette.gif")
    for path in Path().glob("*.*"):
        assert (read_picture(path, (3, 8, 8)) == upright.transpose(2, 0, 1)).all(), path


@pytest.mark.parametrize("layout", ["d", "d/unpacked", "d/train", "d/camera"])
def test_classes_match_by_name_and_damaged_or_hidden_files_are_left_out(spec, layout, caplog):
    write_pictures(layout, ["RED"], range(8))
    Path(layout, "RED/later").mkdir()
    Path(layout, "RED/0.png").rename(Path(layout, "RED/later/0.png"))
    for name in ("._1.png", "broken.jpg", "notes.txt", "phone.heic"):
        Path(layout, "RED", name).write_text("no picture")
    assert session_of("d", spec).samples.labels.tolist() == [2] * 8
    assert "broken.jpg" in caplog.text and "phone.heic" in caplog.text and "._1" not in caplog.text


def test_an_unknown_class_is_named_to_the_owner_alone(spec):
    shutil.copytree("first/Red", "first/Secret")
    np.savez("places.npz", x=np.zeros((9, 8, 8), np.uint8), y=np.arange(9) % 2)
    for source, name in (("first", "Secret"), ("places.npz", "0, 1")):
        with pytest.raises(UnfitError) as refusal:
            session_of(source, spec)
        assert name in refusal.value.detail and name not in str(refusal.value) and source not in str(refusal.value)


def test_new_pictures_are_used_and_none_changes_sides(spec):
    session = session_of("first", spec)
    trained, held = sides(session)
    write_pictures("first", COLOURS, range(10, 40))
    shutil.copytree("first/Red", "first/Red/copies")
    Path("first/Blue/3.png").rename("first/Blue/renamed.png")
    picture("Red", 99).save("whole.png")
    Path("first/Red/99.png").write_bytes(Path("whole.png").read_bytes()[:200])
    session.refresh(1)
    now = sides(session)
    assert trained < now[0] and held < now[1] and not now[0] & now[1] and len(now[0] | now[1]) == 120
    assert 12 < len(now[1]) < 36 and sides(session_of("first", spec)) == now
    shutil.copy("whole.png", "first/Red/99.png")
    shutil.rmtree("first/Green")
    session.refresh(2)
    assert len(set.union(*sides(session))) == 81 and sides(session) == sides(session_of("first", spec))


def test_an_emptied_folder_trains_no_more_until_it_is_refilled(spec):
    session = session_of("first", spec)
    before = sides(session)
    Path("first").rename("away")
    with pytest.raises(InputError, match="cannot be used"):
        session.refresh(1)
    assert sides(session) == before
    Path("away").rename("first")
    session.refresh(2)
    assert sides(session) == before


def test_a_test_folder_is_scored_without_what_was_trained_on(spec):
    write_pictures("d/train", COLOURS, range(6))
    write_pictures("d/test", COLOURS, range(4, 8))
    assert list(map(len, sides(session_of("d", spec)))) == [18, 6]


def test_arrays_may_grow_and_be_half_written():
    np.savez("d.npz", **arrays(50))
    session = session_of("d.npz", devices_spec(infer_schema("d.npz")))
    before = sides(session)
    np.savez("d.npz", **{name: values[::-1] for name, values in arrays(200).items()})
    whole = Path("d.npz").read_bytes()
    Path("d.npz").write_bytes(whole[:3000])
    session.refresh(1)
    assert sides(session) == before
    Path("d.npz").write_bytes(whole)
    session.refresh(2)
    now = sides(session)
    assert before[0] < now[0] and before[1] < now[1] and len(now[0]) + len(now[1]) == 200


def test_a_person_stays_on_one_side():
    given = arrays(200) | {"patient": np.arange(200) // 10}
    np.savez("d.npz", **given)
    held_out = session_of("d.npz", devices_spec(infer_schema("d.npz"))).site.held_out
    assert set(held_out.reshape(20, 10).sum(axis=1)) == {0, 10}


def test_new_pictures_do_not_renew_a_privacy_budget(spec):
    client = Participant(0, CPU, None, open_data("first"), privacy=OwnPrivacy(1, 1, rounds=2))
    state = session_of("first", spec).state
    weights = state.layout.on_the_wire.arrays(state.initial_values().weights)
    config = {protocol.PROTOCOL: protocol.VERSION, protocol.SETTINGS: json.dumps({"dataset": spec})}

    def train(number):
        write_pictures("first", ["Red"], [100 + number])
        return client.handle(protocol.TRAIN, weights, config | {protocol.ROUND: number, protocol.LEARNING_RATE: 0.1})

    assert [train(number).metrics for number in (1, 2)] == [{protocol.SAMPLES: 1}] * 2
    with pytest.raises(Exception, match="budget"):
        train(3)


def test_a_folder_is_never_in_memory_whole():
    write_pictures("d", ["Red", "Blue"], range(200))
    dataset = DATASETS.build(devices_spec(infer_schema("d:size=128")))
    tracemalloc.start()
    samples = open_data("d").fitted_to(dataset)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert samples.inputs.shape == (400,) and peak < 400 * 3 * 128**2 / 3
    assert torch.equal(dataset.batch(samples)[0], dataset.batch(read_samples("d", dataset).samples)[0])


def backbone():
    frozen = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    frozen(torch.rand(4, 3, 8, 8))
    return nn.Sequential(frozen.requires_grad_(False), nn.Linear(8, 3))


def test_only_the_head_of_a_frozen_backbone_changes_or_travels(spec):
    dataset = DATASETS.build(spec)
    state = ModelState(build(f"{__name__}:backbone", dataset, 0), dataset, CPU)
    inputs = torch.rand(4, 3, 16, 16)
    assert state.layout.size == 8 * 3 + 3
    assert torch.equal(copy_to_train(state.model)(inputs), state.model(inputs))
