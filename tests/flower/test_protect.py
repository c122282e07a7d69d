"""`protect` around Flower's strategies, and apps' subclasses of them, in both APIs."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
from flwr.app import MetricRecord
from flwr.common import Code, FitRes, Status
from plain_flower import APIS, START, TRUTH, Nodes, descend, gap, record

import hedgerow
from hedgerow import InputError, protect
from hedgerow.strategies import RULES, Krum, TrimmedMean

OPTIONS = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.5, "server_learning_rate": 0.8},
    "FedProx": {"proximal_mu": 0.1},
    "FedAdam": {},
    "FedYogi": {"eta": 0.1, "beta_1": 0.5},
    "FedAdagrad": {"eta": 0.3},
    "FaultTolerantFedAvg": {},
}
MESSAGE, OLDER = APIS.values()


def spoilt(value):
    """Nodes 0 and 1 send this in place of every weight."""
    return lambda node, arrays: {k: np.full_like(a, value) if node < 2 else a for k, a in descend(node, arrays).items()}


def median_step(nodes, start=START):
    return {key: np.median([descend(node, start)[key] for node in nodes], axis=0) for key in start}


@pytest.mark.parametrize("name", OPTIONS)
def test_with_the_mean_it_is_the_strategy_itself(api, needs, name):
    plain, inner = (api.make(needs(name), START, **OPTIONS[name]) for _ in range(2))
    expected, expected_loss = api.run(plain, Nodes(api.app(descend)), START, 5)
    arrays, loss = api.run(protected := protect(inner, "mean"), Nodes(api.app(descend)), START, 5)
    assert gap(arrays, expected) < 1e-6 and gap(arrays, START) > 0.3 and loss == pytest.approx(expected_loss)
    assert isinstance(protected, type(plain)) and type(inner) is type(plain)


@pytest.mark.parametrize("name", ["FedAdam", "FedAdagrad"])
def test_an_optimiser_that_magnifies_rounding_still_matches(api, name, monkeypatch):
    # Half of the weights never move, as those of a blank pixel do. Flower's older server sums in any order.
    monkeypatch.setattr(
        "concurrent.futures.wait", lambda fs, timeout: (sorted(fs, key=lambda f: f.result()[0].cid), ())
    )
    start = {"0": np.random.default_rng(0).normal(size=(2, 50)).astype(np.float32)}
    app = api.app(lambda node, arrays: {"0": (arrays["0"] + [[0], [0.01 * node]]).astype(np.float32)})
    plain, inner = (api.make(name, start, tau=1e-9) for _ in range(2))
    assert gap(*(api.run(strategy, Nodes(app), start, 5)[0] for strategy in (plain, protect(inner, "mean")))) == 0


@pytest.mark.parametrize("name", ["FedAvg", "FedAvgM"])
@pytest.mark.parametrize(("weighted", "weights"), [(False, [1] * 7), (True, [1, 1, 1, 1, 1, 1, 5])])
def test_a_claimed_count_is_ignored_or_capped(api, needs, name, weighted, weights):
    strategy = protect(
        api.make(needs(name), START, **({"server_momentum": 0.5} if "M" in name else {})), "mean", weighted=weighted
    )
    arrays, _ = api.run(strategy, Nodes(api.app(descend, lambda node, _: (10**9 if node == 6 else 1, {}))), START)
    assert (
        gap(arrays, {key: np.average([descend(k, START)[key] for k in range(7)], 0, weights) for key in START}) < 1e-6
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [1e30, np.nan])
@pytest.mark.parametrize("name", OPTIONS)
def test_with_the_median_it_learns_where_the_strategy_does_not(api, needs, name, value):
    plain, inner = (api.make(needs(name), START, **OPTIONS[name]) for _ in range(2))
    assert not gap(api.run(plain, Nodes(api.app(spoilt(value))), START, 15)[0], TRUTH) < 1
    assert gap(api.run(protect(inner, "median"), Nodes(api.app(spoilt(value))), START, 15)[0], TRUTH) < 0.4


def test_every_built_in_strategy_is_covered_or_refused_with_a_reason(api):
    elsewhere = ("Strategy", "Result", "FedOpt", "FedAvgAndroid", "DifferentialPrivacy", "DPFedAvg")
    others = [name for name in api.strategies.__all__ if name not in OPTIONS and not name.startswith(elsewhere)]
    for name in others:
        with pytest.raises(InputError, match=f"{name} cannot be protected: it "):
            protect(object.__new__(getattr(api.strategies, name)), "median")
    assert others or api is MESSAGE


@pytest.mark.parametrize("rule", [*RULES, "momentum+arc+nnm+geomed"])
def test_every_rule_moves_the_model_towards_the_truth(api, rule):
    def own_update(arrays):
        trained = descend(99, api.values(arrays))
        return record(trained) if api is MESSAGE else list(trained.values())

    data = {"server_update": own_update, "server_loss": lambda arrays: gap(api.values(arrays), TRUTH)}
    strategy = protect(api.make("FedAvg", START, fraction_evaluate=0.0), rule, f=1, **data)
    assert gap(api.run(strategy, Nodes(api.app(descend)), START, 4)[0], TRUTH) < 0.7


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda arrays: arrays | {"1": np.zeros(3, np.float32)}, "has shape (3,)"),
        (lambda arrays: {"0": arrays["0"]}, "'1' is missing"),
        (lambda arrays: arrays | {"2": arrays["1"]}, "not in the model"),
        (lambda arrays: arrays | {"1": np.array(["a", "b"])}, "not numbers"),
        (lambda arrays: arrays | {"1": arrays["1"] * 1j}, "dtype complex"),
        (lambda arrays: arrays | {"1": np.float64([1e300, 0])}, "not finite"),
        (lambda arrays: arrays | {"1": arrays["1"] + np.inf}, "not finite"),
    ],
)
@pytest.mark.parametrize("overridden", [False, True])
def test_it_shows_whom_it_trusted_and_dropped(api, fault, reason, overridden):
    kind = watching(api, api.strategies.FedAvg, []) if overridden else "FedAvg"
    strategy = protect(api.make(kind, START), "median")
    app = api.app(lambda node, arrays: descend(node, arrays) if node else fault(descend(node, arrays)))
    assert gap(api.run(strategy, Nodes(app), START)[0], median_step(range(1, 7))) < 1e-6
    ((node, given),) = strategy.outcome.dropped.items()
    assert int(node) == 0 and reason in given
    assert list(map(int, strategy.outcome.trust)) == [1, 2, 3, 4, 5, 6]
    assert sum(strategy.outcome.trust.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    "odd", [(10, {}), (10, {"loss": 1.0, "more": 2.0}), (10, {"loss": float("nan")}), (0, {"loss": 9.0}), (-60, {})]
)
def test_one_nodes_odd_metrics_do_not_end_the_run(api, odd):
    def total(reports):
        return {"loss": sum(count * metrics["loss"] for count, metrics in reports) / sum(count for count, _ in reports)}

    callbacks = {"fit_metrics_aggregation_fn": total, "evaluate_metrics_aggregation_fn": total} if api is OLDER else {}
    app = api.app(descend, lambda node, arrays: (10, {"loss": 1.0}) if node else odd)
    arrays, loss = api.run(protect(api.make("FedAvg", START, **callbacks), "median"), Nodes(app), START, 6)
    assert gap(arrays, TRUTH) < 0.1 and loss == pytest.approx(1)


def watching(api, parent, seen):
    """A subclass that keeps each round's replies and model, as one that saves checkpoints does."""

    class Watching(parent):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            seen.append(([api.values(reply.content["arrays"]) for reply in replies], api.values(arrays)))
            self.last_round = server_round
            return arrays, metrics

        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            seen.append(([api.values(result.parameters) for _, result in results], api.values(parameters)))
            self.last_round = server_round
            return parameters, metrics

    return Watching


