"""A server with a schema alone, and sites with their own tables, on real sockets."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from commands import records, summary, until
from federations import Site
from sklearn.linear_model import LinearRegression, LogisticRegression

from hedgerow import load
from hedgerow.client.participant import Participant
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.server.requests import briefing
from hedgerow.server.site_scores import capped, on_unseen_rows
from hedgerow.server.trusted_data import trusted_samples
from hedgerow.tasks.tables.schema import Schema, read_schema
from hedgerow.tasks.tables.sites import SiteTable, sites_spec


def patients(rows, seed):
    random = np.random.default_rng(seed)
    age, ward = random.normal(60, 12, rows).round(), random.choice(["North", "South", "a=b, c=d"], rows)
    risk = (age - 60) / 8 + (ward == "North") - 1.2 + random.logistic(size=rows)
    return pandas.DataFrame({"age": age, "ward": ward, "days": 20 + 3 * risk, "sick": np.where(risk > 0, "Yes", "No")})


def write_sites(shares_sick=(0.03, 0.1, 0.5, 0.85)):
    """Of 200 rows each, with their columns in different orders."""
    pool = patients(5000, 0)
    for site, share in enumerate(shares_sick):
        counts = {"Yes": int(200 * share), "No": 200 - int(200 * share)}
        table = pandas.concat([pool[pool["sick"] == k].sample(n, random_state=site) for k, n in counts.items()])
        table[np.roll(table.columns, site)].to_csv(f"{site}.csv", index=False)
    return pandas.concat(pandas.read_csv(f"{site}.csv") for site in range(len(shares_sick)))


def features(table):
    return pandas.get_dummies(table[["age", "ward"]])


class Watched(Participant):
    """Keeps how many rows it trained on in each round."""

    def handle(self, kind, arrays, config):
        reply = super().handle(kind, arrays, config)
        if kind == protocol.TRAIN and self.client == 1:
            with Path("trained").open("a") as file:
                print(len(self._session.client(attacking=False).shards[0].rows), file=file)
        return reply


def test_skewed_sites_stay_near_pooled_training_in_spite_of_an_attacker(commands, hedgerow):
    pooled, test, federation = write_sites(), patients(3000, 1), Site(commands, 5)
    hedgerow("schema 0.csv:label=sick,ignore=days --out schema.json")
    server = federation.serve("--schema schema.json --rounds 30 --attack ipm:epsilon=100 --byzantine 1")
    federation.join(0, "ipm:epsilon=100", data_file=SiteTable("2.csv"))
    for site in range(4):
        federation.join(site + 1, kind=Watched, data_file=SiteTable(f"{site}.csv"))
    assert "200 held-out rows" in server.ends_with(0) and summary("run")["scored_round"] == 30
    assert Path("trained").read_text().split() == ["160"] * 30

    best = LogisticRegression(max_iter=1000).fit(features(pooled), pooled["sick"]).score(features(test), test["sick"])
    accuracy = (load("run").predict(test)["prediction"] == test["sick"]).mean()
    assert accuracy > best - 0.05 and summary("run")["accuracy"] == pytest.approx(accuracy, abs=0.07)


@pytest.mark.slow
def test_a_server_with_a_schema_reads_its_trusted_samples_from_a_table(commands, hedgerow):
    _, test, federation = write_sites(), patients(3000, 1), Site(commands, 5)
    patients(60, 2).to_csv("trusted.csv", index=False)
    hedgerow("schema 0.csv:label=sick,ignore=days --out schema.json")
    options = "--schema schema.json --strategy validated:f=1 --rounds 15 --attack ipm:epsilon=100 --byzantine 1"
    with pytest.raises(InputError, match="give --trusted-data FILE"):
        sites = {"dataset": sites_spec(read_schema(Path("schema.json"))), "strategy": "validated:f=1"}
        trusted_samples(make_plan(Config.of(sites | {"attack": "none"}), deployed=True))
    server = federation.serve(f"{options} --trusted-data trusted.csv")
    federation.join(0, "ipm:epsilon=100", data_file=SiteTable("2.csv"))
    for site in range(4):
        federation.join(site + 1, data_file=SiteTable(f"{site}.csv"))
    assert "trusts all 60 samples" in server.ends_with(0)
    assert (load("run").predict(test)["prediction"] == test["sick"]).mean() > 0.72


@pytest.mark.slow
def test_a_model_that_learns_noise_by_heart_is_not_believed_nor_is_a_liar(commands, hedgerow):
    class Liar(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            if kind == protocol.EVALUATE:
                reply.metrics |= {protocol.SAMPLES: 10**12, protocol.ACCURACY: 1.0}
            return reply

    random, federation = np.random.default_rng(0), Site(commands, 4)
    for site in range(4):
        noise = pandas.DataFrame(random.normal(size=(100, 400))).add_prefix("x")
        noise.assign(label=random.integers(2, size=100)).to_csv(f"{site}.csv", index=False)
    hedgerow("schema 0.csv --out schema.json")
    server = federation.serve("--schema schema.json:hidden=32 --rounds 20 --set decay=1 --set hold_out_rounds=16")
    for site in range(4):
        federation.join(site, kind=Liar if site == 3 else Participant, data_file=SiteTable(f"{site}.csv"))
    server.ends_with(0)
    run, table = load("run"), pandas.read_csv("0.csv")
    assert (run.predict(table)["prediction"] == table["label"]).mean() > 0.95
    honest = run.summary["without_one_site"][0]
    assert honest < 0.65 and honest < run.accuracy < honest + 0.16 and list(run.summary["doubted_sites"]) == ["3"]
    assert [record["scored_round"] for record in records("run") if "accuracy" in record] == [10, 16, 16]


def test_a_site_is_told_at_once_and_the_server_is_told_no_cell(commands, hedgerow):
    pooled = write_sites()[:600]
    hedgerow("schema 2.csv:label=days,task=regression,ignore=sick --out schema.json")
    lines = Path("0.csv").read_text().splitlines(keepends=True)
    Path("bad.csv").write_text("".join([*lines[:6], "Mrs Secret,North,3,No\n", *lines[6:]]))
    federation = Site(commands, 3)
    server = federation.serve("--schema schema.json --rounds 20")
    with pytest.raises(InputError, match=r"bad\.csv, line 7, column 'age': 'Mrs Secret'"):
        federation.join(0, data_file=SiteTable("bad.csv")).result(60)
    until(lambda: "client 0 is not ready: its table disagrees with the schema in column 'age'" in server.output)
    for site in range(3):
        federation.join(site, data_file=SiteTable(f"{site}.csv", read_schema(Path("schema.json"))))
    assert "Secret" not in server.ends_with(0) and "Mean squared error" in server.output
    assert not any(b"Secret" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    test = patients(2000, 1)
    error = ((load("run").predict(test)["prediction"] - test["days"]) ** 2).mean()
    best = (
        (LinearRegression().fit(features(pooled), pooled["days"]).predict(features(test)) - test["days"]) ** 2
    ).mean()
    assert error < 1.2 * best and summary("run")["loss"] == pytest.approx(error, rel=0.4)


def test_a_different_table_cannot_pass_for_a_copy_of_the_servers():
    write_sites()
    plan = make_plan(Config(dataset="2.csv:label=sick", clients=2, attack="none"), deployed=True)
    copy, other = (Participant(0, torch.device("cpu"), own_dataset=f"csv:path={k}.csv,label=sick") for k in (2, 3))
    request = {protocol.PROTOCOL: protocol.VERSION, **briefing(plan)}
    assert copy.handle(protocol.QUERY, {}, request).metrics[protocol.CLIENT] == 0
    with pytest.raises(InputError, match="other features, scaling or classes"):
        other.handle(protocol.QUERY, {}, request)


SCHEMA = {"label": {"name": "sick", "classes": ["No", "Yes"]}, "columns": [{"name": "age", "type": "number"}]}
WIDE = {"name": "ward", "type": "category", "categories": list(range(20_000))}


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("sites:schema=schema.json", "hedgerow server --schema"),
        ("sites:path=0.csv", "unknown sites parameter"),
        ("csv:path=0.csv,schema=schema.json", "give this client its copy"),
        ("digits", "the server needs --schema"),
        ("sites:schema={" + " " * 2**18 + "}", "larger than the limit"),
        ('sites:schema={"a":' + "[" * 100_000, "is not JSON"),
        (sites_spec(Schema.of(SCHEMA | {"columns": [WIDE]}, ""), "hidden=1024"), "weights"),
        (sites_spec(Schema.of(SCHEMA | {"missing": ["x"]}, "")), "not the one that this client was given"),
    ],
    ids=lambda value: value[:25],
)
def test_a_client_checks_what_it_is_sent(dataset, cause):
    write_sites([0.5])
    Path("schema.json").write_text(json.dumps(SCHEMA))
    client = Participant(0, torch.device("cpu"), data_file=SiteTable("0.csv", Schema.of(SCHEMA, "")))
    request = {protocol.PROTOCOL: protocol.VERSION, protocol.SETTINGS: json.dumps({"dataset": dataset})}
    with pytest.raises(InputError, match=cause):
        client.handle(protocol.QUERY, {}, request)


def test_honest_counts_are_kept_and_a_boast_is_capped():
    assert capped(np.array([10, 40, 70, 130]), 5, 1).tolist() == [10, 40, 70, 130]
    assert capped(np.array([10, 40, 70, 10**12]), 5, 1).tolist() == [10, 40, 70, 140]
    assert capped(np.array([10, 40, 70, 10**9, 10**12]), 5, 2).tolist() == [10, 40, 70, 140, 140]


@pytest.mark.parametrize(("key", "held", "better", "worse"), [("accuracy", 0.7, 0.9, 0.2), ("loss", 5.0, 1.0, 9.0)])
def test_a_collapse_after_the_held_out_rounds_still_shows(key, held, better, worse):
    scores, seen = {"accuracy": None, "loss": None}, []
    for number, value in enumerate([held, better, worse, better, None], 1):
        scores = on_unseen_rows({"accuracy": None, "loss": 1.0, key: value, "scored_round": number}, scores, 1)
        seen.append(scores[key])
    assert seen == [held, held, worse, held, None]
