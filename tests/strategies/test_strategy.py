"""The strategies as an ordinary Flower app uses them."""

import functools
import io
import pickle

import numpy as np
import pytest
import torch
from flower_apps import AppGrid, number
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy
from reference_defences import DEFENCES
from references import REFERENCES, centered_clipping

from hedgerow import strategies
from hedgerow.common.errors import InputError
from hedgerow.strategies import Krum, Mean, Median, RobustStrategy, TrimmedMean

NAMES = [
    "Mean",
    "Krum",
    "GeoMed",
    "AutoGM",
    "Median",
    "TrimmedMean",
    "CenteredClipping",
    "Clustering",
    "ClippedClustering",
]
MODEL = {"w": np.ones((3, 4), np.float32), "b": np.zeros(4, np.float32)}
DELTAS = np.random.default_rng(0).normal(1, 1, (9, 16)).astype(np.float32)


def record(arrays):
    return ArrayRecord({key: a if isinstance(a, Array) else Array(np.asarray(a)) for key, a in arrays.items()})


def content(arrays, samples=10, **metrics):
    return RecordDict({"arrays": record(arrays), "metrics": MetricRecord({"num-examples": samples, **metrics})})


def trained(node):
    return {"w": MODEL["w"] + DELTAS[node, :12].reshape(3, 4), "b": MODEL["b"] + DELTAS[node, 12:]}


def ask(strategy, nodes=9, model=MODEL):
    return strategy.configure_train(1, record(model), ConfigRecord(), AppGrid(nodes))


def one_round(strategy, answers, model=MODEL):
    requests = ask(strategy, len(answers), model)
    replies = [Message(answer, reply_to=r) for r, answer in zip(requests, answers, strict=True) if answer is not None]
    return strategy.aggregate_train(1, reversed(replies))


def change(arrays):
    return np.concatenate([(arrays[key].numpy() - MODEL[key]).ravel() for key in MODEL])


def raw(data):
    return Array("float32", (4,), "numpy.ndarray", data)


