"""An operator learns why a client is doubted, from `status` and from a protected strategy's log."""

import json
import logging

import numpy as np
from plain_flower import APIS, START, Nodes

from hedgerow import protect
from hedgerow.strategies.agreement_filter import OPPOSED


def test_status_gives_the_reason_for_the_mislabelled_site_alone(hedgerow):
    hedgerow("run --clients 5 --byzantine 1 --attack label-shift --rounds 15 --out run")
    lines = [line for line in hedgerow("status run").splitlines() if "doubted" in line]
    assert len(lines) == 1 and lines[0].startswith("0 ") and f"of its last 15 rounds: {OPPOSED}" in lines[0]
    sites = json.loads(hedgerow("status run --json"))["sites"]
    assert [site["id"] for site in sites if site["doubt"]] == [0]


def test_a_bare_protect_has_the_default_rule_and_logs_each_doubt_once(caplog):
    def train(node, arrays):
        return {key: array + np.float32(-0.1 if node == 0 else 0.1) for key, array in arrays.items()}

    api = APIS["older"]
    strategy = protect(api.make("FedAvg", START))
    with caplog.at_level(logging.INFO, "flwr"):
        api.run(strategy, Nodes(api.app(train)), START, 3)
    assert list(strategy.outcome.reasons.values()) == [OPPOSED] and caplog.text.count(OPPOSED) == 1
