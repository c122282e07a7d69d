"""Differential privacy in Hedgerow's own clients."""

import json
import shutil
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import summary
from federations import Site
from flwr.app import Context, RecordDict
from torch import nn

import hedgerow as library
from hedgerow.cli.tables import sites_dataset
from hedgerow.client.app import _node_role, _participant, app
from hedgerow.client.client import Client
from hedgerow.client.participant import Participant
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.common import protocol
from hedgerow.common.secrecy import WITHHELD
from hedgerow.experiment.config import Config
from hedgerow.flower.messages import new_message
from hedgerow.server.planning import make_plan
from hedgerow.server.requests import request
from hedgerow.tasks.on_device import open_data

pytest.importorskip("opacus")

PLAN = make_plan(Config.of({"attack": "none", "device": "cpu"}))
ARRAYS = PLAN.layout.on_the_wire.arrays(PLAN.state.initial_values().weights)


def ask(participant, kind=protocol.TRAIN, **settings):
    config = {protocol.PROTOCOL: protocol.VERSION, protocol.ROUND: 1, protocol.LEARNING_RATE: 0.1}
    reply = participant.handle(kind, ARRAYS, config | {protocol.SETTINGS: json.dumps(settings)})
    return np.concatenate([array.ravel() for array in reply.arrays.values()]), reply


def client(*privacy):
    return Participant(0, torch.device("cpu"), privacy=OwnPrivacy(*privacy) if privacy else None)


def test_the_update_is_the_plain_one_clipped_and_nothing_else_is_sent():
    plain, _ = ask(client())
    private, reply = ask(client(), privacy_clip=0.01, privacy_noise=1e-6)
    np.testing.assert_allclose(private, plain * 0.01 / np.linalg.norm(plain), atol=1e-7)
    assert reply.metrics == {protocol.SAMPLES: 1} and not reply.attachments


@pytest.mark.parametrize(
    ("asked", "deviation"),
    [
        ({}, 6),
        ({"privacy_clip": 100, "privacy_noise": 1e-9}, 6),
        ({"training": {"privacy_noise": 0}}, 6),
        ({"privacy_clip": 1, "privacy_noise": 9}, 9),
    ],
)
def test_an_operator_has_at_least_the_noise_that_it_insists_on(asked, deviation):
    first, second = (ask(client(2, 3), **asked)[0] for _ in range(2))
    assert first.std() == pytest.approx(deviation, rel=0.1) and abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_an_operator_refuses_what_its_noise_would_not_cover():
    participant = client(1, 1, 2)
    for kind, settings, reason in [("evaluate", {}, "no noise"), ("train", {"algorithm": "scaffold"}, "memory")]:
        with pytest.raises(library.InputError, match=reason):
            ask(participant, kind, **settings)
    ask(participant), ask(participant, seed=5)
    with pytest.raises(library.InputError, match="budget of 2 rounds"):
        ask(client(1, 1, 2), seed=6)


def write_site(name="site.csv", rows=60):
    lines = [f"{k / 7},{k % 5},{'yes' if k % 3 else 'no'}" for k in range(rows)]
    Path(name).write_text("\n".join(["a,b,label", *lines]))


@pytest.fixture
def site(hedgerow):
    """Sends one request to a SuperNode with this node config, as a new process and a new run would get it."""
    write_site()
    hedgerow("schema site.csv:label=label --out schema.json")

    def send(kind, node, **settings):
        given = {"dataset": sites_dataset("schema.json"), "clients": 4, "attack": "none", "strategy": "mean"}
        plan = make_plan(Config.of(given | settings), deployed=True)
        content = request(plan, 1, plan.state.initial_values())
        content[protocol.CONFIG][protocol.HOLD_OUT] = False
        _participant.cache_clear()
        context = Context(0, 0, {"partition-id": 0, "data": "site.csv"} | node, RecordDict(), {})
        return dict(app(new_message(content, 0, kind), context).content[protocol.METRICS])

    return send


NOISE = {"privacy_clip": 1, "privacy_noise": 1}


@pytest.mark.parametrize(("node", "settings"), [(NOISE, {}), ({}, NOISE)])
def test_under_noise_a_site_sends_a_count_or_a_score_only_if_its_operator_allows(site, node, settings):
    assert site("query", node, **settings).keys() == {protocol.CLIENT, protocol.PROTOCOL}
    assert site("train", node, **settings) == {protocol.SAMPLES: 1}
    with pytest.raises(library.InputError, match="--reveal-scores"):
        site("evaluate", node, **settings)
    assert site("evaluate", node | {"reveal-scores": True}, **settings)[protocol.SAMPLES] == 12