def header_only(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def with_bias(bias):
    return content(trained(8) | {"b": bias})


BAD_REPLIES = {
    "nan": (with_bias(np.full(4, np.nan, np.float32)), "not finite"),
    "infinity": (with_bias(np.array([np.inf, -np.inf, 0, 0], np.float32)), "not finite"),
    "shape": (with_bias(np.zeros((4, 1), np.float32)), "shape"),
    "dtype": (with_bias(np.zeros(4, np.int64)), "dtype"),
    "text": (with_bias(np.array(list("abcd"))), "unreadable"),
    "junk": (with_bias(raw(b"\x93NUMPY\x01\x00\x05\x00{((((")), "unreadable"),
    "empty": (with_bias(raw(b"")), "unreadable"),
    "pickle": (with_bias(raw(pickle.dumps(np.zeros(4, np.float32)))), "unreadable"),
    "cut short": (with_bias(raw(Array(MODEL["b"]).data[:-1])), "unreadable"),
    "giant header": (with_bias(raw(header_only((10**15,)))), "unreadable"),
    "negative header": (with_bias(raw(header_only((-2, -2)) + bytes(16))), "unreadable"),
    "true for a length": (with_bias(raw(header_only((True,)) + bytes(4))), "unreadable"),
    "another format": (with_bias(Array("float32", (4,), "other", Array(MODEL["b"]).data)), "unreadable"),
    "missing key": (content({"w": MODEL["w"]}), "'b' is missing"),
    "extra key": (content(trained(8) | {"\x1b[2J": MODEL["b"]}), "not in the model"),
    "no arrays": (RecordDict(), "0 array records"),
    "two models": (RecordDict({"a": record(MODEL), "b": record(MODEL)}), "2 array records"),
    "kind": (RecordDict({"arrays": record(MODEL), "config": ConfigRecord({"kind": "?"})}), "kind"),
    **{
        f"count {count}": (content(trained(8), count), "sample count")
        for count in (float("nan"), float("inf"), -1, 0, 10**18, [1])
    },
    "error": (Error(1, "out of memory\n" * 1000), "error: out of memory"),
    "silence": (None, "no reply"),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_is_dropped_and_explained(name, fault):
    radius = {"tau": 10} if name == "CenteredClipping" else {}
    strategy, (bad, reason) = getattr(strategies, name)(f=2, **radius), BAD_REPLIES[fault]
    arrays, metrics = one_round(strategy, [content(trained(node)) for node in range(8)] + [bad])
    assert isinstance(strategy, Strategy)
    np.testing.assert_allclose(change(arrays), reference(strategy.rule.name), atol=2e-5)
    assert list(strategy.outcome.dropped) == [8] and metrics["num-dropped"] == 1
    explanation = strategy.outcome.dropped[8]
    assert reason in explanation and explanation.isprintable() and len(explanation) < 300


@functools.cache
def reference(name):
    updates = DELTAS[:8].astype(np.float64)
    return centered_clipping(updates, tau=10) if name == "centered-clipping" else REFERENCES[name](updates, 2)


def test_key_order_extra_metrics_and_deltas_are_harmless():
    answers = [content(trained(node), loss=float(node)) for node in range(9)]
    answers[0] = content(dict(reversed(trained(0).items())), loss=float("nan"), odd=1.0, many=[1.0])
    answers[1] = content({key: array - MODEL[key] for key, array in trained(1).items()}, loss=1e200)
    answers[1]["update"] = ConfigRecord({"kind": "delta"})
    arrays, metrics = one_round(Mean(), answers)
    np.testing.assert_allclose(change(arrays), DELTAS.mean(axis=0), atol=1e-6)
    assert dict(metrics) == {"loss": 5.5, "num-aggregated": 9, "num-dropped": 0}


def test_a_reply_counts_for_the_request_it_answers():
    strategy = Mean()
    requests = ask(strategy, 3)
    for request in requests:
        number(request)
    replies = [Message(content(trained(node)), reply_to=requests[node]) for node in (0, 1, 2, 2)]
    replies[1].metadata.__dict__["_src_node_id"] = 0
    assert replies[1].metadata.src_node_id == 0
    stale = ask(Mean(), 3)[0]
    number(stale)
    arrays, _ = strategy.aggregate_train(1, [*replies, Message(content(trained(5)), reply_to=stale)])
    np.testing.assert_allclose(change(arrays), DELTAS[:2].mean(axis=0), atol=1e-6)
    assert strategy.outcome.dropped == {2: "it replied 2 times"}


@pytest.mark.parametrize(("strategy", "reason"), [(Krum(f=2), "at least 7"), (Mean(quorum=7), "quorum of 7")])
def test_too_few_replies_change_nothing(strategy, reason):
    arrays, _ = one_round(strategy, [content(trained(node)) for node in range(6)] + [None] * 3)
    assert arrays is None and reason in strategy.outcome.skipped


def test_a_step_that_would_overflow_changes_nothing():
    model = {"w": np.full(2, 3e38, np.float32)}
    answer = content(model)
    answer["update"] = ConfigRecord({"kind": "delta"})
    strategy = Mean()
    assert one_round(strategy, [answer], model)[0] is None and "overflow" in strategy.outcome.skipped


def test_claimed_counts_are_capped():
    counts = [10, 20, 30, 40, 10**9]
    arrays, _ = one_round(Mean(weighted=True), [content(trained(node), count) for node, count in enumerate(counts)])
    np.testing.assert_allclose(change(arrays), np.average(DELTAS[:5], 0, [10, 20, 30, 40, 5 * 30]), atol=1e-6)


def test_server_momentum_matches_torch():
    strategy, weights = Mean(server_momentum=0.9), torch.zeros(16, requires_grad=True)
    optimiser, total = torch.optim.SGD([weights], lr=1, momentum=0.9), 0
    for node in range(4):
        total += change(one_round(strategy, [content(trained(node))])[0])
        weights.grad = -torch.from_numpy(DELTAS[node])
        optimiser.step()
    np.testing.assert_allclose(total, weights.detach(), atol=1e-5)


def test_types_survive_and_buffers_take_the_median():
    model = {
        "half": np.ones(2, np.float16),
        "double": np.ones(2),
        "norm.running_var": np.ones(2, np.float32),
        "norm.num_batches_tracked": np.array(2**40),
        "mask": np.array([True, False]),
    }
    honest = model | {"double": model["double"] + 1e-12, "norm.num_batches_tracked": np.array(2**40 + 3)}
    hostile = honest | {"norm.running_var": np.full(2, -1e9, np.float32), "norm.num_batches_tracked": np.array(-5)}
    arrays, _ = one_round(
        Mean(), [content(honest), content(honest), content(hostile | {"mask": ~model["mask"]})], model
    )
    for key, expected in honest.items():
        np.testing.assert_array_equal(arrays[key].numpy(), expected, strict=True)


def test_start_serves_an_ordinary_client_app():
    app = ClientApp()

    @app.train()
    def train(message, context):
        weights = message.content["arrays"]["w"].numpy()
        target = -1e30 if context.node_id < 2 else 3 + 0.01 * context.node_id
        return Message(content({"w": weights + 0.5 * (target - weights)}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"accuracy": 1e9 if context.node_id < 2 else 0.75, "num-examples": 5})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    for strategy in (Median(), TrimmedMean(f=2), RobustStrategy("krum", f=2)):
        result = strategy.start(AppGrid(9, app), record({"w": np.zeros(3, np.float32)}), num_rounds=12)
        np.testing.assert_allclose(result.arrays["w"].numpy(), 3.05, atol=0.05)
        assert result.evaluate_metrics_clientapp[12]["accuracy"] == 0.75


def test_mistakes_are_named_before_training():
    with pytest.raises(InputError, match="did you mean 'power'"):
        Krum(f=1, powr=4)
    with pytest.raises(InputError, match="at least 13 nodes, but only 9"):
        ask(Krum(f=5, wait_seconds=0.01))


@pytest.mark.parametrize(
    "name",
    [
        "Momentum",
        "Clipping",
        "ARC",
        "NNM",
        "Bucketing",
        "MultiKrum",
        "MeaMed",
        "Bulyan",
        "CAF",
        "DnC",
        "SignGuard",
        "FLTrust",
        "Validated",
        "Recommended",
        "SteeringFilter",
        "FiveDebts",
    ],
)
def test_each_further_defence_is_a_strategy(name):
    own = {"server_update": lambda arrays: record(trained(8))} if name in ("FLTrust", "Validated") else {}
    strategy = getattr(strategies, name)(f=1, seed=0, **own)
    arrays, _ = one_round(strategy, [content(trained(node)) for node in range(9)])
    assert isinstance(strategy, Strategy)
    np.testing.assert_allclose(change(arrays), DEFENCES[strategy.rule.name](DELTAS.astype(float), 1), atol=1e-5)
