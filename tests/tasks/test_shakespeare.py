"""The parser, windows that are out of order, and what an earlier parser prepared."""

import itertools
import json
import random
import shutil

import leaf_files
import pytest
from commands import summary

from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import dataset_of
from hedgerow.tasks import DATASETS
from hedgerow.tasks.leaf import Shakespeare
from hedgerow.tasks.leaf.plays import read_roles

EDITION = """1606

THE DEEP, PLAY

by William Shakespeare

    Before any speaker.
  Lear. One
     two,  five spaces in.
   Three spaces are too few.
  KENT. Too few
    lines.
  LEAR. Three.          Exit
                 Enter Fool.

1593

THE FLUSH PLAY

by William Shakespeare

DUKE. One
  two
at the margin.
ACT Il. SCENE 1
Not a speech.
DUKE. Three.
<<A NOTICE
of two lines>>
LUCE. Ay.
"""
TEXT = "".join(random.Random(0).choices("abcdefghij ", k=1580))
STARTS = list(range(1500))
SHUFFLED = random.Random(1).sample(STARTS, 1500)


def windows(starts, text=TEXT):
    return {"x": [text[start : start + 80] for start in starts], "y": [text[start + 80] for start in starts]}


def starts_by_split(spec):
    dataset = DATASETS.build(spec)
    parts = (dataset.decode(dataset.users(split)[1].pooled()) for split in ("train", "validation", "test"))
    return [[TEXT.index(x + y) for x, y in zip(*part, strict=True)] for part in parts]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_speeches_are_read_by_leafs_rules(tmp_path, newline):
    (path := tmp_path / "100.txt").write_text(EDITION, newline=newline)
    assert list(read_roles(path)) == [
        ("THE_DEEP__PLAY_LEAR", "THE_DEEP__PLAY", "One two, five spaces in. Three. Exit Enter Fool. "),
        ("THE_FLUSH_PLAY_DUKE", "THE_FLUSH_PLAY", "One two at the margin. Three. "),
    ]


@pytest.mark.parametrize(
    "stages",
    [
        {"all_data": SHUFFLED},
        {"all_data": STARTS[::-1]},
        {"all_data": SHUFFLED[:750]},
        {"all_data": STARTS[700:] + STARTS[:700]},
        {"all_data": STARTS + STARTS},
        {"train": SHUFFLED[:1200], "test": SHUFFLED[1200:]},
        {"train": sorted(SHUFFLED[:1200]), "test": sorted(SHUFFLED[1200:])},
        {"train": STARTS[:1200], "test": STARTS[1200:]},
        {"train": STARTS, "test": STARTS[400:700]},
    ],
)
@pytest.mark.parametrize("flags", ["k=0", "tf=0.6,vf=0.2"])
def test_windows_out_of_order_share_no_text_between_splits(hedgerow, stages, flags):
    for stage, starts in stages.items():
        leaf_files.write_json("shakespeare", stage, {"ann": windows(starts)})
    for _ in ("converting", "reusing"):
        assert "out of order or span two splits for ann" in hedgerow(f"data shakespeare:{flags}")
    parts = [part for part in starts_by_split(f"shakespeare:{flags}") if part]
    assert all(min(later) - max(earlier) >= 80 for earlier, later in itertools.pairwise(parts))
    # Only the gaps are lost.
    assert sum(map(len, parts)) >= len(set().union(*stages.values())) - 79 * len(parts)


@pytest.mark.parametrize("stride", [1, 7])
def test_a_sound_split_is_kept_without_a_warning(hedgerow, stride):
    train, test = STARTS[:1200:stride], STARTS[1279::stride]
    leaf_files.write_json("shakespeare", "train", {"ann": windows(train)})
    leaf_files.write_json("shakespeare", "test", {"ann": windows(test)})
    assert "order" not in hedgerow("data shakespeare")
    assert starts_by_split("shakespeare") == [train, [], test]


def test_a_refrain_is_not_taken_for_disorder(hedgerow):
    text = TEXT[:1279] + TEXT[100:200] + TEXT[1379:]
    leaf_files.write_json("shakespeare", "train", {"ann": windows(STARTS[:1200], text)})
    leaf_files.write_json("shakespeare", "test", {"ann": windows(STARTS[1279:], text)})
    assert "order" not in hedgerow("data shakespeare")


def test_windows_too_sparse_to_join_are_refused(hedgerow):
    leaf_files.write_json("shakespeare", "all_data", {"ann": windows([s for s in SHUFFLED if s % 300 < 100])})
    assert "test answers may be in the training set" in hedgerow("data shakespeare", status=2)
    dataset_of(Training(dataset="shakespeare", data_version=1)).fetch()


def test_an_earlier_parsers_data_is_replaced_or_refused_except_to_resume(hedgerow, monkeypatch):
    leaf_files.shakespeare()
    raw, whole = leaf_files.folder("shakespeare", "raw"), Shakespeare.read_raw
    run = "run --dataset shakespeare --strategy mean --byzantine 0 --rounds 1 --set local_steps=1 --out run"
    run += " --set data_version=1"
    with monkeypatch.context() as earlier:
        earlier.setattr(Shakespeare, "parser_version", 1)
        earlier.setattr(Shakespeare, "read_raw", lambda self: iter(list(whole(self))[:3]))
        hedgerow(run)
        old = DATASETS.build("shakespeare").corpus.folder
    assert list(json.loads((old / "manifest.json").read_text())["recipe"]) == ["files"]
    finished = summary("run")

    raw.rename("aside")
    assert f"{old} was prepared by another version" in hedgerow("data shakespeare", status=2)
    hedgerow(f"{run} --resume")
    assert summary("run") == finished

    shutil.move("aside", raw)
    assert "4 users" in hedgerow("data shakespeare") and old.exists()
    assert "its data has changed" in hedgerow(f"{run} --resume", status=2)
    shutil.rmtree(raw)
    output = hedgerow("data shakespeare")
    assert "4 users" in output and "another version" not in output
