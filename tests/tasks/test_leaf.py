import json
import shutil
from pathlib import Path

import leaf_files
import numpy as np
import pytest
import torch
from commands import summary

from hedgerow.common.errors import InputError
from hedgerow.models.objectives import NextToken
from hedgerow.tasks import DATASETS, build_model

SPLITS = ("train", "validation", "test")
SMALL = "synthetic:tasks=60,dimensions=4"
FROM_FILES = ["femnist", "sent140", "shakespeare", "celeba", "reddit"]


def held(spec, split):
    """Each user's rows, by name."""
    users = DATASETS.build(spec).users(split)[1]
    return {name: users[k].tolist() for k, name in enumerate(users.names.tolist())}


def sizes(spec):
    parts = [held(spec, split) for split in SPLITS]
    return {name: sum(len(part.get(name, [])) for part in parts) for name in set().union(*parts)}


def test_synthetic_has_leafs_numbers():
    counts = sizes("synthetic:s=niid,sf=1.0,k=5,t=sample,tf=0.6")
    assert (len(counts), sum(counts.values())) == (1000, 107_553)
    assert [counts[str(task)] for task in range(5)] == [86, 33, 52, 6, 11]


def test_synthetic_follows_its_recipe_with_several_clusters():
    random = np.random.RandomState(931231)
    projection = random.normal(0, 1, (5, 5, 2))
    centres = [random.normal(random.normal(0, 1), 1, 2) for _ in range(2)]
    cluster = random.choice(2, p=[0.7, 0.3])
    x = random.multivariate_normal(random.normal(random.normal(0, 1), 1, 4), np.diag(np.arange(1, 5) ** -1.2), 86)
    weights = projection @ random.normal(centres[cluster], 0.1)
    y = (np.c_[np.ones(86), x] @ weights + random.normal(0, 0.1, (86, 5))).argmax(axis=1)
    dataset = DATASETS.build(SMALL + ",clusters=0.7/0.3")
    first = next(dataset.read_raw())
    np.testing.assert_allclose(first.x, x, rtol=1e-6)
    assert np.array_equal(first.y, y)
    assert set(dataset.users("train")[1].groups) == {"cluster 0", "cluster 1"}


@pytest.mark.parametrize(
    "flags", ["", ",tf=0.6,vf=0.2", ",t=user,tf=0.6,vf=0.2", ",s=iid,iu=0.1,sf=0.5", ",sf=0.3,k=20"]
)
def test_splits_are_disjoint(flags):
    rows = [row for split in SPLITS for own in held(SMALL + flags, split).values() for row in own]
    assert len(rows) == len(set(rows)) > 0


def test_flags_mean_what_they_do_in_leaf():
    whole = sizes(SMALL)
    total, sampled = sum(whole.values()), sizes(SMALL + ",sf=0.4,t=user")
    assert sum(sampled.values()) == int(0.4 * total)
    assert sum(count != whole[name] for name, count in sampled.items()) <= 1
    assert sum(sizes(SMALL + ",size=small").values()) == pytest.approx(0.05 * total, abs=2)
    assert sizes(SMALL + ",k=30") == {name: count for name, count in whole.items() if count >= 30}
    dealt = list(sizes(SMALL + ",s=iid,iu=0.1").values())
    assert len(dealt) == 6 and sum(dealt) == total and max(dealt) - min(dealt) <= 1
    train, validation, _ = (held(SMALL + ",tf=0.6,vf=0.2", split) for split in SPLITS)
    assert all((len(train[u]), len(validation[u])) == (int(0.6 * n), int(0.2 * n)) for u, n in whole.items())
    by_user = [held(SMALL + ",t=user,tf=0.6,vf=0.2", split) for split in SPLITS]
    assert [len(part) for part in by_user] == [36, 12, 12] and len(set().union(*by_user)) == 60
    assert held(SMALL + ",spltseed=1", "test") != held(SMALL, "test")
    assert sizes(SMALL + ",sf=0.4,t=user,smplseed=1") != sampled


