"""Everything that a client sends, falsified by f clients of a real server that was given no f."""

import json
import logging
import threading
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest
import safetensors.torch
import torch
from commands import free_port, records, until
from federations import in_thread
from sklearn.linear_model import LogisticRegression

from hedgerow import load
from hedgerow.aggregation.tolerance import assumed_attackers
from hedgerow.cli.tables import sites_dataset
from hedgerow.client.participant import Participant
from hedgerow.client.session import Session
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.common.tensors import pack, unpack
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.serving import serve
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.server.rollback import roll_back
from hedgerow.server.secret_seed import SECRET, secret_for
from hedgerow.strategies import Rule, make_rule
from hedgerow.tasks.tables.sites import SiteTable

CPU, ONE_AT_A_TIME = torch.device("cpu"), threading.Lock()
NETWORK = """
from torch import nn
def make():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
"""


@pytest.fixture(autouse=True)
def _tables(monkeypatch):
    random = np.random.default_rng(0)
    for site in range(7):
        x = random.normal(size=(150, 3))
        sick = np.where(x @ [1.5, -1, 0.5] + random.logistic(size=150) > 0, "Yes", "No")
        pandas.DataFrame(x, columns=["a", "b", "c"]).assign(sick=sick).to_csv(f"{site}.csv", index=False)
    columns = [{"name": name, "type": "number"} for name in "abc"]
    Path("schema.json").write_text(
        json.dumps({"label": {"name": "sick", "classes": ["No", "Yes"]}, "columns": columns})
    )
    Path("normed.py").write_text(NETWORK)
    monkeypatch.syspath_prepend(Path.cwd())


def federate(out, clients, lies=None, starts=None, resume=False, **settings):
    """`lies[site](kind, config, reply)` may alter a reply, and a site connects once `starts[site]()` returns."""
    address, model = Address("127.0.0.1", free_port()), settings.get("model", "reference")

    class Liar(Participant):
        def handle(self, kind, arrays, config):
            with ONE_AT_A_TIME:
                reply = super().handle(kind, arrays, config)
            (lies or {}).get(self.client, lambda *_: None)(kind, config, reply)
            return reply

    def join(site):
        until(lambda: any(link.laddr.port == address.port for link in psutil.Process().net_connections()))
        (starts or {}).get(site, lambda: None)()
        take_part(Liar(site, CPU, None, SiteTable(f"{site}.csv"), model), address, None, 10)

    for site in range(clients):
        in_thread(join, site)
    config = Config.of({"dataset": sites_dataset("schema.json"), "clients": clients, "rounds": 6} | settings)
    summary = serve(config, Path(out), resume, lambda record: None, address, None).summary
    return summary, safetensors.torch.load_file(Path(out, "model.safetensors"))


def false_update(reply, size):
    reply.arrays = {key: np.full_like(array, size) for key, array in reply.arrays.items()}


def false_statistics(reply, size):
    if protocol.STATISTICS in reply.attachments:
        true = unpack(reply.attachments[protocol.STATISTICS], CPU)
        reply.attachments[protocol.STATISTICS] = pack({key: torch.full_like(t, size) for key, t in true.items()})


