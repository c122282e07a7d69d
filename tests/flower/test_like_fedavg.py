"""Whatever FedAvg accepts, a weighted mean accepts, with the same result."""

import inspect
import io
import pydoc

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg
from plain_flower import APIS, Nodes, record

from hedgerow import InputError, protect, strategies
from hedgerow.common.npy import write_npy
from hedgerow.flower.metrics import median_of
from hedgerow.strategies import CenteredClipping, Krum, Mean, Median, TrimmedMean

MESSAGE, OLDER = APIS.values()
FLOATS = ["float16", "float32", "float64", ">f4"]
TYPES = [*FLOATS, "complex64", "complex128", "int8", "uint8", "int64", "bool"]
SHAPES = [(), (1,), (5,), (3, 4), (2, 0), (2, 1, 3)]


def drawn(random, shape, dtype):
    values = random.uniform(0, 4, shape) + (1j * random.normal(size=shape) if "complex" in dtype else 0)
    return np.asarray(values > 2 if dtype == "bool" else values).astype(dtype, order=random.choice(["C", "F"]))


def generated(seed, types=TYPES):
    """The start, and each node's arrays, sample count and metrics."""
    random = np.random.default_rng(seed)
    nodes, start, trained = int(random.integers(2, 8)), {}, {}
    for key in [f"layer{k}.{random.choice(['weight', 'running_var'])}" for k in range(random.integers(1, 6))]:
        shape, dtype = SHAPES[random.integers(len(SHAPES))], str(random.choice(types))
        fate = random.choice(["plain", "retyped", "mixed", "withheld", "new", "reshaped", "frozen", "rare"])
        if fate != "new":
            start[key] = drawn(random, (7,) if fate == "reshaped" else shape, dtype)
        if fate != "withheld" or not trained:
            own = str(random.choice(types)) if fate == "retyped" else dtype
            owns = random.choice(FLOATS, nodes) if fate == "mixed" else [own] * nodes
            trained[key] = [drawn(random, shape, str(each)) for each in owns]
            if fate in ("frozen", "rare"):
                trained[key][fate == "rare" :] = [start[key]] * (nodes - (fate == "rare"))
    counts = random.uniform(0.01, 500, nodes) if seed % 2 else random.integers(1, 1000, nodes)
    lengths = {f"metric{k}": random.choice([None, 0, 3]) for k in range(random.choice([0, 2, 80]))}
    metrics = [{key: np.array(random.normal(size=n)).tolist() for key, n in lengths.items()} for _ in range(nodes)]
    arrays = [{key: trained[key][node] for key in random.permutation(list(trained)).tolist()} for node in range(nodes)]
    return {} if seed % 10 == 0 else start, arrays, counts.tolist(), metrics


def assert_same_arrays(arrays, expected, sent):
    assert arrays.keys() == expected.keys()
    for key, array in arrays.items():
        types = [own[key].dtype for own in sent]
        assert array.shape == expected[key].shape
        assert len(set(types)) > 1 or array.dtype.newbyteorder("=") == expected[key].dtype
        np.testing.assert_allclose(array, expected[key], atol=1e-2 if np.float16 in types else 2e-6, rtol=0)


@pytest.mark.parametrize(
    "ours",
    [
        lambda: Mean(weighted=True, weight_cap=np.inf),
        lambda: protect(FedAvg(), "mean", weighted=True, weight_cap=np.inf),
    ],
    ids=["Mean", "protect"],
)
def test_a_weighted_mean_is_fedavg_on_any_honest_replies(ours):
    for seed in range(80):
        start, arrays, counts, metrics = generated(seed)
        app = MESSAGE.app(lambda node, _, a=arrays: a[node], lambda node, _, c=counts, m=metrics: (c[node], m[node]))
        if any(array.size for array in arrays[0].values()):
            result, expected = (s.start(Nodes(app, len(counts)), record(start), 1) for s in (ours(), FedAvg()))
            assert_same_arrays(MESSAGE.values(result.arrays), MESSAGE.values(expected.arrays), arrays)
            for phase in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
                for key, value in getattr(expected, phase)[1].items():
                    assert getattr(result, phase)[1][key] == pytest.approx(value), (seed, key)


def test_a_weighted_mean_is_the_older_fedavg_too():
    for seed in range(2, 80, 2):
        start, arrays, counts, _ = generated(seed, ["float32", "float64", "int64", "complex64"])
        arrays = [{str(place): own[key] for place, key in enumerate(sorted(own))} for own in arrays]
        # This FedAvg multiplies by the count before it divides, which overflows float16.
        arrays = [{k: a.astype(np.float32) if a.dtype == np.float16 else a for k, a in own.items()} for own in arrays]
        app = OLDER.app(lambda node, _, a=arrays: a[node], lambda node, _, c=counts: (c[node], {}))
        plain, inner = (OLDER.make("FedAvg", start, inplace=False) for _ in range(2))
        ours = protect(inner, "mean", weighted=True, weight_cap=np.inf)
        if any(array.size for array in arrays[0].values()):
            assert_same_arrays(*(OLDER.run(s, Nodes(app, len(counts)), start)[0] for s in (ours, plain)), arrays)


