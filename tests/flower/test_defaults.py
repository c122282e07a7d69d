"""What a protected app gets when it sets no f, quorum, seed, buffers or first model."""

import logging

import numpy as np
import pytest
import safetensors.torch
import torch
from flwr.app import ConfigRecord, MetricRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import DefaultWorkflow
from plain_flower import APIS, START, TRUTH, Nodes, descend, gap, record
from torch import nn

from hedgerow import InputError, make_rule, protect
from hedgerow.flower.metrics import median_of
from hedgerow.flower.running_statistics import running_statistics
from hedgerow.strategies import Aggregate, DnC, Krum, Median, RobustStrategy, Rule, Step

MESSAGE, OLDER = APIS.values()


@pytest.fixture(params=["message", "older", "named"])
def entrance(request):
    """An API, and what makes a defended strategy for it."""
    if request.param == "named":
        return MESSAGE, lambda rule, start=START, **options: RobustStrategy(rule, wait_seconds=0, **options)
    api = APIS[request.param]
    return api, lambda rule, start=START, **options: protect(api.make("FedAvg", start), rule, **options)


def hostile_first(node, arrays):
    return {key: array if node else array + 1e6 for key, array in descend(node, arrays).items()}


def failing_after(calls, failing, respond):
    """`respond`, until so many calls have been made. Then these nodes fail."""
    made = []

    def call(node, arrays):
        made.append(node)
        return 1 / 0 if node in failing and len(made) > calls else respond(node, arrays)

    return call


@pytest.mark.parametrize(
    ("rule", "nodes", "f"),
    [("median", 3, 1), ("trimmed-mean", 7, 2), ("krum", 7, 1), ("nnm+geomed", 10, 3), ("median:f=1", 10, 1)],
)
def test_f_follows_the_number_of_nodes(entrance, caplog, rule, nodes, f):
    api, defended = entrance
    caplog.set_level(logging.INFO, "flwr")
    arrays, _ = api.run(strategy := defended(rule), Nodes(api.app(hostile_first), nodes), START, 6)
    assert gap(arrays, TRUTH) < 0.1 and {part.f for part in strategy.rule.parts} == {f}
    assert caplog.text.count(f"Chose f = {f} for {nodes}") == ("f=" not in rule)


@pytest.mark.parametrize("make", [Krum, lambda: protect(MESSAGE.strategies.FedAvg(), make_rule("median"))])
def test_so_does_that_of_a_named_strategy_or_a_made_rule(make):
    MESSAGE.run(strategy := make(), Nodes(MESSAGE.app(descend), 9), START)
    assert strategy.rule.f == 2


def test_two_nodes_are_told_that_they_have_no_defence(entrance, caplog):
    api, defended = entrance
    assert gap(api.run(defended("median"), Nodes(api.app(descend), 2), START, 6)[0], TRUTH) < 0.1
    assert [r.levelname for r in caplog.records if "has no defence" in r.getMessage()] == ["WARNING"]


@pytest.mark.parametrize(
    ("rule", "nodes", "failing"), [("median", 3, [1]), ("geomed", 7, [1, 2, 3]), ("mean", 6, [1, 2, 3])]
)
def test_a_round_with_too_few_replies_changes_nothing(entrance, rule, nodes, failing):
    api, defended = entrance
    expected, _ = api.run(defended(rule), Nodes(api.app(hostile_first), nodes), START)
    app = api.app(failing_after(nodes, failing, hostile_first))
    arrays, _ = api.run(strategy := defended(rule), Nodes(app, nodes), START, 2)
    assert gap(arrays, expected) <= 1e-6 * gap(expected, START) and "quorum" in strategy.outcome.skipped


@pytest.mark.parametrize(("rule", "nodes", "failing"), [("median", 3, [1]), ("mean", 6, [1, 2, 3])])
def test_an_evaluation_with_too_few_replies_has_no_score(entrance, rule, nodes, failing):
    api, defended = entrance
    app = api.app(descend, failing_after(nodes, failing, lambda node, _: (1, {"loss": 1.0})))
    assert api.run(defended(rule), Nodes(app, nodes), START)[1] is None


