"""Clipping and noise on the clients, their accounting, and Flower's wrappers that would be false around a rule."""

import os
import sys
import traceback
from contextlib import suppress

import numpy as np
import pytest
import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import SecAggPlusWorkflow
from plain_flower import APIS, START, TRUTH, Nodes, descend, gap, record
from scipy import optimize, stats

import hedgerow
from hedgerow import InputError, private, protect
from hedgerow.aggregation.privacy import Privacy
from hedgerow.common.secrecy import WITHHELD
from hedgerow.flower.messages import new_message
from hedgerow.strategies import Mean, Median

MESSAGE, OLDER = APIS.values()
WRAPPERS = [
    f"DifferentialPrivacy{side}Side{kind}Clipping" for side in ("Server", "Client") for kind in ("Fixed", "Adaptive")
]


@pytest.fixture(autouse=True)
def _repeatable_entropy(request, monkeypatch):
    if "entropy" not in request.node.name:
        monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)


def exact_epsilon(distance, delta):
    """Of telling apart two unit Gaussians this far from each other (Balle and Wang, 2018, theorem 8)."""

    def excess(e):
        tails = stats.norm.cdf(distance / 2 - e / distance), stats.norm.logcdf(-distance / 2 - e / distance)
        return tails[0] - np.exp(e + tails[1]) - delta

    return optimize.brentq(excess, 0, 1e5)


@pytest.mark.parametrize(("noise", "rounds", "delta"), [(20, 10, 1e-5), (1, 100, 1e-5), (4, 1, 1e-8), (500, 3, 1e-6)])
def test_epsilon_is_never_below_the_exact_one_and_is_near_it(noise, rounds, delta):
    pytest.importorskip("opacus")
    exact = exact_epsilon(2 * rounds**0.5 / noise, delta)
    assert exact <= hedgerow.epsilon(noise, rounds, delta) <= 1.2 * exact


@pytest.mark.parametrize(("value", "kept"), [(0.001, 0.001), (50, 0.02), (1e37, 0.02), (np.nan, 0), (np.inf, 0)])
def test_an_update_is_clipped_and_its_noise_is_gaussian(value, kept):
    Privacy(clip=2, noise=1e-4).on_update(update := torch.full((10_000,), float(value)))
    assert stats.kstest(update.double().numpy(), "norm", args=(kept, 2e-4)).pvalue > 0.01


def test_the_noise_is_the_systems_entropy_and_no_seed_repeats_it():
    draws = torch.zeros(2, 100)
    for row in draws:
        torch.manual_seed(0)
        np.random.seed(0)
        Privacy(clip=1, noise=1).on_update(row)
    assert (draws[0] != draws[1]).all()


def test_a_private_client_sends_a_clipped_noisy_update_and_nothing_else(api):
    start, seen = {"0": np.ones(3000, np.float32), "1": np.ones(1000), "2": np.array(5)}, []

    def keep(reports, key=None):
        seen.extend(reports)
        return {}

    app = api.app(lambda node, arrays: {k: a + 7 for k, a in arrays.items()}, lambda *_: (123, {"loss": 0.5}))
    callback = {"train_metrics_aggr_fn" if api is MESSAGE else "fit_metrics_aggregation_fn": keep}
    strategy = protect(api.make("FedAvg", start, **callback), "mean")
    arrays, loss = api.run(strategy, grid := Nodes(private(app, clip=2, noise=0.01), 4), start)
    change = np.concatenate([arrays["0"], arrays["1"]]) - 1
    assert stats.kstest(change, "norm", args=(2 / 4000**0.5, 0.02 / 4**0.5)).pvalue > 0.01
    assert arrays["2"] == 5 and arrays["0"].dtype == np.float32
    assert [dict(each["metrics"]) if api is MESSAGE else each for each in seen] == [
        {"num-examples": 1} if api is MESSAGE else (1, {})
    ] * 4
    assert loss is None and "`reveal`" in grid.errors[0]


def test_a_private_app_learns_under_a_rule_and_reveals_what_it_names(api):
    app = hedgerow.attacked(private(api.app(descend), clip=0.5, noise=0.02, reveal=["loss"]), "noise:std=99", [0, 1])
    arrays, loss = api.run(protect(api.make("FedAvg", START), "median"), Nodes(app), START, 10)
    assert gap(arrays, TRUTH) < 0.1 and loss == pytest.approx(3)


def test_the_older_apis_loss_must_be_named():
    grid = Nodes(private(OLDER.app(descend), clip=1, noise=1, reveal=["accuracy"]))
    assert OLDER.run(OLDER.make("FedAvg", START), grid, START)[1] is None and "must name it" in grid.errors[0]


def test_a_client_stops_when_its_budget_is_spent(api):
    grid = Nodes(private(api.app(descend), clip=1, noise=1, rounds=2, reveal="loss"), 3)
    api.run(protect(api.make("FedAvg", START), "mean"), grid, START, 3)
    assert len(grid.errors) == 3 and "budget of 2 rounds" in grid.errors[0]