@pytest.mark.parametrize("shape", SHAPES)
def test_arrays_are_written_as_numpy_reads_them(shape):
    for dtype in TYPES:
        array = drawn(np.random.default_rng(0), shape, dtype)
        for view in (array, array.T, array[::2] if shape else array):
            np.testing.assert_array_equal(np.load(io.BytesIO(write_npy(view))), view, strict=True)


def one_round(strategy, start, train, nodes=6):
    return MESSAGE.run(strategy, Nodes(MESSAGE.app(train), nodes), start)[0]


@pytest.mark.parametrize(("heads", "nodes"), [(3, 6), (10, 20)])
@pytest.mark.parametrize("strategy", [Mean, lambda: Mean(f=2), lambda: CenteredClipping(f=1, tau=10)])
def test_arrays_that_few_nodes_train_are_trained(strategy, heads, nodes):
    start = {f"head{k}": np.zeros(1, np.float32) for k in range(heads)}
    arrays = one_round(strategy(), start, lambda node, _: start | {f"head{node % heads}": [1.0 + node % heads]}, nodes)
    np.testing.assert_allclose(np.ravel(list(arrays.values())), np.arange(1, heads + 1) / heads, rtol=1e-6)


def test_what_attackers_alone_may_have_changed_is_kept_and_said(caplog):
    start = {"frozen": np.zeros(1), "w": np.zeros(1)}
    arrays = one_round(CenteredClipping(f=2, tau=10), start, lambda node, _: {"frozen": [float(node < 2)], "w": [1.0]})
    assert arrays["frozen"] == 0 and arrays["w"] == pytest.approx(1) and "'frozen' stays as it was" in caplog.text


def test_a_model_that_the_server_has_never_seen_is_not_clipped_towards_zero():
    arrays = one_round(CenteredClipping(tau=1), {}, lambda node, _: {"w": [1000.0 + node if node else np.nan]}, 8)
    assert arrays["w"] == pytest.approx(1004)


def test_a_mask_of_infinities_stays():
    start = {"mask": np.float32([0, -np.inf]), "w": np.float32([np.nan])}
    arrays = one_round(Median(), start, lambda node, _: start | {"w": np.float32([node])}, 5)
    assert arrays["mask"].tolist() == [0, -np.inf] and arrays["w"] == 2


def test_a_minority_cannot_choose_the_type():
    types = ["bool"] * 3 + ["float32"] * 2 + ["float64"] * 2
    arrays = one_round(Median(), {}, lambda node, _: {"w": np.array([0.25], types[node])}, 7)
    assert arrays["w"] == 0.25


def test_a_rule_with_a_memory_refuses_arrays_that_change_between_rounds():
    app = MESSAGE.app(lambda node, arrays: {"b" if "a" in arrays else "a": np.ones(2)})
    with pytest.raises(InputError, match="same arrays in every round"):
        MESSAGE.run(protect(FedAvg(), "momentum+median"), Nodes(app), {"b": np.zeros(2)}, 2)


@pytest.mark.parametrize("strategy", [Median, lambda: protect(FedAvg(evaluate_metrics_aggr_fn=median_of), "median")])
def test_lists_and_many_metrics_take_their_median(strategy):
    def report(node, arrays):
        value = float(node) if node else 1e9
        return 1, {"per-class": [value, -value], **{f"m{k}": value for k in range(100)}}

    result = strategy().start(Nodes(MESSAGE.app(lambda node, arrays: arrays, report), 5), record({"w": [1.0]}), 1)
    assert dict(result.evaluate_metrics_clientapp[1]) == {"per-class": [3, -3], **{f"m{k}": 3 for k in range(100)}}


def test_evaluation_samples_its_own_nodes():
    strategy, grid = Median(fraction_train=0.2, fraction_evaluate=0.2), Nodes(None, 100)
    trained, evaluated = (
        {message.metadata.dst_node_id for message in configure(1, record({"w": [1.0]}), ConfigRecord(), grid)}
        for configure in (strategy.configure_train, strategy.configure_evaluate)
    )
    assert len(trained) == len(evaluated) == 20 and len(trained & evaluated) < 10


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("fraction_fit", "fraction_train"), ("min_fit_clients", "min_train_nodes"), ("qorum", "quorum")],
)
def test_a_wrong_argument_is_offered_the_right_one(wrong, right):
    with pytest.raises(InputError, match=f"did you mean '{right}'"):
        TrimmedMean(f=1, **{wrong: 1})


def test_help_shows_the_rule_and_every_argument():
    text = pydoc.render_doc(Krum)
    assert "power=" in text and "fraction_train=1.0" in text
    named = [cls for name in strategies.__all__ if getattr(cls := getattr(strategies, name), "rule_type", None)]
    for cls in named:
        shown = pydoc.render_doc(cls)
        assert all(line in shown for line in inspect.getdoc(cls.rule_type).splitlines())
        arguments = inspect.signature(cls).parameters
        assert cls.rule_type.parameters().keys() <= arguments.keys() and not {"rule", "keywords"} & arguments.keys()
    assert len(named) > 28
