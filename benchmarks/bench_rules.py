"""Each rule on a bare matrix beside ByzFL's, and each Strategy on replies beside Flower's."""

from collections.abc import Iterable, Iterator
from functools import partial

import byzfl
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from measuring import NOISE, Line, race

from hedgerow.server.relay import RelayGrid
from hedgerow.strategies import RULES, RobustStrategy, RoundContext, make_rule

CLIENTS, PARAMETERS, F = 20, 284_000, 5


class Nodes(RelayGrid):
    def get_node_ids(self) -> list[int]:
        return list(range(CLIENTS))


def size_of(updates: torch.Tensor) -> str:
    return f"{len(updates)} x {updates.shape[1]:,}"


def rule_lines(updates: torch.Tensor, names: Iterable[str]) -> Iterator[Line]:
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
    for name in names:
        rule, rows = make_rule(name, f=F - (name == "bulyan")), updates.clone()
        rule = rule.in_round(RoundContext(model=updates[0]))
        if rule.trusted_samples:
            rule.reference = updates[0]
        # A pre-aggregator is timed up to the matrix that it hands on, as ByzFL's is.
        contenders = {"ours": rule if name == "momentum" else getattr(rule, "prepare", rule)}
        contenders["peer"] = peers.get(name, torch.sum)
        # ByzFL clips its input in place, which would leave nothing to clip in the next call.
        reset = partial(rows.copy_, updates) if name in ("clipping", "arc", "arc+mean") else None
        times = race({key: partial(function, rows) for key, function in contenders.items()}, 4, 0.05, reset)
        peer, limit = ("ByzFL", NOISE) if name in peers else ("summing the matrix", None)
        yield Line(f"Rule `{name}`", size_of(updates), times["ours"], peer, times["peer"], limit)


def aggregate(strategy: flower.Strategy, arrays: list[tuple[Message, Array]]) -> None:
    """The replies are made anew, around the same bytes, because some of Flower's strategies empty them."""
    count = {"metrics": MetricRecord({"num-examples": 1})}
    replies = [
        Message(RecordDict({"arrays": ArrayRecord({"w": a}), **count}), reply_to=request) for request, a in arrays
    ]
    assert strategy.aggregate_train(1, replies)[0]


def strategy_lines(updates: torch.Tensor) -> Iterator[Line]:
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
        theirs = f"Flower's {type(peer).__name__}"
        yield Line(f"`aggregate_train` with `{name}`", size_of(updates), times["ours"], theirs, times["peer"])


def history_line() -> Line:
    small = torch.randn(CLIENTS, 100)
    rules = {}
    for rounds in (100, 100_000):
        rules[f"{rounds:,}"] = rule = make_rule("clipped-clustering")
        rule.restore({"norms": torch.rand(rounds * CLIENTS) * 20})
    times = race({name: partial(rule, small) for name, rule in rules.items()}, laps=3, lap_seconds=0.02)
    return Line("Rule `clipped-clustering`", "round 100,000", times["100,000"], "itself in round 100", times["100"])


def lines(device: str) -> Iterator[Line]:
    updates = torch.randn(CLIENTS, PARAMETERS, generator=torch.Generator().manual_seed(0)) + 0.3
    yield from rule_lines(updates.to(device), [*RULES, "smea:f=1", "fldetector:start=1", "arc+mean"])
    yield from rule_lines(updates[:, :20_000].to(device).contiguous(), ["mean", "median", "krum", "geomed"])
    yield from strategy_lines(updates)
    yield history_line()