@pytest.mark.parametrize("name", ["FedAvg", "FedAdam", "FedAvgM"])
def test_an_override_sees_each_sound_reply_and_the_robust_model(api, needs, name):
    inner = api.make(watching(api, needs(name), seen := []), START, **OPTIONS[name])
    arrays, _ = api.run(protect(inner, "median"), Nodes(api.app(spoilt(np.nan))), START, 2)
    assert sorted(reply["1"][0] for reply in seen[0][0]) == sorted(descend(k, START)["1"][0] for k in range(2, 7))
    assert gap(seen[1][1], arrays) == 0 and inner.last_round == 2


def test_an_override_may_choose_the_replies(api):
    class Choosy(api.strategies.FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies[4:])

        def aggregate_fit(self, server_round, results, failures):
            return super().aggregate_fit(server_round, [pair for pair in results if int(pair[0].cid) > 3], failures)

    arrays, _ = api.run(protect(api.make(Choosy, START), "median", f=1), Nodes(api.app(descend)), START)
    assert gap(arrays, median_step([4, 5, 6])) < 1e-6


def test_a_subclass_that_takes_its_own_average_is_defended(api):
    class Own(api.strategies.FedAvg):
        def aggregate_train(self, server_round, replies):
            models = [api.values(reply.content["arrays"]) for reply in replies]
            return record({key: np.mean([model[key] for model in models], axis=0) for key in START}), None

        def aggregate_fit(self, server_round, results, failures):
            return api.strategies.FedAvg.aggregate_fit(self, server_round, results, failures)

    assert gap(api.run(protect(api.make(Own, START), "median"), Nodes(api.app(spoilt(1e6))), START, 6)[0], TRUTH) < 0.1


