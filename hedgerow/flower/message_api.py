"""`protect` for the strategies of `flwr.serverapp.strategy`. These classes are mixed into the strategy's own."""

# pyright: reportAttributeAccessIssue=false
import copy
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from hedgerow.aggregation.form import Reply
from hedgerow.aggregation.screener import Screener

from .compressing_messages import Compressing
from .messages import expire_after
from .metrics import alike, median_of
from .protection import Average, Protected, Protection
from .replies import only_arrays, read_content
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
        messages = _received(protection, MessageType.TRAIN, replies)
        if protection.overridden and (order := protection.admit(messages.read(partial(_read, protection)))):
            messages = messages.read(partial(_in_order, order))
        admitted = _admitted(protection, messages, replies, finite=False)
        return protection.run_round(server_round, messages, partial(super().aggregate_train, server_round, admitted))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        requests = super().configure_evaluate(self.protection.numbered(server_round), arrays, config, grid)
        return _noted(self.protection, MessageType.EVALUATE, requests, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        protection, replies = self.protection, list(replies)
        server_round = protection.numbered(server_round)
        messages = _received(protection, MessageType.EVALUATE, replies)
        admitted = _admitted(protection, messages, replies, finite=True)
        has_quorum = protection.can_report(server_round, messages)
        return super().aggregate_evaluate(server_round, admitted) if has_quorum else None

    def summary(self) -> None:
        log.info("\t├──> Protected by %s, in place of the averaging described below", self.protection.describe())
        super().summary()


class InPlaceOfFedAvg:
    """Takes the place of `FedAvg.aggregate_train`."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        average = _average(self.protection, server_round, replies)
        if average.arrays is None:
            return None, None
        if average.is_flowers:
            return super().aggregate_train(server_round, average.used)
        metrics = self.train_metrics_aggr_fn([reply.content for reply in average.used], self.weighted_by_key)
        return ArrayRecord(average.arrays), metrics


class BeforeOwnAverage:
    """Puts the rule's aggregate in every reply, so that any average that the strategy takes gives it back."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        replies = list(replies)
        arrays, used, _ = _average(self.protection, server_round, replies)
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


COMPRESSING = Compressing
LAST_BASES = (Beneath,)
BEFORE_OTHER_AVERAGES: dict[str, type] = {}


def on_record(function: Any) -> Any:
    """`server_update` and `server_loss` already take an ArrayRecord."""
    return function


def _average(protection: Protection, server_round: int, replies: Iterable[Message]) -> Average:
    messages = protection.received(MessageType.TRAIN, replies)
    messages.dropped = dict.fromkeys(messages.dropped, "the strategy left it out")
    return protection.average(server_round, messages, partial(_read, protection))


def _noted(protection: Protection, kind: str, requests: Iterable[Message], grid: Grid) -> list[Message]:
    protection.requests[kind] = requests = list(requests)
    expire_after(protection.timeout, requests)
    if asked := {request.metadata.dst_node_id for request in requests}:
        protection.expect(kind, len(asked), len(list(grid.get_node_ids())))
    return list(requests)


def _received(protection: Protection, kind: str, replies: list[Message]) -> Screener[Message]:
    messages = protection.received(kind, replies)
    protection.expect(kind, len(messages.kept) + len(messages.dropped))
    return messages


def _read(protection: Protection, message: Message) -> Reply:
    return read_content(message.content, getattr(protection.strategy, "weighted_by_key", "num-examples"))


def _in_order(order: list[str], message: Message) -> Message:
    """Flower's privacy wrappers, and much of apps' own code, pair arrays by their place."""
    arrays = only_arrays(message.content)
    return message if list(arrays) == order else _holding(message, {key: arrays[key] for key in order})


def _admitted(
    protection: Protection, messages: Screener[Message], replies: list[Message], finite: bool
) -> list[Message]:
    """What the strategy's own code sees: the messages whose contents are `alike`, and the errors among `replies`."""
    weight_key, sent = getattr(protection.strategy, "weighted_by_key", None), messages.replies
    contents = alike(messages.read(lambda message: message.content), weight_key, finite=finite)
    admitted = [sent[n] if own is sent[n].content else _with_content(sent[n], own) for n, own in contents.items()]
    # The strategy may count errors. But a privacy wrapper gives up a round for one, and Flower 1.21 fails on all.
    return admitted + [reply for reply in replies if admitted and not protection.wrapped and reply.has_error()]


def _holding(message: Message, arrays: Mapping[str, Array]) -> Message:
    (name,) = message.content.array_records
    return _with_content(message, RecordDict({**message.content, name: ArrayRecord(dict(arrays))}))


def _with_content(message: Message, content: RecordDict) -> Message:
    message = copy.copy(message)
    message.content = content
    return message
