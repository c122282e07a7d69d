"""Reading what a node sent in Flower's records. Each function raises `Malformed` for what it cannot read."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from hedgerow.aggregation.form import Reply
from hedgerow.aggregation.screener import sample_count
from hedgerow.aggregation.stages import Malformed
from hedgerow.common import protocol
from hedgerow.common.errors import excerpt

from .arrays import BFLOAT16, NUMPY, storage_of, values_of
from .messages import Answer, answer_in

T = TypeVar("T")


def only_reply(replies: Sequence[Message]) -> Message:
    """A node's one reply, which has content."""
    if len(replies) > 1:
        raise Malformed(f"it replied {len(replies)} times")
    content_of(answer_in(replies[0]) if replies else None)
    return replies[0]


def content_of(answer: Answer | None) -> RecordDict:
    if answer is None:
        raise Malformed("no reply")
    if isinstance(answer, Error):
        raise Malformed(f"error: {excerpt(answer.reason)}")
    return answer


def read_content(content: RecordDict, samples_key: str = protocol.SAMPLES) -> Reply:
    kinds = [record[protocol.KIND] for record in records_in(content, ConfigRecord).values() if protocol.KIND in record]
    if kinds not in ([], [protocol.WEIGHTS], [protocol.DELTA]):
        raise Malformed(f"its kind of update is {excerpt(kinds, 40)}")
    return read_arrays(only_arrays(content), metrics_of(content).get(samples_key), kinds == [protocol.DELTA])


def says_delta(content: RecordDict) -> bool:
    return any(record.get(protocol.KIND) == protocol.DELTA for record in records_in(content, ConfigRecord).values())


def read_arrays(stored: Mapping[str, Array], samples: Any = None, is_delta: bool = False) -> Reply:
    arrays, storage = {}, {}
    for key, array in stored.items():
        arrays[key] = _read_array(key, array)
        storage[key] = storage_of(array) if array.dtype == BFLOAT16 else (array.dtype, arrays[key].dtype)
    return Reply(arrays, sample_count(samples), is_delta, storage)


def _read_array(key: str, stored: Array) -> np.ndarray:
    if stored.stype != NUMPY:
        raise Malformed(f"array {excerpt(key, 80)!r} is unreadable: it is stored as {excerpt(stored.stype, 40)!r}")
    try:
        return values_of(stored)
    except ValueError as error:
        raise Malformed(f"array {excerpt(key, 80)!r} is unreadable: {error}") from None


def only_arrays(content: RecordDict) -> ArrayRecord:
    records = list(records_in(content, ArrayRecord).values())
    if len(records) != 1:
        raise Malformed(f"it holds {len(records)} array records, not one")
    return records[0]


def metrics_of(content: RecordDict) -> dict[str, Any]:
    return {key: value for record in records_in(content, MetricRecord).values() for key, value in record.items()}


def records_in(content: RecordDict, kind: type[T]) -> dict[str, T]:
    """As Flower's `metric_records` and its like, which are slow to build."""
    return {name: record for name, record in content.items() if kind in type(record).__mro__}  # pyright: ignore
