"""Checks each reply alone, so that no malformed one can end a round or reach a rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from hedgerow.aggregation.updates import Updates
from hedgerow.common import protocol
from hedgerow.common.errors import excerpt
from hedgerow.common.layout import Layout

from .arrays import values_of

MAX_SAMPLES = 10**12
MAX_METRICS = 64

T = TypeVar("T")
Answer = RecordDict | Error


class Malformed(Exception):
    """Why a reply is dropped."""


def senders(requests: Sequence[Message], replies: Sequence[Message]) -> list[int | None]:
    """The node that each reply counts for; None if it answers no request.

    A sender can forge its node id, so a reply belongs to the node whose request it answers. Only requests that no
    Grid has numbered are matched by sender.
    """
    asked = {request.metadata.message_id: request.metadata.dst_node_id for request in requests}
    if "" not in asked:
        return [asked.get(reply.metadata.reply_to_message_id) for reply in replies]
    nodes = {request.metadata.dst_node_id for request in requests}
    return [node if (node := reply.metadata.src_node_id) in nodes else None for reply in replies]


def match_replies(requests: Sequence[Message], replies: Iterable[Message]) -> dict[int, list[Answer]]:
    """The answers of each node that was asked, in order of node id."""
    replies = list(replies)
    matched: dict[int, list[Answer]] = {node: [] for node in sorted(r.metadata.dst_node_id for r in requests)}
    for node, reply in zip(senders(requests, replies), replies, strict=True):
        if node is not None:
            matched[node].append(reply.error if reply.has_error() else reply.content)
    return matched


def read_each(
    replies: Mapping[int, Sequence[Answer]], read: Callable[[RecordDict], T]
) -> tuple[dict[int, T], dict[int, str]]:
    """What `read` makes of each node's one reply, and why the other nodes are dropped."""
    accepted: dict[int, T] = {}
    dropped: dict[int, str] = {}
    for node, answers in replies.items():
        try:
            if len(answers) != 1:
                raise Malformed(f"it replied {len(answers)} times" if answers else "no reply")
            if isinstance(answer := answers[0], Error):
                raise Malformed(f"error: {excerpt(answer.reason)}")
            accepted[node] = read(answer)
        except Malformed as reason:
            dropped[node] = str(reason)
    return accepted, dropped


def screen(
    replies: Mapping[int, Sequence[Answer]],
    model: Mapping[str, np.ndarray],
    layout: Layout,
    samples_key: str = protocol.SAMPLES,
    *,
    consume: bool = False,
) -> Updates:
    """The well-formed replies as deltas from `model`, in the server's own key order.

    With `consume` each reply's arrays are removed as its row is written, so that a round is never in memory twice.
    """
    accepted, dropped = read_each(
        replies, lambda content: (_read_arrays(content, model), read_kind(content), read_metrics(content, samples_key))
    )
    precision = np.float64 if any(array.dtype == np.float64 for array in model.values()) else np.float32
    matrix = np.empty((len(accepted), layout.size), precision)
    updates = Updates(list(accepted), torch.from_numpy(matrix), dropped=dropped)
    for row, node in zip(matrix, updates.ids, strict=True):
        arrays, kind, (samples, metrics) = accepted.pop(node)
        if consume:
            only_arrays(cast(RecordDict, replies[node][0])).clear()
        with np.errstate(all="ignore"):
            for slot in layout.slots:
                array, target = arrays[slot.key], row[slot.columns].reshape(slot.shape)
                if kind == protocol.DELTA:
                    target[...] = array
                else:
                    np.subtract(array, model[slot.key], out=target, dtype=np.result_type(array, precision))
        updates.metrics[node] = metrics
        if samples is not None:
            updates.samples[node] = samples
    return updates


def read_metrics(content: RecordDict, samples_key: str = protocol.SAMPLES) -> tuple[int | None, dict[str, float]]:
    """The claimed sample count, if any, and the finite scalar metrics."""
    claims = {key: value for record in records_in(content, MetricRecord).values() for key, value in record.items()}
    samples = claims.pop(samples_key, None)
    if samples is not None and (isinstance(samples, list) or not 1 <= samples <= MAX_SAMPLES or samples % 1):
        raise Malformed(f"its sample count is {excerpt(samples, 40)}")
    scalars = [(key, value) for key, value in claims.items() if not isinstance(value, list) and abs(value) < 1e300]
    return None if samples is None else int(samples), {key: float(value) for key, value in scalars[:MAX_METRICS]}


def records_in(content: RecordDict, kind: type[T]) -> dict[str, T]:
    """As Flower's `metric_records` and its like, which are slow to build."""
    return {name: record for name, record in content.items() if kind in type(record).__mro__}  # pyright: ignore


def read_kind(content: RecordDict) -> str:
    kinds = [record[protocol.KIND] for record in records_in(content, ConfigRecord).values() if protocol.KIND in record]
    if kinds not in ([], [protocol.WEIGHTS], [protocol.DELTA]):
        raise Malformed(f"its kind of update is {excerpt(kinds, 40)}")
    return str(kinds[0]) if kinds else protocol.WEIGHTS


def only_arrays(content: RecordDict) -> ArrayRecord:
    records = list(records_in(content, ArrayRecord).values())
    if len(records) != 1:
        raise Malformed(f"it holds {len(records)} array records, not one")
    return records[0]


def read_array(key: str, stored: Array) -> np.ndarray:
    if stored.stype != "numpy.ndarray":
        raise Malformed(f"array {excerpt(key, 80)!r} is unreadable: it is stored as {excerpt(stored.stype, 40)!r}")
    try:
        return values_of(stored)
    except ValueError as error:
        raise Malformed(f"array {excerpt(key, 80)!r} is unreadable: {error}") from None


def _read_arrays(content: RecordDict, model: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    record = only_arrays(content)
    for key in model:
        if key not in record:
            raise Malformed(f"array {key!r} is missing")
    arrays: dict[str, np.ndarray] = {}
    for key, stored in record.items():
        if key not in model:
            raise Malformed(f"array {excerpt(key, 40)!r} is not in the model")
        array = arrays[key] = read_array(key, stored)
        if array.shape != model[key].shape:
            raise Malformed(f"array {key!r} has shape {excerpt(array.shape, 60)}, not {model[key].shape}")
        if array.dtype != model[key].dtype:
            raise Malformed(f"array {key!r} has dtype {array.dtype}, not {model[key].dtype}")
    return arrays
