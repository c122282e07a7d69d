"""Whatever f nodes send or withhold, the model and the scores stay near what the honest nodes say."""

import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, GetParametersRes, Parameters, Status, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from plain_flower import APIS, record

from hedgerow import protect
from hedgerow.flower.metrics import median_of
from hedgerow.strategies import RobustStrategy

MESSAGE, OLDER = APIS.values()
NODES, LIARS, ROUNDS = 10, 2, 3
START = {
    "weight": np.zeros((3, 4), np.float32),
    "frozen": np.ones(5, np.float32),
    "norm.running_mean": np.zeros(4, np.float32),
    "norm.running_var": np.ones(4, np.float32),
    "norm.num_batches_tracked": np.array(0),
}
EXTREMES = [1e3, -1e9, 1e30, -3e38, 0.0, np.nan, np.inf]
OK = Status(Code.OK, "")


class Claims:
    """All that a node says in one reply. An honest one adds about 1 to each array, and scores 0.4 to 0.6."""

    def __init__(self, arrays, random):
        steps = {key: random.uniform(0.9, 1.1, a.shape) if a.dtype.kind == "f" else 1 for key, a in arrays.items()}
        self.arrays = {key: np.asarray(a + steps[key] * (a.size != 5), a.dtype) for key, a in arrays.items()}
        self.count, self.loss = int(random.integers(90, 110)), random.uniform(0.4, 0.6)
        self.metrics = {"held-out/score": random.uniform(0.4, 0.6)}
        self.records, self.stype, self.copies, self.fails = {}, "numpy.ndarray", 1, False


def arrays_at(*places):
    def lie(claims, value):
        for key in (list(claims.arrays)[place] for place in places if place < len(claims.arrays)):
            with np.errstate(all="ignore"):
                claims.arrays[key] = np.full(claims.arrays[key].shape, value).astype(claims.arrays[key].dtype)

    return lie


def setting(name, make):
    return lambda claims, value: setattr(claims, name, make(claims, value))


def count_in_another_record(claims, value):
    claims.count, claims.records["more"] = -500, MetricRecord({"num-examples": 100})


def metric_in_another_record(claims, value):
    claims.metrics, claims.records["metrics/held-out"] = {}, MetricRecord({"score": 0.5})


LIES = {
    "trained arrays": arrays_at(0),
    "frozen arrays": arrays_at(1),
    "running statistics": arrays_at(2, 3),
    "whole numbers": arrays_at(4),
    "array names": setting("arrays", lambda c, v: c.arrays | {"more": np.full(2, v)}),
    "array shapes": setting("arrays", lambda c, v: {key: np.append(a, v) for key, a in c.arrays.items()}),
    "array types": setting("arrays", lambda c, v: {key: a.astype(">f8") for key, a in c.arrays.items()}),
    "array order": setting("arrays", lambda c, v: dict(reversed(c.arrays.items()))),
    "array format": setting("stype", lambda c, v: "other"),
    "large count": setting("count", lambda c, v: 10**12),
    "odd count": setting("count", lambda c, v: int(v) if abs(v) < 1e10 else 1),
    "hidden count": count_in_another_record,
    "loss": setting("loss", lambda c, v: v),
    "metric values": setting("metrics", lambda c, v: {"held-out/score": v}),
    "metric kinds": setting("metrics", lambda c, v: {"held-out/score": [v, v]}),
    "more metrics": setting("metrics", lambda c, v: c.metrics | {"invented": v}),
    "fewer metrics": setting("metrics", lambda c, v: {}),
    "hidden metric": metric_in_another_record,
    "config records": setting("records", lambda c, v: {"config": ConfigRecord({"kind": "delta", "lr": v})}),
    "errors": setting("fails", lambda c, v: True),
    "silence": setting("copies", lambda c, v: 0),
    "repeats": setting("copies", lambda c, v: 9),
}


class Federation:
    """The liars have the lowest ids, and answer first. Each round they tell the same lies, at some extreme."""

    def __init__(self, lies, seed):
        self.lies, self.seed, self.replies = lies, seed, [0] * NODES

    def claims(self, node, arrays):
        self.replies[node] += 1
        claims = Claims(arrays, np.random.default_rng([self.seed, node, self.replies[node]]))
        value = float(np.random.default_rng([self.seed, self.replies[node]]).choice(EXTREMES))
        for lie in self.lies if node < LIARS else ():
            LIES[lie](claims, value)
        return claims

    def get_node_ids(self):
        return list(range(NODES))

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            claims = self.claims(message.metadata.dst_node_id, MESSAGE.values(message.content["arrays"]))
            metrics = MetricRecord({"num-examples": claims.count, "loss": claims.loss, **claims.metrics})
            content = RecordDict({"metrics": metrics, **claims.records})
            if message.metadata.message_type == "train":
                content["arrays"] = ArrayRecord(
                    {k: Array(str(a.dtype), a.shape, claims.stype, npy(a)) for k, a in claims.arrays.items()}
                )
            replies += [Message(Error(1, "no") if claims.fails else content, reply_to=message)] * claims.copies
        return replies