def test_a_subclass_that_goes_round_the_rule_is_stopped(api):
    class Bypassing(api.strategies.FedAvg):
        def aggregate_train(self, server_round, replies):
            return (replies[0].content["arrays"], None) if replies else super().aggregate_train(server_round, replies)

        def aggregate_fit(self, server_round, results, failures):
            return (results[0][1].parameters, {}) if results else super().aggregate_fit(server_round, results, failures)

    with pytest.raises(InputError, match="bypassed"):
        api.run(protect(api.make(Bypassing, START), "median"), Nodes(api.app(descend)), START)


def test_an_overridden_start_and_the_apps_own_names_are_kept():
    class Own(MESSAGE.strategies.FedAvg):
        state = "mine"

        def start(self, **arguments):
            return super().start(**arguments | {"num_rounds": 6})

    strategy = protect(Own(), "median")
    assert gap(MESSAGE.run(strategy, Nodes(MESSAGE.app(spoilt(1e6))), START)[0], TRUTH) < 0.1
    assert strategy.state == "mine" and int(strategy.protection.saved()["round"]) == 6


def test_sampling_and_callbacks_are_the_strategys_own():
    def count(contents, key):
        return MetricRecord({"nodes": len(contents), "total": sum(content["metrics"][key] for content in contents)})

    strategy = protect(MESSAGE.strategies.FedAvg(fraction_train=0.5, train_metrics_aggr_fn=count), "median")
    result = strategy.start(Nodes(MESSAGE.app(descend), 10), record(START), 1)
    assert dict(result.train_metrics_clientapp[1]) == {"nodes": 5, "total": 50}


def test_a_round_that_the_strategy_refuses_leaves_the_rule_as_it_was():
    app = OLDER.app(lambda node, arrays: descend(node, arrays) if node else 1 / 0)
    strategy = protect(OLDER.make("FedAvg", START, accept_failures=False), "momentum+median")
    with pytest.raises(InputError, match="no round changed the model"):
        OLDER.run(strategy, Nodes(app), START)
    assert "refused" in strategy.outcome.skipped and not any(v.numel() for v in strategy.rule.state().values())


def test_too_few_replies_in_the_first_round_do_not_stop_an_optimiser(api, needs):
    calls = []

    def train(node, arrays):
        calls.append(node)
        return descend(node, arrays) if len(calls) > 7 else spoilt(np.nan)(node, arrays)

    strategy = protect(api.make(needs("FedAvgM"), START, server_momentum=0.5), "median", quorum=7)
    assert gap(api.run(strategy, Nodes(api.app(train)), START, 2)[0], median_step(range(7))) < 1e-6


@pytest.mark.parametrize("rule", ["momentum+median", "recommended", "centered-clipping:tau=0.1"])
@pytest.mark.parametrize("name", ["FedAvg", "FedAvgM", "FedAdam", "FedYogi"])
def test_a_restored_strategy_goes_on_as_if_never_stopped(api, needs, name, rule):
    def fresh(start):
        return protect(api.make(needs(name), start, fraction_evaluate=0.0, **OPTIONS[name]), rule, f=2, seed=1)

    app = api.app(spoilt(5))
    whole, _ = api.run(fresh(START), Nodes(app), START, 5)
    halfway, _ = api.run(first := fresh(START), Nodes(app), START, 3)
    safetensors.torch.save_file(first.state(), "state.safetensors")
    (second := fresh(halfway)).restore(safetensors.torch.load_file("state.safetensors"))
    assert gap(api.run(second, Nodes(app), halfway, 2)[0], whole) == 0
    assert gap(api.run(fresh(halfway), Nodes(app), halfway, 2)[0], whole) > 1e-4