@pytest.mark.parametrize(("reveals", "rows"), [(True, 48), (False, 60)])
def test_a_private_site_never_trains_on_rows_whose_scores_it_reveals(site, monkeypatch, reveals, rows):
    train, seen = Client.train, []
    monkeypatch.setattr(Client, "train", lambda c, *work: seen.append(len(c.shards[0].rows)) or train(c, *work))
    site("train", NOISE | {"reveal-scores": reveals})
    assert seen == [rows]


@pytest.mark.parametrize("error", [ValueError, library.InputError])
@pytest.mark.parametrize(("node", "settings"), [(NOISE, {}), ({}, NOISE)])
def test_under_noise_the_text_of_a_failure_stays_in_the_sites_log(site, monkeypatch, caplog, error, node, settings):
    def fail(*_):
        raise error("Ada" + " Lovelace")

    monkeypatch.setattr(Client, "train", fail)
    with pytest.raises(library.InputError, match=WITHHELD) as raised:
        site("train", node, **settings)
    assert "Ada Lovelace" in caplog.text and "Ada Lovelace" not in "".join(traceback.format_exception(raised.value))


def test_under_noise_a_table_that_does_not_fit_names_no_column(site):
    Path("site.csv").write_text("a,b,label\n" + "1,2,maybe\n" * 9)
    with pytest.raises(library.InputError, match=f"^{WITHHELD}$"):
        site("query", NOISE)
    with pytest.raises(library.InputError, match=r"^this client cannot read its data file; its own log says why$"):
        site("query", {"schema": "schema.json"})


def test_a_files_budget_outlasts_the_process_the_run_the_id_and_the_spelling_of_its_path(site):
    node = NOISE | {"privacy-rounds": 2}
    Path("link.csv").symlink_to("site.csv")
    site("train", node), site("train", node | {"partition-id": 1}, seed=3, privacy_clip=1, privacy_noise=9)
    with pytest.raises(library.InputError, match="budget of 2 rounds"):
        site("train", node | {"partition-id": 2, "data": "link.csv:decimal=point"}, rounds=7)
    write_site("other.csv")
    site("train", node | {"data": "other.csv"})


def test_training_that_fails_has_spent_its_round(monkeypatch):
    monkeypatch.setattr(Client, "train", None)
    for reason in (WITHHELD, "budget of 1 rounds"):
        with pytest.raises(library.InputError, match=reason):
            ask(client(1, 1, 1))


@pytest.mark.slow
def test_a_server_that_ends_the_run_gets_no_more_from_a_client_that_restarts(commands, hedgerow):
    write_site("0.csv"), write_site("1.csv", 40)
    hedgerow("schema 0.csv:label=label --out schema.json")
    federation, skipped = Site(commands, 2), []
    for _ in range(2):
        shutil.rmtree("run", ignore_errors=True)
        options = "--strategy mean --rounds 2 --set privacy_clip=1 --set privacy_noise=20"
        server = federation.serve(f"--schema schema.json {options}")
        for site in range(2):
            federation.join(site, data_file=open_data(f"{site}.csv"), privacy=OwnPrivacy(1, 20, 3))
        assert "keep their scores" in server.ends_with(0) and not summary("run").get("site_scores")
        skipped.append(summary("run")["skipped_rounds"])
    spent = f"sent 3 updates at noise 20, for epsilon {library.epsilon(20, 3):.3g}"
    assert skipped == [0, 1] and hedgerow("budget").count(spent) == 2


def test_a_supernode_insists_through_its_node_config():
    def role(**keys):
        return _node_role(Context(0, 0, {"partition-id": 1, **keys}, RecordDict(), {}))

    assert role(**{"privacy-clip": 1, "privacy_noise": "2.5"}).privacy == OwnPrivacy(1, 2.5) and not role().privacy
    with pytest.raises(library.InputError, match="did you mean 'privacy-noise'"):
        role(**{"privacy-nosie": 1})


def test_a_private_run_learns_reports_epsilon_and_never_repeats(hedgerow):
    options = "--rounds 40 --set privacy_clip=0.3 --set privacy_noise=0.1"
    for name in ("first", "second"):
        hedgerow(f"run {options} --out {name}")
    result = summary(Path("first"))
    assert result["accuracy"] > 0.6 and result["loss"] != summary(Path("second"))["loss"]
    assert (result["epsilon"], result["delta"]) == (library.epsilon(0.1, 40), 1e-5)
    assert library.load("first").history["train_loss"].isna().all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"privacy_clip": 0}, "both a positive clip"),
        ({"privacy_noise": 0}, "both a positive clip"),
        ({"weighted": True}, "sample counts"),
        ({"algorithm": "scaffold"}, "memory"),
        ({"model": nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))}, "GroupNorm"),
    ],
)
def test_a_run_whose_privacy_would_be_false_is_refused(settings, reason):
    with pytest.raises(library.InputError, match=reason):
        library.run(**{"privacy_clip": 1, "privacy_noise": 1, "rounds": 1} | settings)
