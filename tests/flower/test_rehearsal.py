"""`attacked` around each kind of client."""

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from plain_flower import APIS, START, TRUTH, Nodes, descend, gap
from scipy import stats

from hedgerow import InputError, attacked, protect
from hedgerow.attacks import ATTACKS, InformedAttack

MESSAGE, OLDER = APIS.values()
HONEST = np.array([descend(node, START)["0"] for node in range(7)])


def sent_by_each(api, app, rounds=1):
    """Each node's first array in the last round."""
    seen = {}

    class Keeping(api.strategies.FedAvg):
        def aggregate_train(self, server_round, replies):
            seen.update({reply.metadata.src_node_id: api.values(reply.content["arrays"]) for reply in replies})
            return None, None

        def aggregate_fit(self, server_round, results, failures):
            seen.update({proxy.node_id: api.values(result.parameters) for proxy, result in results})
            return None, {}

    api.run(api.make(Keeping, START, fraction_evaluate=0.0), grid := Nodes(app), START, rounds)
    assert not grid.errors
    return np.array([seen[node]["0"] for node in range(7)])


@pytest.fixture(params=["message", "older", "client_fn"])
def rehearse(request):
    """What each node sends, when an app of this kind that runs `train` is attacked."""

    def run(train, *arguments, rounds=1, **options):
        if request.param == "client_fn":
            app = ClientApp(client_fn=attacked(OLDER.client_fn(train), *arguments, **options))
            return sent_by_each(OLDER, app, rounds)
        api = APIS[request.param]
        return sent_by_each(api, attacked(api.app(train), *arguments, **options), rounds)

    return run


@pytest.mark.parametrize(
    ("attack", "knowledge", "forged"),
    [
        ("sign-flip", None, -HONEST[:2]),
        ("ipm:epsilon=3", None, -3 * HONEST[:2]),
        ("ipm:epsilon=3", "colluding", -3 * HONEST[:2].mean(axis=0)),
        ("ipm:epsilon=3", "omniscient", -3 * HONEST[2:].mean(axis=0)),
        ("alie", None, HONEST[:2].mean(axis=0) - stats.norm.ppf(3 / 5) * HONEST[:2].std(axis=0, ddof=1)),
        ("alie:z=2", "omniscient", HONEST[2:].mean(axis=0) - 2 * HONEST[2:].std(axis=0, ddof=1)),
    ],
)
def test_attackers_send_what_the_formula_gives(rehearse, attack, knowledge, forged):
    sent = rehearse(descend, attack, [0, 1], knowledge=knowledge)
    np.testing.assert_allclose(sent[:2], np.broadcast_to(forged, sent[:2].shape), atol=1e-6)
    np.testing.assert_array_equal(sent[2:], HONEST[2:])


@pytest.mark.parametrize("knowledge", ["colluding", "omniscient"])
def test_an_attack_that_asks_for_its_own_update_gets_it(rehearse, knowledge):
    sent = rehearse(descend, "stall:strength=0,noise=0,own=1", [0, 1], knowledge=knowledge)
    assert all(any(np.allclose(row, own, atol=1e-6) for own in HONEST[:2]) for row in sent[:2])


def test_colluders_agree_though_their_training_is_random(rehearse):
    def train(node, arrays):
        return {key: np.random.normal(size=array.shape) for key, array in arrays.items()}

    sent = rehearse(train, "min-max", lambda context: context.node_config["partition-id"] % 3 == 0)
    assert (sent[0] == sent[3]).all() and (sent[0] == sent[6]).all() and (sent[1] != sent[2]).all()


class Patient(InformedAttack):
    """Lies low in round 2, and otherwise sends the sum of the rounds in which it has attacked."""

    def attacks_in(self, round_number):
        return round_number != 2

    def observe(self, honest, scene):
        self.total = getattr(self, "total", 0) + scene.round
        return {"sent": torch.full_like(scene.model, self.total)}

    def forge(self, knowledge):
        return knowledge["sent"]

    def state(self):
        return {"total": torch.tensor(self.total)}

    def restore(self, state):
        self.total = int(state["total"])


def test_an_attack_knows_the_round_and_remembers(rehearse, monkeypatch):
    monkeypatch.setitem(ATTACKS, "patient", Patient)
    np.testing.assert_array_equal(rehearse(descend, "patient", [0], rounds=2)[0], HONEST[0])
    assert (rehearse(descend, "patient", [0], rounds=4)[0] == 1 + 3 + 4).all()


def test_an_attacker_keeps_the_state_of_each_node_that_it_trains_as():
    app = MESSAGE.app(descend)

    class Counting(ClientApp):
        def __call__(self, message, context):
            if message.metadata.message_type != "train":
                return app(message, context)
            counts = context.state.config_records.setdefault("counts", ConfigRecord({"calls": 0}))
            counts["calls"] += 1
            calls.append((context.node_config["partition-id"], counts["calls"]))
            return app(message, context)

    calls = []
    sent_by_each(MESSAGE, attacked(Counting(), "alie", [0, 1]), rounds=3)
    assert [count for node, count in calls if node == 1] == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("attack", [name for name, kind in ATTACKS.items() if not kind.defines("on_batch", "train")])
def test_every_attack_on_updates_can_be_rehearsed_against_a_rule(api, attack):
    app = attacked(api.app(descend), attack, [0, 1], knowledge="omniscient", rule="trimmed-mean")
    strategy = protect(api.make("FedAvg", START, fraction_evaluate=0.0), "trimmed-mean", f=2)
    arrays, _ = api.run(strategy, grid := Nodes(app), START, 6)
    assert not grid.errors and bool(strategy.outcome.dropped) == (attack == "absent") and gap(arrays, TRUTH) < 0.15


def test_a_lone_client_object_attacks():
    class Own(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 2], 9, {"loss": 1.0}

    result = attacked(Own(), "sign-flip").to_client().fit(FitIns(ndarrays_to_parameters([np.ones(2)]), {}))
    assert OLDER.values(result.parameters)["0"].tolist() == [-1, -1]
    assert (result.num_examples, result.metrics) == (9, {"loss": 1.0})
    for arguments, reason in [(("alie",), "cannot see"), (("noise", [0, 1]), "is one node")]:
        with pytest.raises(InputError, match=reason):
            attacked(Own(), *arguments)
    with pytest.raises(InputError, match="expected a ClientApp"):
        attacked(Own, "noise")