def test_nodes_that_leave_do_not_lower_f_even_across_a_restart():
    first, second = (protect(MESSAGE.strategies.FedAvg(), "median") for _ in range(2))
    MESSAGE.run(first, Nodes(MESSAGE.app(hostile_first), 3), START)
    second.restore(first.state())
    for strategy in (first, second):
        with pytest.raises(InputError, match="fewer than the quorum of 3"):
            MESSAGE.run(strategy, Nodes(MESSAGE.app(hostile_first), 2), START)


def test_a_first_round_that_samples_two_of_many_does_not_let_one_of_them_in():
    class Late(Nodes):
        looks = 0

        def get_node_ids(self):
            self.looks += 1
            return super().get_node_ids() if self.looks > 2 else [0, 1]

    strategy = protect(MESSAGE.strategies.FedAvg(), "median")
    assert gap(MESSAGE.run(strategy, Late(MESSAGE.app(hostile_first)), START, 7)[0], TRUTH) < 0.1
    assert strategy.rule.f == 2


def test_a_small_evaluation_has_its_own_f():
    strategy = protect(MESSAGE.strategies.FedAvg(fraction_evaluate=0.2), "median")
    assert MESSAGE.run(strategy, Nodes(MESSAGE.app(descend, lambda *_: (1, {"loss": 2.0})), 20), START)[1] == 2


@pytest.mark.parametrize(
    ("nodes", "train", "cause"),
    [(4, descend, "Connect and sample more nodes"), (7, lambda node, arrays: 1 / 0, "0 usable replies")],
)
def test_a_run_that_trained_nothing_fails(entrance, nodes, train, cause):
    api, defended = entrance
    with pytest.raises(InputError, match=f"no round changed the model.*{cause}"):
        api.run(defended("recommended", f=2), Nodes(api.app(train), nodes), START, 3)


def test_so_does_one_under_flowers_workflow(monkeypatch):
    grid = Nodes(OLDER.app(descend), 4)
    strategy = protect(OLDER.make("FedAvg", START, fraction_evaluate=0.0), "median", f=2)
    context = LegacyContext(grid.contexts[0], ServerConfig(2), strategy)
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, 0))
    # The thread that looks for nodes needs a whole Grid.
    idle = type("Idle", (), dict.fromkeys(["wait", "set", "join"], lambda self: None))()
    monkeypatch.setattr(
        "flwr.server.workflow.default_workflows.start_update_client_manager_thread", lambda *_: (idle, idle, idle)
    )
    with pytest.raises(InputError, match="no round changed the model"):
        DefaultWorkflow()(grid, context)


def test_a_run_that_only_evaluates_does_not():
    strategy = protect(MESSAGE.strategies.FedAvg(fraction_train=0.0, min_train_nodes=0), "median")
    assert MESSAGE.run(strategy, Nodes(MESSAGE.app(descend)), START)[1] == 3


@pytest.mark.parametrize("f", [None, 2])
@pytest.mark.parametrize(("nodes", "size"), [([3], 1e-6), ([0, 1], 1), ([0, 1], 1e3)])
def test_a_minority_neither_moves_an_array_nor_ends_the_run_and_is_named(entrance, caplog, f, nodes, size):
    api, defended = entrance
    app = api.app(lambda node, arrays: {"0": arrays["0"] + 1, "1": arrays["1"] + np.float32(size * (node in nodes))})
    arrays, _ = api.run(strategy := defended("geomed", f=f), Nodes(app), START, rounds=2)
    assert not arrays["1"].any() and arrays["0"] == pytest.approx(2)
    assert {key: list(map(int, own)) for key, own in strategy.outcome.overruled.items()} == {"1": nodes}
    assert "round 2: array '1' stays as it was" in caplog.text and f"give f={len(nodes) - 1}" in caplog.text


def test_the_f_that_the_warning_offers_lets_an_honest_minority_train_an_array(entrance):
    api, defended = entrance
    app = api.app(lambda node, arrays: {"0": arrays["0"] + 1, "1": arrays["1"] + np.float32(node < 2)})
    strategy = defended("centered-clipping:tau=10", f=1)
    assert api.run(strategy, Nodes(app), START)[0]["1"] == pytest.approx(2 / 7) and not strategy.outcome.overruled


