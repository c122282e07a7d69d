from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap, records
from resuming import assert_resumes_exactly
from sklearn.metrics import roc_auc_score

from hedgerow.attacks import Scene, make_attack
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.study.report.backdoors import course_of
from hedgerow.study.report.detection import detection_of
from hedgerow.tasks import DATASETS

SMALL = {"clients": 6, "byzantine": 2, "rounds": 5, "device": "cpu", "strategy": "mean"}
IMAGES = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def run(out, **settings):
    return run_experiment(Config.of(SMALL | settings), Path(out)).summary


def sent(spec, *scenes, honest, descent):
    """The update after one local step along `descent`."""

    def train(on_gradient=lambda _: None):
        on_gradient(step := descent.clone()[None])
        return step[0]

    attack = make_attack(spec)
    knowledge = [attack.observe(honest, scene) for scene in scenes][-1]
    attack.on_update(update := attack.train(SimpleNamespace(train=train, knowledge=knowledge)), None)
    return update.tolist()


def test_the_blended_trigger_is_one_pattern_at_the_opacity_given():
    images = (IMAGES > 0.5).float()
    patterns = (make_attack("backdoor:trigger=blend,opacity=0.25").stamped(images) - 0.75 * images) / 0.25
    assert (patterns == patterns[0]).all() and patterns.unique().tolist() == [0, 1] and 0.3 < patterns.mean() < 0.7


def test_the_parts_of_a_distributed_trigger_make_up_the_whole():
    attack, parts = make_attack("distributed-backdoor:share=1"), []
    for _ in range(4):
        parts.append(attack.on_batch(IMAGES[None], torch.ones(1, 6).long(), 10)[0][0] - IMAGES)
        attack.on_update(torch.zeros(1), None)
    assert sum(part != 0 for part in parts).max() == 1 and all(part.any() for part in parts)
    torch.testing.assert_close(IMAGES + sum(parts), make_attack("backdoor").stamped(IMAGES))


def test_model_replacement_scales_by_the_clients_over_the_attackers():
    run("replacing", attack="model-replacement")
    run("scaled", attack="backdoor:scale=3")
    assert model_gap("replacing", "scaled") < 1e-6


def test_the_constrained_backdoor_has_the_median_honest_length():
    honest, descent = torch.diag(torch.tensor([1.0, 10, 90])), torch.tensor([3.0, 0, 4])
    assert sent("constrained-backdoor", Scene(5, 2), honest=honest, descent=descent) == pytest.approx([6, 0, 8])


def test_neurotoxin_avoids_the_coordinates_that_moved_most():
    scenes = Scene(5, 2, model=torch.full((4,), 9.0)), Scene(5, 2, model=torch.tensor([10.0, 2, 14, 9]))
    assert sent("neurotoxin:top=0.5", *scenes, honest=torch.ones(3, 4), descent=torch.ones(4)) == [1, 0, 0, 1]


@pytest.mark.parametrize("attack", ["neurotoxin:knowledge=colluding", "distributed-backdoor", "constrained-backdoor"])
def test_they_resume_and_are_the_same_over_grpc(attack):
    assert_resumes_exactly(Config.of(SMALL | {"attack": attack, "clients": 4}))
    run("grpc", attack=attack, clients=4, engine="grpc")
    assert model_gap("whole", "grpc") < 1e-5


@pytest.mark.parametrize("attack", ["backdoor:trigger=blend", "distributed-backdoor", "neurotoxin:scale=3"])
def test_they_succeed_against_the_mean(attack):
    result = run("run", attack=attack, rounds=25)
    assert result["backdoor_success"] > 0.7 and result["accuracy"] > 0.6


def test_a_targeted_flip_is_measured_on_its_source():
    result, digits = run("run", attack="targeted-flip:source=3,target=5,scale=2", rounds=25), DATASETS.build("digits")
    model = digits.model()
    model.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    inputs, labels = digits.batch(digits.load("test"))
    assert 0.3 < result["flip_success"] == pytest.approx((model(inputs[labels == 3]).argmax(1) == 5).double().mean())


@pytest.mark.parametrize(
    "attack",
    ["targeted-flip:source=0", "targeted-flip:classes=10", "distributed-backdoor:size=1"],
)
def test_impossible_ones_are_refused(attack):
    with pytest.raises(InputError):
        run("run", attack=attack)


def test_how_long_a_backdoor_lasts():
    def course(successes):
        lines = [{"round": k, "attackers": int(k <= 15)} for k in range(1, 41)]
        for line, success in zip(lines[9::10], successes, strict=True):
            line["backdoor_success"] = success
        return course_of(lines)[:4]

    assert course([0.1, 0.9, 0.4, 0.6]) == (15, 0.9, 0.6, 15)
    assert course([0.1, 0.9, 0.8, 0.7]) == (15, 0.9, 0.7, None)


def test_detection_scores_match_a_count_and_reach_the_report(hedgerow):
    settings = {"strategy": "fltrust", "clients": 12, "byzantine": 4, "clients_per_round": 9, "placement": "random"}
    run("run", attack="backdoor:from=3,until=8", rounds=10, **settings)
    attacked = records("run")[2:8]
    bad = np.array([np.isin(line["clients"], line["attacker_ids"]) for line in attacked])
    trust = np.array([line["trust"] for line in attacked])
    pairs = bad.sum(axis=1) * (~bad).sum(axis=1)
    auc = np.average([roc_auc_score(own, -shares) for own, shares in zip(bad, trust, strict=True)], weights=pairs)
    flagged = trust < 0.5 / 9
    expected = flagged[bad].mean(), flagged[~bad].mean(), auc, trust[bad].sum() / 6, bad[flagged].mean()
    assert detection_of(records("run")) == pytest.approx(expected)
    hedgerow("report run")
    page = Path("run/report/index.html").read_text()
    assert f"{100 * auc:.2f}" in page and "rounds it lasted" in page


def test_replies_that_screening_dropped_are_no_detections():
    run("run", attack="absent")
    assert detection_of(records("run")) is None