class Proxy:
    def __init__(self, federation, node):
        self.federation, self.node, self.cid = federation, node, str(node)

    def claims(self, arrays):
        claims = self.federation.claims(self.node, arrays)
        if claims.fails or not claims.copies:
            raise TimeoutError
        return claims, Parameters([npy(array) for array in claims.arrays.values()], claims.stype)

    def get_parameters(self, ins, timeout, group_id):
        own = (
            self.claims(START)[1] if self.node < LIARS else Parameters(list(map(npy, START.values())), "numpy.ndarray")
        )
        return GetParametersRes(OK, own)

    def fit(self, ins, timeout, group_id):
        claims, parameters = self.claims(OLDER.values(ins.parameters))
        return FitRes(OK, parameters, claims.count, claims.metrics)

    def evaluate(self, ins, timeout, group_id):
        claims, _ = self.claims(OLDER.values(ins.parameters))
        return EvaluateRes(OK, claims.loss, claims.count, claims.metrics)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def on_messages(strategy, federation):
    result = strategy.start(federation, record(START), ROUNDS)
    reports = [*result.train_metrics_clientapp.values(), *result.evaluate_metrics_clientapp.values()]
    scores = [value for report in reports for key, value in report.items() if not key.startswith("num-")]
    assert len(scores) == 4 * ROUNDS
    return result.arrays.to_numpy_ndarrays(), scores


def on_the_older_api(federation, rule, **options):
    inner = OLDER.strategies.FedAvg(fit_metrics_aggregation_fn=median_of, evaluate_metrics_aggregation_fn=median_of)
    server = Server(client_manager=SimpleClientManager(), strategy=protect(inner, rule, **options))
    for node in range(NODES):
        server.client_manager().register(Proxy(federation, node))
    history, _ = server.fit(ROUNDS, None)
    series = [history.losses_distributed, *history.metrics_distributed.values()]
    scores = [value for each in [*series, *history.metrics_distributed_fit.values()] for _, value in each]
    assert len(scores) == 3 * ROUNDS
    return parameters_to_ndarrays(server.parameters), scores


ENTRANCES = {
    "message": lambda nodes, rule, **own: on_messages(protect(MESSAGE.strategies.FedAvg(), rule, **own), nodes),
    "named": lambda nodes, rule, **own: on_messages(RobustStrategy(rule, **own), nodes),
    "older": on_the_older_api,
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    ("rule", "options"),
    [("median", {}), ("recommended", {"f": 2}), ("multi-krum", {"f": 2}), ("trimmed-mean", {"f": 2, "weighted": True})],
)
def test_liars_move_the_model_and_the_scores_by_a_bounded_amount(entrance, rule, options):
    random = np.random.default_rng(0)
    # With no f, a small change to a frozen array is refused until the app gives one.
    known = [lie for lie in LIES if options or lie not in ("frozen arrays", "config records")]
    for seed, lies in enumerate([[lie] for lie in known] + [random.choice(known, 3) for _ in range(8)]):
        arrays, scores = ENTRANCES[entrance](Federation(lies, seed), rule, seed=seed, **options)
        assert [(a.shape, a.dtype) for a in arrays] == [(a.shape, a.dtype) for a in START.values()], lies
        weight, frozen, mean, variance, batches = arrays
        # Liars at the cap of five times the median count shrink an honest node's weight to a little over a half.
        # Under `recommended`, two who claim much and point the honest way may lengthen the step, up to its bound.
        lengthened = rule == "recommended" and {"large count", "trained arrays"} <= set(lies)
        assert weight.min() / ROUNDS > 0.4 and weight.max() / ROUNDS < (1.5 * 10 * 1.1 if lengthened else 1.6), lies
        assert np.abs(np.stack([mean, variance - 1]) / ROUNDS - 1).max() <= 0.1, lies
        assert (frozen == 1).all() and batches == ROUNDS, lies
        assert min(scores) >= 0.4 and max(scores) <= 0.6, lies
