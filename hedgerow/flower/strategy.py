"""The Flower `Strategy` around a rule."""

import inspect
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from hedgerow.aggregation.screener import Screener, sample_count
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError, InputError, unknown
from hedgerow.common.randomness import Purpose, stream
from hedgerow.strategies.rule import Rule

from .choices import Choices, RuleSource
from .defence import Defence, log
from .messages import new_message
from .metrics import alike, combined
from .replies import metrics_of, read_content
from .server_data import ServerLoss, ServerUpdate
from .start import CheckedStart
from .wrappers import is_flowers

MetricsAggregator = Callable[[list[RecordDict], str], MetricRecord]


def _made(rule_type: type[Rule], parameters: Mapping[str, Any], f: int, seed: int) -> Rule:
    rule = rule_type(f=f, **parameters)
    rule.reseed(seed)
    return rule


class RobustStrategy(Defence, CheckedStart):
    """Screens the replies, aggregates their updates with a rule, and steps the model.

    Args:
        rule: A `Rule` or its spec, by default `recommended`. The subclasses named after rules take keywords instead.
        f: How many Byzantine clients to withstand. By default it is chosen from the number of nodes.
        weighted: Weight clients by their claimed sample counts, each capped at `weight_cap` times the median claim.
        quorum: A round with fewer usable replies changes nothing. By default, a majority of the nodes asked.
        server_momentum: Heavy-ball momentum on the aggregate.
        buffers: Keys of floating-point arrays that are statistics, beyond PyTorch's `running_mean` and `running_var`.
        wait_seconds: How long to wait for enough nodes before raising an error.
        seed: Keys the sampling of nodes and a random rule. By default the rule's is secret, and `state()` holds it.
        server_update: For Validated and FLTrust: trains the arrays that it is given on the server's data, and returns
            the new ones.
        server_loss: For a rule that tests candidates: the loss of the arrays that it is given, on the server's data.

    The other arguments mean what they do in Flower's `FedAvg`. `outcome` holds the last round's trust and drops.
    """

    rule_type: ClassVar[type[Rule] | None] = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for base in cls.__mro__:
            if is_flowers(base) and base is not Strategy:
                raise InputError(
                    f"{cls.__name__} cannot inherit from both a rule and {base.__name__}, because only one of them "
                    f"would aggregate; write hedgerow.protect({base.__name__}(...), rule) instead"
                )

    def __init__(
        self,
        rule: Rule | str | None = None,
        *,
        f: int | None = None,
        weighted: bool = False,
        weight_cap: float = 5.0,
        quorum: int | None = None,
        server_momentum: float = 0.0,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 1,
        min_evaluate_nodes: int = 1,
        min_available_nodes: int = 1,
        buffers: Collection[str] = (),
        wait_seconds: float = 60.0,
        seed: int | None = None,
        server_update: ServerUpdate | None = None,
        server_loss: ServerLoss | None = None,
        arrayrecord_key: str = protocol.ARRAYS,
        configrecord_key: str = protocol.CONFIG,
        weighted_by_key: str = protocol.SAMPLES,
        train_metrics_aggr_fn: MetricsAggregator | None = None,
        evaluate_metrics_aggr_fn: MetricsAggregator | None = None,
        **rule_parameters: Any,
    ) -> None:
        parameters = self.rule_type.parameters() if self.rule_type else {}
        for key in rule_parameters.keys() - parameters:
            own = inspect.signature(RobustStrategy).parameters.keys() - {"rule", "rule_parameters"}
            today = key.replace("_fit", "_train").replace("fit_", "train_").replace("_clients", "_nodes")
            if today in own:
                raise InputError(f"{key} belongs to Flower's older API; did you mean {today!r}?")
            raise unknown(f"{type(self).__name__} argument", key, [*own, *parameters])
        source: RuleSource
        if (rule_type := self.rule_type) and rule is None:
            source = partial(_made, rule_type, rule_parameters)
        elif self.rule_type:
            raise InputError("give RobustStrategy a rule, or a named strategy keywords, as in Krum(f=5)")
        else:
            source = "recommended" if rule is None else rule
        if not (0 <= fraction_train <= 1 and 0 <= fraction_evaluate <= 1):
            raise InputError("fraction_train and fraction_evaluate must lie in [0, 1]")
        choices = Choices(source, f, quorum, seed)
        super().__init__(choices, weighted, weight_cap, buffers, server_update, server_loss, server_momentum)
        self.fraction_train, self.fraction_evaluate = fraction_train, fraction_evaluate
        # Nodes see who is sampled, so the sampling must not share the secret seed.
        self.min_available_nodes, self.wait_seconds, self.seed = min_available_nodes, wait_seconds, seed or 0
        self.arrayrecord_key, self.configrecord_key = arrayrecord_key, configrecord_key
        self.weighted_by_key = weighted_by_key
        self._fewest_nodes = {MessageType.TRAIN: min_train_nodes, MessageType.EVALUATE: min_evaluate_nodes}
        self._own_aggregators = {
            MessageType.TRAIN: train_metrics_aggr_fn,
            MessageType.EVALUATE: evaluate_metrics_aggr_fn,
        }

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        for key in set(self.buffers) - set(arrays) if arrays else ():
            raise unknown("buffer", key, arrays)
        self.begin_round(arrays)
        return self._configure(MessageType.TRAIN, self.fraction_train, server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord | None, MetricRecord]:
        contents = self._contents(MessageType.TRAIN, replies)
        read = contents.read(lambda content: read_content(content, self.weighted_by_key))
        arrays, outcome = self.propose_arrays(server_round, read)
        self.end_round(server_round, outcome)
        contents.dropped |= outcome.dropped
        metrics = self._metrics(MessageType.TRAIN, contents) if len(contents.kept) >= self.quorum else {}
        outcome.metrics = {key: value for key, value in metrics.items() if not isinstance(value, list)}
        counts = {"num-aggregated": len(outcome.trust), "num-dropped": len(outcome.dropped)}
        return None if arrays is None else ArrayRecord(arrays), MetricRecord({**metrics, **counts})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self._configure(MessageType.EVALUATE, self.fraction_evaluate, server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        contents = self._contents(MessageType.EVALUATE, replies)
        contents.read(lambda content: sample_count(metrics_of(content).get(self.weighted_by_key)))
        has_quorum = self.can_report(server_round, contents)
        return self._metrics(MessageType.EVALUATE, contents) if contents.kept and has_quorum else None

    def _metrics(self, kind: str, screened: Screener[RecordDict]) -> MetricRecord:
        contents = dict(sorted(screened.kept.items()))
        if aggregate := self._own_aggregators[kind]:
            usual = alike(Screener(contents), None, finite=kind == MessageType.EVALUATE)
            try:
                return aggregate(list(usual.values()), self.weighted_by_key)
            except Exception as error:  # One node's odd value must not end the run.
                log.warning("%s_metrics_aggr_fn failed, so this round has no such metrics: %r", kind, error)
                return MetricRecord()
        reports = [metrics_of(content) for content in contents.values()]
        claims = [report.get(self.weighted_by_key, 0) for report in reports]
        weights = self.capped(claims) if self.is_fedavg and all(claims) else None
        return MetricRecord(combined(reports, self.weighted_by_key, weights))

    def summary(self) -> None:
        log.info("\t└──> %s", self.describe())

    def initialize_parameters(self, client_manager: object) -> NoReturn:
        """The first call that a server of Flower's older API makes."""
        raise InputError(
            f"{type(self).__name__} is a strategy of Flower's Message API, and this app uses the older one; "
            f"write hedgerow.protect(FedAvg(...), {self.rule.name!r}) instead"
        )

    def _configure(
        self, kind: str, fraction: float, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes = self._sample(grid, kind, fraction, server_round) if fraction else []
        self.expect(kind, len(nodes))
        config = ConfigRecord({**config, protocol.ROUND: server_round})
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        self.requests[kind] = [new_message(content, node, kind, self.timeout) for node in nodes]
        return list(self.requests[kind])

    def _contents(self, kind: str, replies: Iterable[Message]) -> Screener[RecordDict]:
        if kind not in self.requests:
            raise HedgerowError(f"call configure_{kind} before aggregate_{kind}")
        return self.received(kind, replies).read(lambda message: message.content)

    def _sample(self, grid: Grid, kind: str, fraction: float, server_round: int) -> list[int]:
        # Nodes that leave do not end a run under an f that was only chosen. Its rounds change nothing instead.
        given_f = 0 if self.choices.chooses_f else self.rule.f or 0
        fewest = max(self._fewest_nodes[kind], self.choices.quorum or 1, self.rule.fewest_clients(given_f))
        needed, name = max(self.min_available_nodes, fewest), self.describe_rule()
        deadline = time.monotonic() + self.wait_seconds
        nodes = sorted(grid.get_node_ids())
        if len(nodes) < needed and self.wait_seconds:
            log.warning("%s needs %d nodes and has %d; waiting %g s", name, needed, len(nodes), self.wait_seconds)
            while len(nodes := sorted(grid.get_node_ids())) < needed:
                if time.monotonic() > deadline:
                    raise InputError(f"{name} needs at least {needed} nodes, but only {len(nodes)} connected")
                time.sleep(0.2)
        count = max(int(fraction * len(nodes)), fewest)
        self.expect(kind, min(count, len(nodes)), len(nodes))
        count = max(count, self.choices.needed(kind, count), self.rule.fewest_clients(self.rule.f or 0))
        random = stream(self.seed, Purpose.SAMPLING, int(kind == MessageType.EVALUATE), server_round)
        return [nodes[k] for k in sorted(random.permutation(len(nodes))[:count])]