def fit(client):
    return client.to_client().fit(FitIns(ndarrays_to_parameters(list(START.values())), {}))


def updates_from(build, tries=4):
    for sent in range(tries):
        try:
            fit(build(sent))
        except InputError as error:
            assert "privacy budget" in str(error)
            return sent
    return tries


def test_a_node_has_one_budget_whatever_the_server_calls_it_or_its_run():
    def node(config):
        client_fn = OLDER.client_fn(descend)
        own = Context(0, 0, {"partition-id": 0}, RecordDict(), {})
        return lambda k: private(lambda _: client_fn(own), clip=1, noise=1, rounds=2)(
            Context(k, k, config, RecordDict(), {"name": k})
        )

    configs = [{"partition-id": 0}, {"partition-id": 1}, {"data": "a"}, {"data": "b"}, {}]
    assert [updates_from(node(config)) for config in configs] == [2] * 5
    assert [updates_from(node(config)) for config in [*configs, {"partition-id": 0, "batch": 8}]] == [0] * 6


def test_a_lone_client_that_is_rebuilt_for_each_message_needs_a_name_and_then_keeps_count():
    def build(**name):
        return private(OLDER.client_fn(descend)(Nodes(None).contexts[0]), clip=1, noise=1, rounds=2, **name)

    with pytest.raises(InputError, match="Wrap the client_fn"):
        build()
    assert [updates_from(lambda _, name=name: build(name=name)) for name in "aba"] == [2, 2, 0]


SIMULATION = """
import hedgerow
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

app, server = hedgerow.private(ClientApp(), clip=1, noise=1, rounds=2), ServerApp()
app.train()(lambda message, context: Message(RecordDict(), reply_to=message))

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 2:
        pass
    asked = ([Message(RecordDict(), node, "train") for node in nodes] for _ in range(3))
    print("answers:", [sum(reply.has_content() for reply in grid.send_and_receive(each)) for each in asked])

run_simulation(server, app, 2, backend_config={"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 1}})
"""


@pytest.mark.slow
def test_each_simulated_node_has_a_budget_for_one_simulation(commands, flower_environment, tmp_path):
    simulation = commands.start(sys.executable, "-c", SIMULATION, env=flower_environment)
    assert simulation.wait(240) == 0 and "answers: [2, 2, 0]" in simulation.output, simulation.output
    assert not (tmp_path / "state").exists()


def leak(*_):
    raise ValueError("Ada" + " Lovelace")


def run_failing(api, grid):
    # Flower 1.21's FedAvg raises this when every node fails.
    with suppress(IndexError):
        api.run(api.make("FedAvg", START), grid, START)


def test_the_text_of_an_exception_stays_on_the_node(api, caplog):
    for app in (api.app(leak), api.app(descend, leak), ClientApp(lambda context: leak())):
        grid = Nodes(private(app, clip=1, noise=1, reveal="loss"), 2)
        run_failing(api, grid)
        assert grid.errors and all(WITHHELD in error for error in grid.errors)
    assert "Ada Lovelace" in caplog.text


@pytest.mark.parametrize("client_fn", [lambda context: leak(), OLDER.client_fn(leak)])
def test_a_client_fn_keeps_it_too_even_from_a_traceback(client_fn):
    with pytest.raises(InputError, match=WITHHELD) as raised:
        fit(private(client_fn, clip=1, noise=1)(Nodes(None).contexts[0]))
    assert "Ada Lovelace" not in "".join(traceback.format_exception(raised.value))


def test_an_error_that_an_app_returns_loses_its_text():
    app = private(ClientApp(), clip=1, noise=1)
    app.train()(lambda message, _: Message(Error(3, "Ada Lovelace"), reply_to=message))
    assert app(new_message(RecordDict(), 0, "train"), Nodes(None).contexts[0]).error.reason == WITHHELD


@pytest.mark.parametrize("code", [Code.OK, Code.FIT_NOT_IMPLEMENTED])
def test_a_status_carries_nothing_out(code):
    class Own(Client):
        def fit(self, ins):
            return FitRes(Status(code, "Ada Lovelace"), ins.parameters, 123, {"loss": 0.5})

    result = fit(private(Own(), clip=1, noise=1))
    assert (result.status, result.num_examples, result.metrics) == (Status(code, ""), 1, {})
    assert bool(result.parameters.tensors) == (code == Code.OK)


def test_an_array_whose_shape_counts_the_rows_is_not_sent(api, caplog):
    grid = Nodes(private(api.app(lambda node, arrays: arrays | {"2": np.zeros(40 + node)}), clip=1, noise=1), 2)
    run_failing(api, grid)
    assert WITHHELD in grid.errors[0] and "a shape has no noise" in caplog.text


