"""The replies in somebody's own Flower app, which may send whatever FedAvg accepts.

FedAvg asks only that replies agree with each other. So most replies set a round's form, and the others are dropped.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, MetricRecord, RecordDict

from hedgerow.common import protocol
from hedgerow.common.errors import excerpt

from .arrays import stored_type
from .screening import MAX_SAMPLES, Malformed, only_arrays, read_array, read_kind, records_in

H = TypeVar("H", bound=Hashable)


@dataclass
class Reply:
    stored: Mapping[str, Array]
    arrays: dict[str, np.ndarray]
    weight: float | None
    is_delta: bool = False

    @classmethod
    def of_arrays(cls, stored: Mapping[str, Array], weight: Any, is_delta: bool = False) -> "Reply":
        return cls(stored, {key: read_array(key, a) for key, a in stored.items()}, checked_weight(weight), is_delta)

    @classmethod
    def of_content(cls, content: RecordDict, weight_key: str) -> "Reply":
        weight = metrics_of(content).get(weight_key)
        return cls.of_arrays(dict(only_arrays(content)), weight, read_kind(content) == protocol.DELTA)


def metrics_of(content: RecordDict) -> dict[str, Any]:
    return {key: value for record in records_in(content, MetricRecord).values() for key, value in record.items()}


def checked_weight(weight: Any) -> float | None:
    if weight is not None and not (isinstance(weight, int | float | np.number) and 0 < weight <= MAX_SAMPLES):
        raise Malformed(f"its sample count is {excerpt(weight, 40)}")
    return None if weight is None else float(weight)


def majority(votes: Iterable[H]) -> H | None:
    """What more than half of the votes are, if anything."""
    counts = Counter(votes)
    return next((vote for vote, count in counts.items() if 2 * count > counts.total()), None)


@dataclass
class Form:
    """The arrays that a round's replies must hold."""

    shapes: dict[str, tuple[int, ...]]
    types: dict[str, np.dtype]
    examples: dict[str, Array]
    """For each key, an array that is stored as the result will be."""

    @classmethod
    def agreed(cls, replies: Iterable[Reply], model: Mapping[str, np.ndarray]) -> "Form":
        """The keys, shapes and types of most replies; the model's keys and shapes where there is no majority."""
        replies = list(replies)
        outlines = [frozenset((key, array.shape) for key, array in reply.arrays.items()) for reply in replies]
        if (outline := majority(outlines)) is None:
            outline = frozenset((key, array.shape) for key, array in model.items())
        voters, shapes = [reply for reply, own in zip(replies, outlines, strict=True) if own == outline], dict(outline)
        order = model if shapes.keys() <= model.keys() else Counter(tuple(r.arrays) for r in voters).most_common()[0][0]
        form = cls({key: shapes[key] for key in order if key in shapes}, {}, {})
        for key in form.shapes:
            # The result is stored as the winner is, and bfloat16 is read as float32, so those types are voted on too.
            votes = [(r.arrays[key].dtype, r.stored[key].dtype, stored_type(r.stored[key])) for r in voters]
            if (winner := majority(votes)) is not None:
                form.types[key], form.examples[key] = winner[0], voters[votes.index(winner)].stored[key]
            else:
                real = [
                    dtype for dtype, *_ in votes if dtype.kind != "c" or model.get(key, np.zeros(0)).dtype.kind == "c"
                ]
                form.types[key] = np.result_type(*real or [float])
                form.examples[key] = Array(np.zeros(0, form.types[key]))
        return form

    def misfits(self, replies: Mapping[int, Reply], model: Mapping[str, np.ndarray]) -> dict[int, str]:
        """Why each reply that is not of this form is dropped."""
        return {node: reason for node, reply in replies.items() if (reason := self._misfit(reply.arrays, model))}

    def _misfit(self, arrays: Mapping[str, np.ndarray], model: Mapping[str, np.ndarray]) -> str | None:
        for key, shape in self.shapes.items():
            if key not in arrays:
                return f"array {key!r} is missing"
            array, usual = arrays[key], self.types[key]
            if array.shape != shape:
                return f"array {key!r} has shape {excerpt(array.shape, 60)}, not {shape}"
            if array.dtype.kind != usual.kind:
                truncated = array.dtype.kind in "iub" and usual.kind == model.get(key, array).dtype.kind == "f"
                if truncated or array.dtype.kind == "c":
                    return f"array {key!r} has dtype {array.dtype}, not {usual}"
        if len(arrays) > len(self.shapes):
            extra = next(key for key in arrays if key not in self.shapes)
            return f"array {excerpt(extra, 40)!r} is not in the model that most nodes return"
        return None