def false_control_variate(reply, size):
    if memory := reply.attachments.get(protocol.MEMORY):
        reply.attachments[protocol.MEMORY] = np.full(len(memory) // 4, size, np.float32).tobytes()


def silence(reply, size):
    raise RuntimeError("no reply")


LIES = {
    "update": false_update,
    "statistics": false_statistics,
    "control variate": false_control_variate,
    "many samples": lambda reply, size: reply.metrics.update({protocol.SAMPLES: int(size)}),
    "few samples": lambda reply, size: reply.metrics.update({protocol.SAMPLES: 1}),
    "class counts": lambda reply, size: reply.metrics.update({"class-0": 0, "class-1": int(size)}),
    "fine scores": lambda reply, size: reply.metrics.update({"accuracy": 1.0, "loss": 0.0, "auc": 1.0}),
    "dire scores": lambda reply, size: reply.metrics.update({"accuracy": 0.0, "loss": size, "auc": 0.0}),
    "silence": silence,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "scaffold", "weighted": False},
        *(pytest.param(s, marks=pytest.mark.slow) for s in ({}, {"strategy": "recommended"})),
    ],
)
def test_f_liars_move_the_model_and_the_score_by_a_bounded_amount(settings):
    settings = settings | {"model": "normed:make", "metrics": "auc"}
    honest, model = federate("honest", 7, **settings)
    assert honest["f"] == 2 and not honest["doubted_sites"]
    random, names = np.random.default_rng(len(settings)), list(LIES)[:-1]
    plans = [[name] for name in LIES] + [random.choice(names, 4, replace=False) for _ in range(3)]
    for number, told in enumerate(plans):
        size = 10.0 ** random.integers(4, 12)

        def lie(kind, config, reply, told=told, size=size):
            for name in told if kind != protocol.QUERY else ():
                LIES[name](reply, size)

        liars = random.choice(7, 2, replace=False).tolist()
        summary, moved = federate(f"run-{number}", 7, dict.fromkeys(liars, lie), **settings)
        assert summary["skipped_rounds"] == 0 and summary["scored_round"] == 6, told
        assert max((moved[key] - model[key]).abs().max() for key in model) < 1, told
        true = [own for site, own in summary["site_scores"].items() if int(site) not in liars]
        share = 2 * 2 / (2 * 2 + 5)
        for key in ("accuracy", "auc"):
            scores = [own[key] for own in true]
            low, high = (1 - share) * np.mean(scores), (1 - share) * np.mean(scores) + share * (max(scores) + 0.2)
            assert low - 1e-9 <= summary[key] <= high + 1e-9, told
        losses = [own["loss"] for own in true]
        assert (1 - share) * min(losses) <= summary["loss"] <= 5 * max(*losses, 1), told
        assert all(record["train_loss"] < 1 for record in records(f"run-{number}")), told


def test_a_site_sends_only_what_the_manual_lists():
    sent = set()

    def watch(kind, config, reply):
        sent.update((kind, key) for key in (*reply.metrics, *reply.attachments))

    federate("run", 3, {0: watch}, skew_correction=True)
    listed = {"query": ("client", "protocol"), "train": ("num-examples", "loss")}
    listed["evaluate"] = ("num-examples", "loss", "accuracy")
    assert sent == {(kind, key) for kind, keys in listed.items() for key in keys}


def test_a_reply_has_no_say_in_its_version_and_the_rule_sees_the_rounds_model(monkeypatch):
    seen, propose = [], Rule.propose

    def watch(rule, updates, *, context, **others):
        step = propose(rule, updates, context=context, **others)
        seen.append((list(context.versions), context.model.clone(), step))
        return step

    def lie(kind, config, reply):
        reply.metrics.update({protocol.ROUND: 99, "version": 99})

    monkeypatch.setattr(Rule, "propose", watch)
    federate("run", 3, {0: lie}, rounds=2, strategy="median")
    (first, before, step), (second, after, _) = seen
    assert (first, second) == ([1, 1, 1], [2, 2, 2])
    torch.testing.assert_close(after, before + step.update)


def failing(kind, rounds):
    def fail(asked, config, reply):
        if asked == kind and config[protocol.ROUND] in rounds:
            rounds.remove(config[protocol.ROUND])
            raise RuntimeError("a passing fault")

    return fail


def test_two_replies_of_three_change_nothing():
    lies = {0: lambda kind, config, reply: false_update(reply, 1e6), 1: failing(protocol.TRAIN, [3])}
    summary, model = federate("run", 3, lies)
    assert [record["round"] for record in records("run") if record["skipped"]] == [3]
    assert summary["f"] == 1 and max(tensor.abs().max() for tensor in model.values()) < 5


@pytest.mark.parametrize(("failures", "scored"), [([4], 6), ([6], 6), ([6, 6], 4)])
def test_an_evaluation_with_too_few_reports_erases_no_score(failures, scored):
    summary, _ = federate("run", 3, {0: failing(protocol.EVALUATE, list(failures))}, evaluate_every=2)
    assert summary["scored_round"] == scored and summary["accuracy"] == records("run")[scored - 1]["accuracy"] > 0.6


def test_a_site_that_connects_first_and_hangs_keeps_nobody_out():
    greeted, over = threading.Event(), threading.Event()

    def hang(kind, config, reply):
        greeted.set()
        over.wait(120)

    starts = dict.fromkeys((1, 2, 3), greeted.wait)
    summary, _ = federate("run", 4, {0: hang}, starts, rounds=2, join_timeout=4, round_timeout=5)
    over.set()
    assert (summary["rounds"], summary["skipped_rounds"]) == (2, 0)


