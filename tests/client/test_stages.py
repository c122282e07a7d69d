"""Stages: who runs which half, what a server can ask for, and one result on every engine."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, model_gap, records
from federations import Site
from resuming import assert_resumes_exactly

from hedgerow.aggregation.stages import Malformed
from hedgerow.attacks import make_attack
from hedgerow.client.participant import Participant
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.common.tensors import pack
from hedgerow.engines.launch import run_experiment
from hedgerow.engines.together import shared_training
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.server.requests import largest_reply, request

PLUGINS = [str(ROOT / "tests/support/stage_plugins.py"), str(ROOT / "examples/new_stage.py")]
SMALL = {"plugins": PLUGINS, "clients": 5, "byzantine": 1, "rounds": 4, "strategy": "median", "device": "cpu"}


def config(**settings):
    return Config.of(SMALL | settings)


def run(out, **settings):
    return run_experiment(config(**settings), Path(out))


def ask(stages, attack="none", privacy=None, **settings):
    """The plan, and a networked client's reply in its first round."""
    plan = make_plan(config(stages=stages, **settings))
    sent = request(plan, 1, plan.state.initial_values())
    arrays = {key: array.numpy() for key, array in sent[protocol.ARRAYS].items()}
    client = Participant(0, torch.device("cpu"), make_attack(attack), privacy=privacy)
    return plan, client.handle(protocol.TRAIN, arrays, sent[protocol.CONFIG])


def update_in(plan, reply):
    if reply.arrays:
        return np.concatenate([array.ravel() for array in reply.arrays.values()])
    return plan.decode(reply.attachments[protocol.PAYLOAD], 0, 1, plan.state.initial_values().weights).numpy()


def test_a_stage_that_pulls_each_step_back_is_fedprox():
    run("stage", stages="pull", attack="none")
    run("fedprox", algorithm="fedprox:mu=0.5", attack="none")
    run("plain", attack="none")
    assert model_gap("stage", "fedprox") < 1e-6 < 1e-3 < model_gap("stage", "plain")


def test_an_attacker_skips_every_defence_but_not_the_form_on_the_wire():
    plain = update_in(*ask("", "sign-flip"))
    plan, reply = ask("jitter+mute+bytes", "sign-flip")
    assert not reply.arrays
    np.testing.assert_allclose(update_in(plan, reply), plain, atol=np.abs(plain).max() / 250)
    assert not update_in(*ask("jitter+mute+bytes")).any()


def test_only_the_attackers_move_a_model_whose_honest_clients_are_mute():
    for out, attack, rounds in [("one", "none", 1), ("four", "none", 4), ("attacked", "label-flip", 4)]:
        run(out, stages="mute", strategy="mean", attack=attack, rounds=rounds)
    assert model_gap("one", "four") == 0 and model_gap("four", "attacked") > 1e-3


def test_the_stages_set_the_limit_on_a_reply():
    plan, reply = ask("bytes:feedback=false")
    assert len(reply.attachments[protocol.PAYLOAD]) == plan.stages.update_bytes < plan.layout.size + 200
    assert largest_reply(plan) < largest_reply(make_plan(config())) - 2.9 * plan.layout.size


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (None, "missing"),
        (b"junk", "unreadable"),
        (pack({"place": torch.tensor([0, 1])}), "shapes"),
        (pack({"place": torch.tensor([0.0])}), "types"),
        (pack({"place": torch.tensor([10**9])}), "lookup cannot decode it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_payload_that_cannot_be_decoded_is_malformed(payload, reason):
    plan = make_plan(config(stages="lookup"))
    with pytest.raises(Malformed, match=reason):
        plan.decode(payload, 0, 1, plan.state.initial_values().weights)


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "client-momentum"])
def test_a_run_with_stages_resumes_exactly(algorithm):
    assert_resumes_exactly(config(stages="flat-noise+jitter+bytes", algorithm=algorithm, clients_per_round=4))


@pytest.mark.parametrize(("algorithm", "attack"), [("scaffold", "alie"), ("fedsgd", "noise:mean=1000")])
def test_a_network_gives_the_local_result(commands, algorithm, attack):
    stages, site = "flat-noise+jitter+prune+bytes:longest=100", Site(commands, 5, secure=False)
    run("local", stages=stages, algorithm=algorithm, attack=attack)
    plugins = " ".join(f"--plugin {plugin}" for plugin in PLUGINS)
    options = f"--algorithm {algorithm} --attack {attack} --byzantine 1 --rounds 4 --strategy median"
    server = site.serve(f"{plugins} {options} --set stages={stages}")
    # The global generators belong to a process, so each client needs its own.
    for client in range(5):
        commands.hedgerow(f"client --server {site.address} --id {client} {plugins} --attack {attack} --byzantine 1")
    server.ends_with(0, seconds=600)
    assert model_gap("local", "run") < 1e-5
    dropped = [{"0": "it is too long"} if "noise" in attack else {}] * 4
    for out in ("local", "run"):
        assert [line.get("dropped", {}) for line in records(out) if line["round"]] == dropped


def test_runs_with_stages_are_not_trained_ahead_of_them():
    assert shared_training(Config.of({})) and not shared_training(Config.of({"stages": "installed"}))


@pytest.mark.parametrize("asked", [{}, {"privacy_clip": 100, "privacy_noise": 1e-9}])
def test_a_stage_that_a_server_names_sees_only_the_noised_update(asked):
    plan, reply = ask("spy", privacy=OwnPrivacy(2, 3), **asked)
    seen = np.frombuffer(reply.attachments[protocol.MEMORY], "<f4")
    assert (seen == update_in(plan, reply)).all() and seen.std() == pytest.approx(6, rel=0.1)


def test_a_private_client_shows_no_stage_its_gradients():
    with pytest.raises(InputError, match="flat-noise would see each gradient"):
        ask("flat-noise", privacy=OwnPrivacy(2, 3))


@pytest.mark.parametrize("name", ["absent", "privacy:clip=1,noise=1", "os.system"])
def test_a_server_can_name_only_what_a_client_has_loaded(name):
    settings = {protocol.PROTOCOL: protocol.VERSION, protocol.SETTINGS: json.dumps({"stages": name})}
    with pytest.raises(InputError, match="each client must load"):
        Participant(0, torch.device("cpu"), privacy=OwnPrivacy(1, 1)).handle(protocol.QUERY, {}, settings)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"stages": "counting"}, "context.memory"),
        ({"stages": "returning"}, "in place"),
        ({"stages": "one-sided"}, "send without receive"),
        ({"stages": "mute", "algorithm": "pooled", "attack": "none", "strategy": "mean"}, "sends no updates"),
    ],
)
def test_a_stage_that_would_silently_do_something_else_is_refused(settings, advice):
    with pytest.raises(InputError, match=advice):
        run("run", **settings)
