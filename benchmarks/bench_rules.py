"""Each rule on a bare matrix beside ByzFL's, and each Strategy on replies beside Flower's."""

from collections.abc import Iterator
from functools import partial

import byzfl
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from measuring import ms, race, ratio, table

from hedgerow.server.relay import RelayGrid
from hedgerow.strategies import RULES, RobustStrategy, RoundContext, make_rule

CLIENTS, PARAMETERS, F = 20, 284_000, 5


class Nodes(RelayGrid):
    def get_node_ids(self) -> list[int]:
        return list(range(CLIENTS))


def rule_rows(updates: torch.Tensor) -> Iterator[list[str]]:
    peers = {
        "mean": byzfl.Average(),
        "krum": byzfl.Krum(F),
        "geomed": byzfl.GeometricMedian(),
        "median": byzfl.Median(),
        "trimmed-mean": byzfl.TrMean(F),
        "centered-clipping": byzfl.CenteredClipping(L=5, tau=10.0),
        "nnm": byzfl.NNM(F),
        "clipping": byzfl.Clipping(2.0),
        "arc": byzfl.ARC(F),
        "arc+mean": lambda rows: byzfl.Average()(byzfl.ARC(F)(rows)),
        "multi-krum": byzfl.MultiKrum(F),
        "meamed": byzfl.Meamed(F),
        "caf": byzfl.CAF(F),
        "mda": byzfl.MDA(F),
        # ByzFL passes over the matrix for each subset, and with f = 5 there are 15,504.
        "smea:f=1": byzfl.SMEA(1),
        "monna": byzfl.MoNNA(F),
    }
    for name in (*RULES, "smea:f=1", "fldetector:start=1", "arc+mean"):
        rule, rows = make_rule(name, f=F - (name == "bulyan")), updates.clone()
        rule = rule.in_round(RoundContext(model=updates[0]))
        if rule.trusted_samples:
            rule.reference = updates[0]
        # A pre-aggregator is timed up to the matrix that it hands on, as ByzFL's is.
        contenders = {"ours": rule if name == "momentum" else getattr(rule, "prepare", rule), "floor": torch.sum}
        contenders |= {"peer": peers[name]} if name in peers else {}
        # ByzFL clips its input in place, which would leave nothing to clip in the next call.
        reset = partial(rows.copy_, updates) if name in ("clipping", "arc", "arc+mean") else None
        times = race({key: partial(function, rows) for key, function in contenders.items()}, reset=reset)
        ours, peer = times["ours"], times.get("peer")
        yield [name, ms(ours), ms(peer), ratio(peer, ours), ms(times["floor"]), ratio(ours, times["floor"])]


def aggregate(strategy: flower.Strategy, arrays: list[tuple[Message, Array]]) -> None:
    """The replies are made anew, around the same bytes, because some of Flower's strategies empty them."""
    count = {"metrics": MetricRecord({"num-examples": 1})}
    replies = [
        Message(RecordDict({"arrays": ArrayRecord({"w": a}), **count}), reply_to=request) for request, a in arrays
    ]
    assert strategy.aggregate_train(1, replies)[0]


def strategy_rows(updates: torch.Tensor) -> Iterator[list[str]]:
    peers = {
        "mean": flower.FedAvg(),
        "krum": flower.Krum(num_malicious_nodes=F),
        "median": flower.FedMedian(),
        "trimmed-mean": flower.FedTrimmedAvg(beta=F / CLIENTS),
    }
    for name, peer in peers.items():
        ours = RobustStrategy(name, f=F)
        requests = ours.configure_train(1, ArrayRecord({"w": updates[0]}), ConfigRecord(), Nodes())
        arrays = list(zip(requests, map(Array, updates), strict=True))
        times = race({"ours": partial(aggregate, ours, arrays), "peer": partial(aggregate, peer, arrays)})
        yield [name, ms(times["ours"]), type(peer).__name__, ms(times["peer"]), ratio(times["peer"], times["ours"])]


def history_rows() -> Iterator[list[str]]:
    small = torch.randn(CLIENTS, 100)
    rules = {}
    for rounds in (100, 100_000):
        rules[f"{rounds:,}"] = rule = make_rule("clipped-clustering")
        rule.restore({"norms": torch.rand(rounds * CLIENTS) * 20})
    times = race({name: partial(rule, small) for name, rule in rules.items()}, laps=3, lap_seconds=0.02)
    yield from ([name, f"{1000 * seconds:.2f}"] for name, seconds in times.items())


def main(device: str) -> None:
    updates = torch.randn(CLIENTS, PARAMETERS, generator=torch.Generator().manual_seed(0)) + 0.3
    size = f"n = {CLIENTS}, d = {PARAMETERS:,}, in ms"
    table(
        f"Rules, {size}",
        "Rule | Hedgerow | ByzFL | Speed-up | One pass | Over the floor",
        rule_rows(updates.to(device)),
    )
    table(f"`aggregate_train`, {size}", "Rule | Hedgerow | Flower's | Flower | Speed-up", strategy_rows(updates))
    table("ClippedClustering as its history grows, d = 100", "Rounds so far | ms", history_rows())
