"""`protect(..., compression="auto")` and `compressed`, on both of Flower's APIs."""

import numpy as np
import pytest
from flwr.app import Array, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from plain_flower import APIS, Nodes, gap

from hedgerow import InputError, compressed, private, protect
from hedgerow.flower.envelope import Envelope, opened

RANDOM = np.random.default_rng(0)
# A trained matrix, a bias, a frozen matrix and a counter.
START = {
    "0": RANDOM.normal(size=(128, 256)).astype(np.float32),
    "1": np.zeros(4, np.float32),
    "2": RANDOM.normal(size=(40, 40)).astype(np.float32),
    "3": np.array([0]),
}
TRUTH = RANDOM.normal(size=(128, 256)).astype(np.float32)
WHOLE = 4 * (128 * 256 + 1600)
each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)


def halve(node, arrays):
    return arrays | {"0": ((arrays["0"] + TRUTH) / 2).astype(np.float32), "1": arrays["1"] + 1, "3": arrays["3"] + 1}


def distance(node, arrays):
    return 10, {"loss": float(np.abs(arrays["0"] - TRUTH).mean())}


class Counted(Nodes):
    """`before(message, context)` and `after(node, record)` may tamper."""

    def __init__(self, app, before=None, after=None):
        super().__init__(app, 5)
        self.bytes, self.before, self.after = 0, before, after

    def _answer(self, message):
        node = message.metadata.dst_node_id
        if self.before:
            self.before(message, self.contexts[node])
        reply = super()._answer(message)
        for record in reply.content.array_records.values() if reply.has_content() and self.after else ():
            self.after(node, record)
        for content in (sent.content for sent in (message, reply) if sent.has_content()):
            self.bytes += sum(len(a.data) for record in content.array_records.values() for a in record.values())
        return reply


def run(api, grid, rounds=3, kind="FedAvg", start=START, **options):
    strategy = protect(api.make(kind, start, **options), "mean", compression="auto")
    return strategy, *api.run(strategy, grid, start, rounds)


@each_api
def test_it_learns_in_few_bytes_and_nodes_score_the_very_model_that_the_app_gets(api):
    grid = Counted(compressed(api.app(halve, distance), initial=list(START.values())))
    _, model, loss = run(api, grid, rounds=8)
    assert loss == pytest.approx(distance(0, model)[1]["loss"], rel=1e-6)
    assert loss < 0.08 * distance(0, START)[1]["loss"]
    assert model["2"].tobytes() == START["2"].tobytes()
    assert (model["1"].tolist(), model["3"].tolist()) == ([8] * 4, [8])
    assert grid.bytes < 8 * 5 * 2 * WHOLE / 24
    assert not grid.errors


@each_api
def test_a_node_with_no_model_another_model_or_a_restart_catches_up_in_the_same_round(api):
    calls = []

    def forget(message, context):
        calls.append(message)
        if len(calls) % 7 == 0:
            context.state = RecordDict()

    app, other = api.app(halve, distance), [array + 1 for array in START.values()]
    expected = run(api, Counted(compressed(app, initial=list(START.values()))))[1]
    for grid in (Counted(compressed(app)), Counted(compressed(app, initial=other)), Counted(compressed(app), forget)):
        strategy, model, _ = run(api, grid)
        assert gap(model, expected) == 0
        assert not strategy.outcome.dropped


@each_api
def test_sampled_nodes_and_a_server_optimiser(api, needs):
    needs("FedAvgM")
    share = "fraction_train" if api.aggregate == "aggregate_train" else "fraction_fit"
    grid = Counted(compressed(api.app(halve, distance)))
    strategy, model, loss = run(api, grid, 8, "FedAvgM", server_momentum=0.3, fraction_evaluate=0.4, **{share: 0.6})
    assert loss < 0.25 * distance(0, START)[1]["loss"]
    assert not strategy.outcome.dropped
    kept = strategy.current_arrays if share == "fraction_train" else strategy.initial_parameters
    assert gap(api.values(kept), model) == 0


def test_a_client_fn_and_privacy():
    api = APIS["older"]
    client_fn = private(api.client_fn(halve, distance), clip=1000, noise=1e-6, reveal="loss")
    assert run(api, Counted(ClientApp(client_fn=compressed(client_fn))))[2] < 0.6 * distance(0, START)[1]["loss"]


@each_api
@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (lambda body: Envelope(body + body).array(), "bytes, not 4,100"),
        (lambda body: Envelope(np.float32("nan").tobytes() + body[4:]).array(), "not finite"),
        (lambda body: Envelope(np.float32(3e38).tobytes() + body[4:]).array(), "not finite"),
        (lambda body: Array("", (), "numpy.ndarray", b"hedgerow.compressed!"), "unreadable"),
        (lambda body: Array(np.zeros(2)), "hedgerow.compressed"),
    ],
)
def test_a_forged_reply_is_dropped(api, forge, reason):
    def tamper(node, record):
        if node == 0 and (envelope := opened(record)[1]):
            record[list(record)[-1]] = forge(envelope.body)

    strategy, model, _ = run(api, Counted(compressed(api.app(halve, distance)), after=tamper), rounds=1)
    assert [reason in why for why in strategy.outcome.dropped.values()] == [True]
    assert np.isfinite(model["0"]).all()


@each_api
def test_it_resumes_exactly(api):
    app = compressed(api.app(halve, distance))
    first, halfway, _ = run(api, Counted(app), rounds=2)
    second = protect(api.make("FedAvg", halfway), "mean", compression="auto")
    second.restore(first.state())
    assert gap(api.run(second, Counted(app), halfway, 1)[0], run(api, Counted(app), rounds=3)[1]) == 0


@each_api
def test_one_half_without_the_other(api):
    app = api.app(halve, distance)
    plain = [api.run(api.make("FedAvg", START), Nodes(own), START, 2)[0] for own in (app, compressed(app))]
    assert gap(*plain) == 0
    with pytest.raises(InputError, match=r"wrapped in hedgerow\.compressed"):
        run(api, Nodes(app), rounds=2)


def test_refusals():
    with pytest.raises(InputError, match="compression"):
        protect(FedAvg(), compression="zip")
    with pytest.raises(InputError, match="which compression changes"):
        protect(DifferentialPrivacyClientSideFixedClipping(FedAvg(), 1, 1, 5), "mean", compression="auto")
    with pytest.raises(InputError, match="initial must be"):
        compressed(ClientApp(), initial="model.pt")