def test_a_rule_sees_the_model_and_its_version_in_the_matrixs_columns(entrance):
    seen = []

    class Watching(Rule):
        def take_step(self, updates, context, state):
            seen.append((context.model.tolist(), context.model[context.layers["1"]].tolist(), list(context.versions)))
            return Step(updates[0], np.eye(len(updates))[0], state, {context.ids[2]: "it looks odd"})

    api, defended = entrance
    # The count comes first, but is no column of the rule's.
    start = {"0": np.array(7), "1": np.float32([1, 2]), "2": np.float32([[3], [4]])}
    app = api.app(lambda node, arrays: {key: array + 1 for key, array in arrays.items()})
    api.run(strategy := defended(Watching(f=1), start), Nodes(app), start, rounds=2)
    assert seen == [([1, 2, 3, 4], [1, 2], [1] * 7), ([2, 3, 4, 5], [2, 3], [2] * 7)]
    assert {int(node): reason for node, reason in strategy.outcome.reasons.items()} == {2: "it looks odd"}


def test_a_rule_keeps_its_memory_when_the_chosen_f_rises():
    class Counting(Rule):
        def __post_init__(self):
            self.rounds, self.trimmed = 0, 2 * (self.f or 0)

        def reduce(self, updates):
            self.rounds += 1
            return Aggregate.mean_of(updates, np.ones(len(updates)))

    strategy = protect(MESSAGE.strategies.FedAvg(), Counting())
    for nodes in (4, 10):
        MESSAGE.run(strategy, Nodes(MESSAGE.app(descend), nodes), START, rounds=2)
    assert (strategy.rule.f, strategy.rule.trimmed, strategy.rule.rounds) == (3, 6, 4)


def test_the_apps_own_metrics_function_is_kept_and_its_object_unchanged():
    def largest(contents, key):
        return MetricRecord({"loss": max(content["metrics"]["loss"] for content in contents)})

    app = MESSAGE.app(descend, lambda node, _: (1, {"loss": float(node**2)}))
    strategy = protect(plain := MESSAGE.strategies.FedAvg(), "median")
    assert [MESSAGE.run(s, Nodes(app), START)[1] for s in (strategy, plain)] == [9, pytest.approx(13)]
    strategy.evaluate_metrics_aggr_fn = largest
    for own in (strategy, Median(evaluate_metrics_aggr_fn=largest)):
        assert MESSAGE.run(own, Nodes(app), START)[1] == 36


def test_an_older_override_sees_each_loss_and_gets_their_median():
    class Watching(OLDER.strategies.FedAvg):
        def aggregate_evaluate(self, server_round, results, failures):
            self.losses = sorted(result.loss for _, result in results)
            self.result = super().aggregate_evaluate(server_round, results, failures)
            return self.result

    strategy = protect(OLDER.make(Watching, START, evaluate_metrics_aggregation_fn=median_of), "median")
    OLDER.run(strategy, Nodes(OLDER.app(descend, lambda node, _: (1, {"loss": node**2.0, "name": "a"})), 3), START)
    assert strategy.losses == [0, 1, 4] and strategy.result == (1, {"loss": 1})


@pytest.mark.parametrize("make", [Median, lambda: protect(MESSAGE.strategies.FedAvg(), "median")])
def test_requests_expire_with_their_round(make):
    class Timing(Nodes):
        def send_and_receive(self, messages, timeout=None):
            lifetimes.update((message.metadata.message_type, message.metadata.ttl) for message in messages)
            return super().send_and_receive(messages)

    lifetimes = set()
    make().start(Timing(MESSAGE.app(descend)), record(START), 1, 500)
    assert lifetimes == {("train", 500), ("evaluate", 500)}


@pytest.mark.parametrize("rule", ["flame", "bucketing+median", "recommended"])
def test_the_seed_is_secret_and_a_restored_state_brings_it_back(entrance, caplog, rule):
    api, defended = entrance
    caplog.set_level(logging.INFO, "flwr")
    app = api.app(descend)
    halfway, _ = api.run(first := defended(rule), Nodes(app), START, 2)
    saved = safetensors.torch.save(first.state())
    seed, second = first.rule.parts[0].key, defended(rule, halfway)
    assert second.rule.parts[0].key != seed > 2**64 and str(seed % 2**32) not in caplog.text + repr(first)
    second.restore(safetensors.torch.load(saved))
    first.initial_parameters = getattr(second, "initial_parameters", None)
    assert gap(*(api.run(strategy, Nodes(app), halfway, 2)[0] for strategy in (first, second))) == 0
    assert second.rule.parts[0].key == seed