@pytest.mark.parametrize(
    "wrap", [lambda app: private(app, clip=1e-3, noise=1e-3), lambda app: hedgerow.attacked(app, "sign-flip")]
)
def test_a_wrapper_takes_a_client_fn_of_a_cid(wrap):
    seen = []

    def client_fn(cid: str):
        seen.append(cid)
        return OLDER.client_fn(descend)(Nodes(None).contexts[int(cid)])

    OLDER.run(OLDER.make("FedAvg", START), grid := Nodes(ClientApp(wrap(client_fn)), 2), START)
    assert set(seen) == {"0", "1"} and not any("TypeError" in error for error in grid.errors)


def test_handlers_that_are_added_after_wrapping_are_called_and_altered():
    app, events = hedgerow.attacked(private(ClientApp(), clip=1, noise=1e-9), "sign-flip"), []

    @app.lifespan()
    def lifespan(context):
        events.append("entered")
        yield

    @app.train("tune")
    def train(message, context):
        return Message(RecordDict({"arrays": record({"w": [30.0, 40.0]})}), reply_to=message)

    request = new_message(RecordDict({"arrays": record({"w": [0.0, 0.0]})}), 0, "train.tune")
    reply = app(request, Nodes(None).contexts[0])
    np.testing.assert_allclose(reply.content["arrays"]["w"].numpy(), [-0.6, -0.8], atol=1e-6)
    assert events == ["entered"]


def test_a_private_client_does_not_hand_over_its_model():
    client = private(OLDER.client_fn(descend), clip=1, noise=1)(Nodes(None).contexts[0])
    with pytest.raises(hedgerow.HedgerowError, match="initial_parameters"):
        client.get_parameters(None)


@pytest.mark.parametrize("options", [{"clip": 0}, {"noise": 0}, {"noise": np.nan}, {"clip": np.inf}, {"rounds": 0}])
def test_privacy_that_is_none_is_refused(options):
    with pytest.raises(InputError):
        private(MESSAGE.app(descend), **{"clip": 1, "noise": 1} | options)


def wrapped(kind, strategy, noise=0.1, clip=1.0):
    return kind(strategy, noise, 7) if "Adaptive" in kind.__name__ else kind(strategy, noise, clip, 7)


@pytest.mark.parametrize("name", WRAPPERS)
def test_flowers_noise_around_a_robust_rule_is_refused_before_any_training(api, needs, name):
    kind, grid = needs(name), Nodes(None)
    with pytest.raises(InputError, match=r"scales its noise for a plain mean.*hedgerow\.private"):
        protect(wrapped(kind, api.make("FedAvg", START)), "median")
    inners = [protect(api.make("FedAvg", START), "krum", f=1), protect(api.make("FedAdam", START), "mean")]
    for inner in inners + ([Median(), Mean(server_momentum=0.9)] if api is MESSAGE else []):
        with pytest.raises(InputError, match="scales its noise"):
            api.run(wrapped(type("Own", (kind,), {}) if "Fixed" in name else kind, inner), grid, START)
    assert not grid.errors


@pytest.mark.filterwarnings("ignore")
def test_the_deprecated_wrapper_is_refused_too():
    with pytest.raises(InputError, match="scales its noise"):
        protect(OLDER.strategies.DPFedAvgFixed(OLDER.make("FedAvg", START), 7, 1.0), "median")


def test_a_rule_that_only_inherits_from_the_mean_is_no_mean():
    class Shortest(type(hedgerow.make_rule("mean"))):
        pass

    with pytest.raises(InputError, match="scales its noise"):
        protect(wrapped(getattr(OLDER.strategies, WRAPPERS[0]), OLDER.make("FedAvg", START)), Shortest())


@pytest.mark.parametrize("bad", [np.full(2, np.nan), np.zeros(3), "error"])
def test_around_the_mean_it_outlives_a_bad_reply_and_keeps_its_sensitivity(api, needs, bad):
    start = {"0": np.zeros(2)}
    app = api.app(lambda node, _: {"0": np.array([30.0, 40.0]) if node else bad + 0})
    strategy = protect(wrapped(needs(WRAPPERS[0]), api.make("FedAvg", start), noise=0), "mean")
    np.testing.assert_allclose(api.run(strategy, Nodes(app), start)[0]["0"], np.array([0.6, 0.8]) * 6 / 7)


def test_unequal_weights_are_no_plain_mean(api, needs):
    strategy = wrapped(needs(WRAPPERS[0]), protect(api.make("FedAvg", START), "mean", weighted=True))
    with pytest.raises(InputError, match="unequal weights"):
        api.run(strategy, Nodes(api.app(descend, lambda node, _: (node + 1, {}))), START)


def test_secure_aggregation_is_refused():
    from flwr.app import ConfigRecord
    from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
    from plain_flower import record

    grid = Nodes(None)
    context = LegacyContext(grid.contexts[0], ServerConfig(1), protect(OLDER.make("FedAvg", START), "median"))
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    context.state[MAIN_PARAMS_RECORD] = record(START)
    with pytest.raises(InputError, match="secure aggregation"):
        SecAggPlusWorkflow(3, 2)(grid, context)