def test_the_split_does_not_depend_on_the_files_order_and_follows_their_changes():
    users = {name: {"x": [[float(n)] for n in range(9)], "y": [0, 1, 0] * 3} for name in "abcd"}
    spec, tests = "synthetic:dimensions=1", []
    for order in ("abcd", "dcba", "ab"):
        leaf_files.write_json("synthetic", "all_data", {name: users[name] for name in order})
        tests.append((list(held(spec, "test")), DATASETS.build(spec).load("test").inputs.tolist()))
    assert tests[0] == tests[1] and sorted(tests[2][0]) == ["a", "b"]


@pytest.mark.parametrize("name", [*FROM_FILES, "synthetic"])
def test_exported_json_reads_back_the_same(name):
    getattr(leaf_files, name, lambda: None)()
    spec = SMALL if name == "synthetic" else f"{name}:k=0"
    original = DATASETS.build(spec + ",tf=0.6,vf=0.2")
    original.export(Path("exported"))
    expected = [original.batch(original.load(split)) for split in SPLITS]
    shutil.copytree("exported", leaf_files.folder(name), dirs_exist_ok=True)
    again = DATASETS.build(spec)
    assert again.corpus.folder != original.corpus.folder
    for split, (inputs, labels) in zip(SPLITS, expected, strict=True):
        torch.testing.assert_close(again.batch(again.load(split)), (inputs, labels), rtol=0, atol=0)
        assert again.users(split)[1].groups.tolist() == original.users(split)[1].groups.tolist()


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("femnist:network=perceptron", "--rounds 10"),
        ("celeba", "--rounds 4 --set evaluate_on=validation --dataset celeba:tf=0.6,vf=0.2"),
        ("sent140", "--rounds 5"),
        ("sent140:reader=lstm", "--rounds 12 --clients 5 --set learning_rate=0.1 --set local_epochs=2"),
        ("reddit", "--rounds 8 --set local_epochs=4 --set learning_rate=2 --set clients_per_round=1"),
    ],
)
def test_generated_sources_are_learned(hedgerow, spec, options):
    getattr(leaf_files, spec.partition(":")[0])()
    hedgerow(f"run --dataset {spec} --strategy mean --byzantine 0 --out run {options}")
    assert summary("run")["accuracy"] > 0.75


def test_nist_archives_are_joined_by_image():
    leaf_files.femnist()
    assert sizes("femnist") == {f"f000{writer}_14": 12 for writer in range(4)}
    dataset = DATASETS.build("femnist")
    inputs, labels = dataset.batch(dataset.load("train"))
    assert labels.tolist() == [(0, 10, 61)[band] for band in inputs[:, 0, [4, 13, 22], 14].argmax(dim=1)]
    assert sum(p.numel() for p in build_model("reference", dataset, 0).parameters()) == 6_603_710


def test_celeba_keeps_celebrities_with_five_images():
    leaf_files.celeba()
    assert sizes("celeba") == dict.fromkeys("0123", 10)


def test_shakespeares_roles_and_the_gap_between_splits(hedgerow):
    leaf_files.shakespeare()
    dataset, text = DATASETS.build("shakespeare"), " ".join(leaf_files.lines(3)) + " "
    train, test = (held("shakespeare", split) for split in ("train", "test"))
    assert set(train) == {f"{play}_{role}" for play in ("FIRST_PLAY", "LOVE_S__SECOND") for role in ("KING", "FOOL")}
    (seen, seen_next), (unseen, unseen_next) = (
        dataset.decode(np.array(part["LOVE_S__SECOND_FOOL"])) for part in (train, test)
    )
    # The two splits tile the text, and share only the last training label.
    assert seen[0] + "".join(seen_next) + unseen[0][1:] + "".join(unseen_next) == text
    assert dataset.corpus["x"].nbytes == 4 * len(text)
    with pytest.raises(InputError, match="overlapping windows"):
        DATASETS.build("shakespeare:s=iid").fetch()
    hedgerow("run --dataset shakespeare --strategy mean --byzantine 0 --rounds 1 --set local_steps=1 --out run")
    assert set(summary("run")["accuracy_by_hierarchy"]) == {"FIRST_PLAY", "LOVE_S__SECOND"}
    # Two clients, ten windows, 80 steps; a multiplication and an addition forward, and two of each backward.
    weights = 4 * 256 * (8 + 3 * 256)
    assert summary("run")["flops"] == pytest.approx(2 * 10 * 80 * 6 * weights, rel=0.02)