def test_a_seed_that_was_given_is_used():
    def seed_of(rule, **options):
        return protect(MESSAGE.strategies.FedAvg(), rule, **options).rule.key

    assert [seed_of("flame", seed=0), seed_of("flame:seed=0"), seed_of(make_rule("flame", seed=4))] == [0, 0, 4]
    assert DnC(seed=0).rule.key == 0 != DnC().rule.key and seed_of(make_rule("flame")) != 0


def test_who_is_sampled_says_nothing_of_the_seed():
    requests = [
        DnC(fraction_train=0.2).configure_train(1, record(START), ConfigRecord(), Nodes(None, 50)) for _ in "ab"
    ]
    assert len({tuple(request.metadata.dst_node_id for request in each) for each in requests}) == 1


def test_a_state_that_lacks_a_plugins_memory_is_refused():
    class Counting(Rule):
        counts: bool

        def reduce(self, updates):
            if self.counts:
                self.calls = getattr(self, "calls", 0) + 1
            return Aggregate.mean_of(updates, np.ones(len(updates)))

    plain, counting = (protect(MESSAGE.strategies.FedAvg(), Counting(counts=counts)) for counts in (False, True))
    for strategy in (plain, counting):
        MESSAGE.run(strategy, Nodes(MESSAGE.app(descend)), START)
    plain.restore(plain.state())
    with pytest.raises(InputError, match="kept a memory in its attributes"):
        counting.restore(counting.state())


def as_list(model):
    return {str(place): tensor.numpy() for place, tensor in enumerate(model.state_dict().values())}


@pytest.mark.parametrize("counters", [True, False])
@pytest.mark.parametrize("trained", [True, False])
def test_batch_norms_are_found_in_a_bare_list(counters, trained):
    torch.manual_seed(0)
    norms = [nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8, affine=not counters)]
    others = [nn.TransformerEncoderLayer(8, 2, 8), nn.LayerNorm(8), *(nn.RMSNorm(8) for _ in range(4))]
    model = nn.Sequential(nn.Linear(8, 8), *norms, *others)
    for _ in range(3 * trained):
        model(torch.randn(32, 8)).mul(torch.randn(32, 8)).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    named = {key: t.numpy() for key, t in model.state_dict().items() if counters or "tracked" not in key}
    arrays = {str(place): array for place, array in enumerate(named.values())}
    found = running_statistics(arrays, {key: array.dtype for key, array in arrays.items()})
    assert found == [str(place) for place, key in enumerate(named) if "running" in key]


def test_statistics_do_not_go_through_the_rule_on_the_older_api():
    start = as_list(nn.BatchNorm1d(3))
    app = OLDER.app(lambda node, arrays: {k: a + (100 + node if k in "23" else 0.1) for k, a in arrays.items()})
    arrays, _ = OLDER.run(protect(OLDER.make("FedAvg", start), "centered-clipping:tau=1"), Nodes(app), start)
    assert arrays["3"].tolist() == [104] * 3 and arrays["1"] == pytest.approx(0.1)


def first_model(held, rule="median"):
    """The model that the older server starts from, when each node offers `held(node)`."""

    class Holder(NumPyClient):
        def __init__(self, node):
            self.node = node

        def get_parameters(self, config):
            return held(self.node)

    app = ClientApp(client_fn=lambda context: Holder(context.node_config["partition-id"]).to_client())
    return OLDER.run(protect(OLDER.strategies.FedAvg(), rule), Nodes(app), None, 0)[0]


@pytest.mark.parametrize("lie", [[np.full((4, 2), np.nan), np.zeros(2)], [np.ones(3)], [TRUTH["0"] * 1e9, TRUTH["1"]]])
def test_the_first_model_is_the_one_that_most_nodes_hold(lie):
    assert gap(first_model(lambda node: lie if node < 2 else list(TRUTH.values())), TRUTH) == 0


@pytest.mark.parametrize("scale", [0, 1, 1e9])
def test_random_first_models_keep_their_spread(scale):
    arrays = first_model(lambda node: [np.random.default_rng(node).normal(size=5000) * (scale if node < 2 else 1)])
    assert arrays["0"].std() == pytest.approx(1, abs=0.03) and np.abs(arrays["0"]).max() < 10


def test_a_first_model_from_too_few_nodes_is_refused():
    with pytest.raises(InputError, match=r"needs 5 usable replies, and 7 nodes gave 2.*initial_parameters"):
        first_model(lambda node: [np.ones(2)] if node < 2 else 1 / 0)