def test_another_strategys_state_is_refused(api):
    api.run(adam := protect(api.make("FedAdam", START), "median"), Nodes(api.app(descend)), START)
    for other, state, reason in [("geomed", adam.state(), "rule median"), ("median", adam.state(), "optimiser")]:
        with pytest.raises(InputError, match=reason):
            protect(api.make("FedAvg", START), other).restore(state)
    with pytest.raises(InputError, match="not the state"):
        adam.restore({})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_copy_is_protected_and_has_its_own_state(api, duplicate):
    twin = duplicate(first := protect(api.make("FedAvg", START), "median"))
    assert gap(api.run(twin, Nodes(api.app(spoilt(1e6))), START, 6)[0], TRUTH) < 0.1
    assert twin.outcome.trust and not first.outcome.trust


def test_android_clients_send_bare_floats():
    class Proxy:
        def __init__(self, cid):
            self.cid = cid

    strategy = protect(OLDER.strategies.FedAvgAndroid(), "median")
    sent = [strategy.ndarrays_to_parameters([np.float32([value, -value])]) for value in (1, 2, 1e9, 7)]
    sent[3].tensors[0] = b"odd"
    results = [(Proxy(f"ipv4:{k}"), FitRes(Status(Code.OK, ""), p, 5, {})) for k, p in enumerate(sent)]
    parameters, _ = strategy.aggregate_fit(1, results, [])
    assert parameters.tensors == [np.float32([2, -2]).tobytes()] and list(strategy.outcome.dropped) == ["ipv4:3"]


def test_an_optimiser_takes_masks_and_counters():
    start = START | {"mask": np.array([True, False]), "count": np.uint8([3])}
    app = MESSAGE.app(lambda node, arrays: start | descend(node, arrays))
    arrays, _ = MESSAGE.run(protect(MESSAGE.strategies.FedAdam(), "median"), Nodes(app), start, 2)
    assert arrays["mask"].tolist() == [1, 0] and arrays["count"] == 3


def test_a_counter_stays_out_of_the_rule_once_an_optimiser_has_made_it_a_fraction():
    start = START | {"count": np.array([0])}
    app = MESSAGE.app(lambda node, arrays: descend(node, arrays) | {"count": arrays["count"] + 1})
    arrays, _ = MESSAGE.run(protect(MESSAGE.strategies.FedAdam()), Nodes(app), start, 3)
    assert arrays["count"].dtype.kind == "f" and arrays["count"] > 0


def test_mistakes_are_named(api):
    fedavg, patched = api.strategies.FedAvg, api.strategies.FedAvg()
    setattr(patched, api.aggregate, lambda *arguments: None)
    for arguments, reason in [
        ((fedavg, "median"), "not a class"),
        (("median", fedavg()), "strategy first"),
        ((fedavg(), "medain"), "did you mean 'median'"),
        ((fedavg(), "fltrust"), "server_update"),
        ((fedavg(), "validated", 1), "server_update"),
        ((fedavg(), Krum(f=1)), "a rule is a spec"),
        ((fedavg(), hedgerow.make_rule("krum", f=1), 2), "already made"),
        ((protect(fedavg(), "mean"), "median"), "has a rule already"),
        ((Krum(f=1), "median"), "has a rule already"),
        ((patched, "median"), "set on the object"),
    ]:
        with pytest.raises(InputError, match=reason):
            protect(*arguments)


@pytest.mark.parametrize("order", [1, -1])
def test_mixing_by_inheritance_is_refused(api, order):
    with pytest.raises(InputError, match=r"hedgerow.protect\(FedAdam"):
        type("Mixed", (api.strategies.FedAdam, TrimmedMean)[::order], {})


def test_a_named_strategy_in_an_older_app_says_what_to_write():
    with pytest.raises(InputError, match=r"hedgerow.protect\(FedAvg"):
        OLDER.run(TrimmedMean(f=2), Nodes(OLDER.app(descend)), START)