def test_the_vocabulary_comes_from_the_training_tweets():
    leaf_files.sent140()
    dataset = DATASETS.build("sent140")
    known = set(dataset.notes()["vocabulary"])
    for split, expected in (("train", True), ("test", False)):
        tweets, _ = dataset.decode(dataset.users(split)[1].pooled())
        assert {tweet[4].split()[-1] in known for tweet in tweets} == {expected}
    assert DATASETS.build("sent140:vocabulary=6").notes()["vocabulary"][2:] == [",", "am", "i", "really"]


def test_reddit_drops_bots_and_marks_unknown_words_wrong():
    leaf_files.reddit()
    assert sizes("reddit") == {f"user{n}": 16 for n in range(4)}
    assert {"<URL>", "<SUBREDDIT>", "&", "one"} < set(DATASETS.build("reddit").notes()["vocabulary"])
    targets = torch.tensor([[2, 1, 3, 0]])
    right, _, count = NextToken().marks(torch.eye(4)[targets], targets)[0]
    assert (right, count) == (2, 3)


@pytest.mark.parametrize(
    ("name", "own", "cause"),
    [
        ("femnist", {"x": [[0.0] * 783], "y": [1]}, "784 numbers"),
        ("femnist", {"x": [[255] * 784], "y": [1]}, "between 0 and 1"),
        ("femnist", {"x": [[0.0] * 784], "y": [62]}, "from 0 to 61"),
        ("femnist", {"x": [[None] * 784], "y": [1]}, "not finite"),
        ("femnist", {"x": [], "y": [1]}, "same length"),
        ("femnist", {"y": [1]}, "'x' is missing"),
        ("shakespeare", {"x": ["short"], "y": ["a"]}, "80 characters"),
        ("sent140", {"x": ["text"], "y": [1]}, "query"),
        ("celeba", {"x": ["../../secret.jpg"], "y": [1]}, "not a file name"),
        ("reddit", {"x": [[["a"]]], "y": [{"target_tokens": [["b"]]}]}, "10 tokens"),
    ],
)
def test_a_bad_file_is_refused_with_the_user_and_the_cause(hedgerow, name, own, cause):
    leaf_files.write_json(name, "train", {"ann": own})
    output = hedgerow(f"data {name}", status=2)
    assert "part.json, user 'ann'" in output and cause in output
    assert not [path for path in leaf_files.folder(name, "prepared").iterdir() if path.is_dir()]


def test_the_prepared_form_stands_alone_and_is_versioned(hedgerow):
    leaf_files.sent140()
    output = hedgerow("data sent140 -k 3 --tf 0.5")
    assert "30 users, 180 samples" in output and "#" in output and "sent140:k=3,tf=0.5" in output
    shutil.rmtree(leaf_files.folder("sent140", "raw"))
    assert hedgerow("data sent140 --users").count("\t5\n") == 30
    (manifest,) = leaf_files.folder("sent140", "prepared").glob("corpus-*/manifest.json")
    (manifest.parent / "y.bin").write_bytes(b"")
    assert "is damaged" in hedgerow("data sent140", status=2)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    assert "format version 2" in hedgerow("data sent140", status=2)
