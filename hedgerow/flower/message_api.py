"""`protect` for the strategies of `flwr.serverapp.strategy`. These classes are mixed into the strategy's own."""

# pyright: reportAttributeAccessIssue=false
import copy
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from .messages import expire_after
from .metrics import alike, median_of
from .protection import Average, Protected, Protection
from .replies import Reply
from .screening import Answer, read_each, senders
from .start import CheckedStart

log = logging.getLogger("flwr")

AGGREGATE = "aggregate_train"

Aggregated = tuple[ArrayRecord | None, MetricRecord | None]


class Screened(Protected):
    """Runs before the strategy's own methods."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        server_round = self.protection.start_round(server_round, arrays)
        requests = super().configure_train(server_round, arrays, config, grid)
        return _noted(self.protection, MessageType.TRAIN, requests, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        protection, replies = self.protection, list(replies)
        server_round = protection.numbered(server_round)
        messages, dropped = _by_node(protection, MessageType.TRAIN, replies)
        protection.expect(MessageType.TRAIN, len(messages) + len(dropped))
        if protection.overridden:
            read, unreadable = _read(protection, messages)
            order, unfit = protection.admit(read)
            dropped |= unreadable | unfit
            # Flower's privacy wrappers, and much of apps' own code, pair arrays by their place.
            for node, reply in read.items():
                if order and node not in dropped and list(reply.stored) != order:
                    messages[node] = _holding(messages[node], {key: reply.stored[key] for key in order})
        admitted = _alike(protection, messages, dropped, finite=False)
        own = partial(super().aggregate_train, server_round, _with_errors(protection, admitted, replies))
        return protection.run_round(server_round, len(admitted), dropped, own)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        requests = super().configure_evaluate(self.protection.numbered(server_round), arrays, config, grid)
        return _noted(self.protection, MessageType.EVALUATE, requests, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        protection, replies = self.protection, list(replies)
        server_round = protection.numbered(server_round)
        messages, dropped = _by_node(protection, MessageType.EVALUATE, replies)
        protection.expect(MessageType.EVALUATE, len(messages) + len(dropped))
        admitted = _alike(protection, messages, dropped, finite=True)
        if not protection.can_report(server_round, len(admitted), dropped):
            return None
        return super().aggregate_evaluate(server_round, _with_errors(protection, admitted, replies))

    def summary(self) -> None:
        log.info("\t├──> Protected by %s, in place of the averaging described below", self.protection.describe())
        super().summary()


class InPlaceOfFedAvg:
    """Takes the place of `FedAvg.aggregate_train`."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        average, used = _average(self.protection, server_round, list(replies))
        if average.arrays is None:
            return None, None
        if average.is_flowers:
            return super().aggregate_train(server_round, used)
        metrics = self.train_metrics_aggr_fn([reply.content for reply in used], self.weighted_by_key)
        return ArrayRecord(average.arrays), metrics


class BeforeOwnAverage:
    """Puts the rule's aggregate in every reply, so that any average that the strategy takes gives it back."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        replies = list(replies)
        (arrays, _, _), used = _average(self.protection, server_round, replies)
        if arrays is None:
            return None, None
        errors = [reply for reply in replies if reply.has_error()]
        return super().aggregate_train(server_round, [_holding(reply, arrays) for reply in used] + errors)


class _MetricsFunction:
    """A strategy's `*_aggr_fn`, with the median in place of Flower's mean. The app's own object keeps the mean."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, strategy: Any, owner: type | None = None) -> Any:
        if strategy is None or self.name not in vars(strategy):
            raise AttributeError(self.name)
        function = vars(strategy)[self.name]
        is_default = getattr(function, "__module__", "").startswith("flwr.")
        return median_of if is_default and not strategy.protection.rule.linear else function

    def __set__(self, strategy: Any, function: Any) -> None:
        vars(strategy)[self.name] = function


class Beneath(CheckedStart):
    """Comes after all of the strategy's own classes."""

    train_metrics_aggr_fn = _MetricsFunction()
    evaluate_metrics_aggr_fn = _MetricsFunction()

    @property
    def _defence(self) -> Protection:
        return self.protection


LAST_BASES = (Beneath,)
BEFORE_OTHER_AVERAGES: dict[str, type] = {}


def on_record(function: Any) -> Any:
    """`server_update` and `server_loss` already take an ArrayRecord."""
    return function


def _average(protection: Protection, server_round: int, replies: list[Message]) -> tuple[Average, list[Message]]:
    messages, dropped = _by_node(protection, MessageType.TRAIN, replies)
    read, unreadable = _read(protection, messages)
    dropped = dict.fromkeys(dropped, "the strategy left it out") | unreadable
    average = protection.average(server_round, read, dropped, len(messages))
    return average, [messages[node] for node in average.nodes]


def _noted(protection: Protection, kind: str, requests: Iterable[Message], grid: Grid) -> list[Message]:
    protection.requests[kind] = requests = list(requests)
    expire_after(protection.timeout, requests)
    if asked := {request.metadata.dst_node_id for request in requests}:
        protection.expect(kind, len(asked), len(list(grid.get_node_ids())))
    return list(requests)


def _by_node(protection: Protection, kind: str, replies: list[Message]) -> tuple[dict[int, Message], dict[int, str]]:
    """Each node's one reply with content, in order of arrival, and why the other nodes are dropped."""
    requests = protection.requests.get(kind)
    nodes = [reply.metadata.src_node_id for reply in replies] if requests is None else senders(requests, replies)
    answers: dict[int, list[Answer]] = {request.metadata.dst_node_id: [] for request in requests or []}
    for node, reply in zip(nodes, replies, strict=True):
        if node is not None:
            answers.setdefault(node, []).append(reply.error if reply.has_error() else reply.content)
    sound, dropped = read_each(answers, lambda content: content)
    return {node: reply for node, reply in zip(nodes, replies, strict=True) if node in sound}, dropped


def _with_errors(protection: Protection, admitted: list[Message], replies: list[Message]) -> list[Message]:
    """The strategy may count errors. But a privacy wrapper gives up a round for one, and Flower 1.21 fails on all."""
    return admitted + [reply for reply in replies if admitted and not protection.wrapped and reply.has_error()]


def _read(protection: Protection, messages: Mapping[int, Message]) -> tuple[dict[int, Reply], dict[int, str]]:
    key = getattr(protection.strategy, "weighted_by_key", "num-examples")
    return read_each({node: [m.content] for node, m in messages.items()}, lambda c: Reply.of_content(c, key))


def _alike(
    protection: Protection, messages: dict[int, Message], dropped: dict[int, str], finite: bool
) -> list[Message]:
    """The messages whose contents are `alike`. The rest are added to `dropped`."""
    contents = {node: message.content for node, message in messages.items() if node not in dropped}
    contents, unlike = alike(contents, getattr(protection.strategy, "weighted_by_key", None), finite=finite)
    dropped |= unlike
    return [messages[n] if c is messages[n].content else _with_content(messages[n], c) for n, c in contents.items()]


def _holding(message: Message, arrays: Mapping[str, Array]) -> Message:
    (name,) = message.content.array_records
    return _with_content(message, RecordDict({**message.content, name: ArrayRecord(dict(arrays))}))


def _with_content(message: Message, content: RecordDict) -> Message:
    message = copy.copy(message)
    message.content = content
    return message
