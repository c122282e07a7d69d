"""`protect(..., compression="auto")` for the strategies of `flwr.serverapp.strategy`."""

# pyright: reportAttributeAccessIssue=false
from collections.abc import Iterable
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from hedgerow.aggregation.stages import Malformed
from hedgerow.common.errors import excerpt

from .compressed_link import UNWRAPPED, same
from .envelope import LACKS_MODEL, Envelope
from .messages import match_replies
from .protection import Protection
from .replies import only_arrays, says_delta


class _Sent(NamedTuple):
    record: str
    envelope: Envelope


class Compressing:
    """The strategy's first base, so that the screening and the app's own code see whole arrays."""

    def configure_train(self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> Any:
        self.protection.compressing().enter(arrays)
        requests = super().configure_train(server_round, arrays, config, grid)
        return _Exchange.begin(self.protection, MessageType.TRAIN, server_round, requests, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        arrays, metrics = super().aggregate_train(server_round, _finished(self.protection, MessageType.TRAIN, replies))
        return arrays and ArrayRecord(self.protection.compressed(self, dict(arrays))), metrics

    def configure_evaluate(self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> Any:
        requests = super().configure_evaluate(server_round, arrays, config, grid)
        return _Exchange.begin(self.protection, MessageType.EVALUATE, server_round, requests, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return super().aggregate_evaluate(server_round, _finished(self.protection, MessageType.EVALUATE, replies))


def _finished(protection: Protection, kind: str, replies: Iterable[Message]) -> Iterable[Message]:
    exchange = protection.exchanges.pop(kind, None)
    return exchange.finish(list(replies)) if exchange else replies


class _Exchange(NamedTuple):
    protection: Protection
    kind: str
    grid: Grid
    sent: dict[int, _Sent]

    @classmethod
    def begin(
        cls, protection: Protection, kind: str, server_round: int, requests: list[Message], grid: Grid
    ) -> list[Message]:
        """A request that the strategy gave other arrays than the model's goes as it is."""
        link, sent = protection.compressing(), {}
        for seat, request in enumerate([] if link.is_idle else sorted(requests, key=_node)):
            records = request.content.array_records
            if (name := next((name for name in records if same(records[name], link.model)), None)) is not None:
                sent[_node(request)] = _Sent(name, envelope := link.envelope(seat, protection.numbered(server_round)))
                short = ArrayRecord(link.request(_node(request), envelope))
                request.content = RecordDict({**request.content, name: short})
        protection.exchanges[kind] = cls(protection, kind, grid, sent)
        return requests

    def finish(self, replies: list[Message]) -> list[Message]:
        """Nodes that lack the model are sent it whole, and are waited for once more."""
        requests = self.protection.requests[self.kind]
        answers = match_replies(requests, replies)
        lacking = {node for node in self.sent if any(map(_lacks_model, answers[node]))}
        if again := [self._whole(request) for request in requests if _node(request) in lacking]:
            requests[:] = [*(request for request in requests if _node(request) not in lacking), *again]
            answers |= match_replies(again, self.grid.send_and_receive(again, timeout=self.protection.timeout))
        return [self._read(node, reply) for node, own in answers.items() for reply in own]

    def _whole(self, request: Message) -> Message:
        (name, envelope), node, about = self.sent[_node(request)], _node(request), request.metadata
        arrays = ArrayRecord(self.protection.compressing().request(node, envelope, whole=True))
        content = RecordDict({**request.content, name: arrays})
        return Message(content, node, about.message_type, ttl=about.ttl, group_id=about.group_id)

    def _read(self, node: int, reply: Message) -> Message:
        link = self.protection.compressing()
        try:
            if node not in self.sent or (reply.has_error() and node in link.holds):
                return reply
            if reply.has_error():
                raise Malformed(f"{excerpt(reply.error.reason, 120)}; {UNWRAPPED}")
            content = reply.content
            if self.kind == MessageType.TRAIN:
                arrays = link.restored(only_arrays(content), self.sent[node].envelope, says_delta(content))
                content = RecordDict({**content, next(iter(content.array_records)): ArrayRecord(arrays)})
            link.answered(node)
            return Message(content=content, metadata=reply.metadata)  # pyright: ignore[reportCallIssue]
        except Malformed as reason:
            return Message(error=Error(0, str(reason)), metadata=reply.metadata)  # pyright: ignore[reportCallIssue]


def _node(request: Message) -> int:
    return request.metadata.dst_node_id


def _lacks_model(reply: Message) -> bool:
    return reply.has_error() and reply.error.reason == LACKS_MODEL
