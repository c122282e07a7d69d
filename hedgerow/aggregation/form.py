"""A client's reply, and the arrays that a round's replies must hold."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from hedgerow.common.errors import excerpt

from .stages import Malformed

H = TypeVar("H", bound=Hashable)
Arrays = Mapping[str, np.ndarray]
Storage = tuple[str, np.dtype]
"""An array's type as its sender named it, and as its bytes have it. Neither need be the type that it is read in."""


@dataclass
class Reply:
    """What a client sent, once its bytes have been read."""

    arrays: dict[str, np.ndarray]
    samples: float | None = None
    is_delta: bool = False
    """Whether the arrays are a change already, and not new weights."""
    storage: Mapping[str, Storage] = field(default_factory=dict)
    payload: object = None
    """In place of the arrays: what the stages made of the update."""


def commonest(votes: Iterable[H]) -> H | None:
    """What more than half of the votes are, if anything."""
    counts = Counter(votes)
    return next((vote for vote, count in counts.items() if 2 * count > counts.total()), None)


@dataclass
class Form:
    model: Arrays
    """What the server sent."""
    shapes: dict[str, tuple[int, ...]]
    types: dict[str, np.dtype]
    storage: dict[str, Storage] = field(default_factory=dict)
    is_exact: bool = False
    """Whether a reply must have these very types."""

    @classmethod
    def of_model(cls, model: Arrays) -> "Form":
        """Hedgerow's own clients send exactly what they were sent."""
        shapes, types = ({key: getattr(array, part) for key, array in model.items()} for part in ("shape", "dtype"))
        return cls(model, shapes, types, is_exact=True)

    @classmethod
    def agreed(cls, replies: Collection[Reply], model: Arrays) -> "Form":
        """FedAvg asks only that an app's replies agree with each other.

        So this has the keys, shapes and types of most replies, and the model's keys and shapes if there is no majority.
        """
        outlines = [frozenset((key, array.shape) for key, array in reply.arrays.items()) for reply in replies]
        if (outline := commonest(outlines)) is None:
            outline = frozenset((key, array.shape) for key, array in model.items())
        voters, shapes = [reply for reply, own in zip(replies, outlines, strict=True) if own == outline], dict(outline)
        order = model if shapes.keys() <= model.keys() else Counter(tuple(r.arrays) for r in voters).most_common()[0][0]
        form = cls(model, {key: shapes[key] for key in order if key in shapes}, {})
        for key in form.shapes:
            votes = [(reply.arrays[key].dtype, reply.storage[key]) for reply in voters]
            if (winner := commonest(votes)) is None:
                is_complex = key in model and model[key].dtype.kind == "c"
                common = np.result_type(*[dtype for dtype, _ in votes if is_complex or dtype.kind != "c"] or [float])
                winner = common, (str(common), common)
            form.types[key], form.storage[key] = winner
        return form

    def check(self, reply: Reply) -> Reply:
        """The reply, if it has this form."""
        for key, shape in self.shapes.items():
            if (array := reply.arrays.get(key)) is None:
                raise Malformed(f"array {key!r} is missing")
            if array.shape != shape:
                raise Malformed(f"array {key!r} has shape {excerpt(array.shape, 60)}, not {shape}")
            if array.dtype != self.types[key] and not self._can_convert(key, array):
                raise Malformed(f"array {key!r} has dtype {array.dtype}, not {self.types[key]}")
        if len(reply.arrays) > len(self.shapes):
            extra = next(key for key in reply.arrays if key not in self.shapes)
            whose = "" if self.is_exact else " that most nodes return"
            raise Malformed(f"array {excerpt(extra, 40)!r} is not in the model{whose}")
        return reply

    def _can_convert(self, key: str, array: np.ndarray) -> bool:
        kind, usual = array.dtype.kind, self.types[key].kind
        truncated = kind in "iub" and usual == self.model.get(key, array).dtype.kind == "f"
        return not self.is_exact and (kind == usual or not (truncated or kind == "c"))