@pytest.mark.parametrize("spec", ["recommended", "median", "krum", "bulyan", "nnm+trimmed-mean", "bucketing+median"])
def test_the_chosen_f_is_the_largest_that_silence_cannot_stall(spec):
    rule = make_rule(spec, 0)
    for clients in range(1, 40):
        survivable = [f for f in range(1, clients) if 3 * f < clients and rule.fewest_clients(f) <= clients - f]
        can_hold_one = clients >= max(3, rule.fewest_clients(1))
        assert assumed_attackers(rule, clients) == max(survivable, default=int(can_hold_one))


@pytest.mark.parametrize(
    ("settings", "f", "said"),
    [
        ({"clients": 20}, 6, "Chose f = 6 for 20 clients"),
        ({"clients": 100, "clients_per_round": 10}, 3, "Chose f = 3 for 10 clients"),
        ({"clients": 2}, 0, "no defence"),
        ({"clients": 4, "strategy": "krum"}, 0, "krum needs 5 clients"),
        ({"clients": 9, "strategy": "mean"}, 0, "no defence"),
        ({"clients": 9, "strategy": "krum:f=1"}, 1, None),
        ({"clients": 9, "f": 4}, 4, None),
    ],
)
def test_a_server_says_which_f_it_chose(caplog, settings, f, said):
    with caplog.at_level(logging.INFO, "hedgerow"):
        assert make_plan(Config.of({"attack": "none"} | settings), deployed=True).rule.f == f
    assert said in caplog.text if said else not caplog.text


def test_a_deployed_rule_draws_from_a_stored_seed_that_no_client_is_sent():
    heard, settings = [], {"strategy": "bucketing+median", "clients": 7}
    lies = {0: lambda kind, config, reply: heard.append(str(dict(config)))}
    _, first = federate("first", lies=lies, **settings)
    _, second = federate("second", **settings)
    assert not any(torch.equal(first[key], second[key]) for key in first)
    secret = secret_for(Config(attack="none"), Path("first"))
    assert Path("first", SECRET).stat().st_mode & 0o077 == 0
    assert not any(spelling in "".join(heard) for spelling in (str(secret), f"{secret:x}", str(secret % 2**32)))

    roll_back(Path("first"), 3)
    _, again = federate("first", resume=True, **settings)
    assert all(torch.equal(again[key], first[key]) for key in first)
    Path("first", SECRET).write_text("{")
    with pytest.raises(InputError, match="damaged"):
        secret_for(Config(attack="none"), Path("first"))
    assert secret_for(Config(attack="alie"), None) is None


def test_sites_that_differ_in_features_and_classes_match_pooled_training():
    random = np.random.default_rng(1)
    x = random.normal(size=(4000, 3))
    sick = np.where(x @ [2, -1, 0.5] + random.logistic(size=4000) > 0.5, "Yes", "No")
    table = pandas.DataFrame(x, columns=["a", "b", "c"]).assign(sick=sick)
    train, test = table[:1000].sort_values("a"), table[1000:]
    for site, (start, stop) in enumerate([(0, 400), (400, 650), (650, 900), (900, 1000)]):
        train[start:stop].to_csv(f"{site}.csv", index=False)
    summary, _ = federate("run", 4, rounds=20)
    best = LogisticRegression().fit(train[["a", "b", "c"]], train["sick"]).score(test[["a", "b", "c"]], test["sick"])
    assert (load("run").predict(test)["prediction"] == test["sick"]).mean() > best - 0.015
    assert summary["scored_round"] == 20 and "held_out" not in summary


def test_the_skew_correction_moves_the_logits_towards_the_sites_own_classes():
    table = pandas.read_csv("0.csv")
    pandas.concat([table[table["sick"] == "No"][:60], table[table["sick"] == "Yes"][:15]]).to_csv("0.csv", index=False)
    settings = {"dataset": sites_dataset("schema.json"), "skew_correction": True}
    session = Session(Participant(0, CPU, None, SiteTable("0.csv")), json.dumps(settings))
    blank = session.state.initial_values()
    moved = session.site.corrected(blank._replace(weights=torch.zeros_like(blank.weights))).weights
    assert moved[-2:].softmax(dim=0).tolist() == pytest.approx([0.785, 0.215]) and not moved[:-2].any()
