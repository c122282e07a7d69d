"""Each row is measured from the model that the server sent to that client."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hedgerow.aggregation.form import Form, Reply
from hedgerow.aggregation.origin import Origin
from hedgerow.aggregation.screener import Screener, screen
from hedgerow.aggregation.stages import Malformed
from hedgerow.aggregation.step import Stepper
from hedgerow.common.layout import Layout
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.server.requests import request, screen_updates
from hedgerow.strategies import RoundContext, Rule, Step

LAYOUT = Layout({"w": (2,), "b": (1,)})


def model(value):
    return {"w": np.full(2, value, np.float32), "b": np.float32([-value])}


ORIGINS = {version: Origin(Form.of_model(model(10 * version)), model(10 * version), LAYOUT) for version in (1, 2, 3)}


def test_rows_keep_their_own_versions_through_drops_and_sorting():
    seen = {}

    class Watching(Rule):
        def take_step(self, updates, context, state):
            seen.update(zip(context.ids, zip(context.versions, updates.tolist(), strict=True), strict=True))
            return Step(updates[0], np.eye(len(updates))[0], state)

    versions = {9: 1, 4: 2, 7: 3, 1: 1, 5: 3, 2: 2}
    replies = {client: Reply(model(10 * version + client)) for client, version in versions.items()}
    replies |= {4: Reply({"w": model(0)["w"]}), 1: Reply(model(np.nan)), 2: Reply(model(2), is_delta=True)}
    updates = screen(Screener(replies), ORIGINS, versions)
    outcome = Stepper(Watching(), False, 5, 1, 0).step(updates, torch.zeros(3), 3, context=RoundContext(round=3))
    assert seen == {client: (versions[client], [client, client, -client]) for client in (2, 5, 7, 9)}
    assert outcome.dropped == {1: "its update is not finite", 4: "array 'b' is missing"}


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        (model(1) | {"b": np.zeros(1)}, "array 'b' has dtype float64, not float32"),
        (model(1) | {"b": np.zeros(2, np.float32)}, "array 'b' has shape (2,), not (1,)"),
        (model(1) | {"c": np.zeros(1, np.float32)}, "array 'c' is not in the model"),
    ],
)
def test_a_majority_cannot_change_the_models_form(arrays, reason):
    replies = {0: Reply(dict(arrays)), 1: Reply(dict(arrays)), 2: Reply(model(11))}
    updates = screen(Screener(replies), ORIGINS, dict.fromkeys(replies, 1))
    assert updates.matrix.tolist() == [[1, 1, -1]] and updates.dropped == {0: reason, 1: reason}


def test_payloads_are_decoded_for_their_own_client_and_version_and_arrays_are_ignored():
    def decode(payload, client, version):
        if payload is None:
            raise Malformed("no payload")
        return torch.tensor([payload, client, version], dtype=torch.float32)

    replies = {3: Reply(model(5)), 4: Reply(model(5), payload=7), 5: Reply({}, payload=8)}
    updates = screen(Screener(replies), ORIGINS, {3: 1, 4: 2, 5: 1}, decode)
    assert updates.matrix.tolist() == [[7, 4, 2], [8, 5, 1]] and updates.dropped == {3: "no payload"}


def test_the_server_frees_each_reply_as_it_writes_the_row(monkeypatch):
    plan = make_plan(Config.of({"dataset": "digits", "clients": 8, "attack": "none"}))
    values, held, write = plan.state.initial_values(), [], Origin.write_update
    tracemalloc.start()
    answers = {client: request(plan, 1, values) for client in range(8)}

    def watch(*given):
        held.append(tracemalloc.get_traced_memory()[0])
        write(*given)

    monkeypatch.setattr(Origin, "write_update", watch)
    updates = screen_updates(answers, plan, SimpleNamespace(round=1, values=values), consume=True)
    tracemalloc.stop()
    assert len(updates.ids) == 8 and (np.diff(held) < -0.9 * values.weights.nbytes).all()
