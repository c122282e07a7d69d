"""The server's half of compression in a Flower app."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from flwr.app import Array

from hedgerow.aggregation.stages import Malformed
from hedgerow.aggregation.trail import NOTHING, Trail, mark_of
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics import one_bit

from .arrays import array_like
from .envelope import MOVED, SAME, Envelope, Large, joined, large_in, opened, parted, sealed

Arrays = Mapping[str, Array]
UNWRAPPED = "is it wrapped in hedgerow.compressed?"


class CompressedLink:
    """The model moves in steps of one bit for each value. An array that the strategy leaves as it is stays exact."""

    def __init__(self) -> None:
        self.model: dict[str, Array] = {}
        self.holds: dict[Hashable, int] = {}
        """The mark on the trail of each node that has answered."""
        self._large, self._moving = Large(), list[int]()
        self._mark, self._trail, self._is_new = NOTHING, Trail((NOTHING,)), True

    def enter(self, arrays: Arrays) -> None:
        """If the app has changed the model between rounds, every node needs it whole."""
        if not same(arrays, self.model):
            self.model, self._large, self._moving = dict(arrays), large_in(arrays.values()), []
            self._mark = mark_of(joined(self._large.values()))
            self._trail, self.holds = Trail((self._mark,)), dict.fromkeys(self.holds, NOTHING)

    def leave(self, arrays: Arrays) -> dict[str, Array]:
        """The model that takes the place of the strategy's new one."""
        self._is_new, large = False, large_in(arrays.values())
        if list(arrays) != list(self.model) or _shapes(large) != _shapes(self._large):
            self.enter(arrays)
            return self.model
        if moving := [place for place in large if not np.array_equal(large[place], self._large[place])]:
            model = joined(self._large[place] for place in moving)
            if moving != self._moving:
                # A trail over other arrays starts from today's model.
                old, new = self._trail.marks[-1], mark_of(model)
                self.holds = {node: new if mark == old else NOTHING for node, mark in self.holds.items()}
                self._moving, self._trail = moving, Trail((new,))
            self._trail, model = self._trail.moved(model, joined(large[place] for place in moving) - model)
            self._large |= parted(model, self._large, moving)
        self.model = dict(arrays) | {key: Array(self._large[p]) for p, key in enumerate(arrays) if p in large}
        self._mark = mark_of(joined(self._large.values()))
        return self.model

    @property
    def is_idle(self) -> bool:
        """Whether the model has no array to compress."""
        return not self._large

    def envelope(self, seat: int, server_round: int) -> Envelope:
        seed = int(stream(self._mark, Purpose.STAGE, seat, server_round).integers(2**63))
        return Envelope(b"", self._mark, seed)

    def request(self, node: Hashable, envelope: Envelope, *, whole: bool = False) -> dict[str, Array]:
        """In the first round a node may have the model already, so it is asked before it is sent one."""
        latest = self._trail.marks[-1]
        steps = None if whole else self._trail.between(self.holds.get(node, latest * self._is_new), latest)
        if steps is None:
            return sealed(self.model, {}, envelope)
        markers = {place: MOVED if place in self._moving else SAME for place in self._large}
        return sealed(self.model, markers, envelope._replace(body=b"".join(steps)))

    def answered(self, node: Hashable) -> None:
        self.holds[node] = self._trail.marks[-1]

    def restored(self, reply: Arrays, sent: Envelope, is_delta: bool = False) -> dict[str, Array]:
        """The reply with its arrays whole. The model gives every size. Raises `Malformed`."""
        try:
            arrays, envelope = opened(reply)
        except ValueError as error:
            raise Malformed(f"its compressed update is unreadable: {error}") from None
        if envelope is None:
            raise Malformed(f"its update is not compressed; {UNWRAPPED}")
        places = {key: place for place, key in enumerate(self.model) if place in self._large}
        marked = {key: places[key] for key, array in arrays.items() if key in places and array.data in (MOVED, SAME)}
        moved = [place for key, place in marked.items() if arrays[key].data == MOVED]
        length = sum(self._large[place].size for place in moved)
        if len(envelope.body) != (size := length and one_bit.code_size(length)):
            raise Malformed(f"its compressed update has {len(envelope.body):,} bytes, not {size:,}")
        code = torch.from_numpy(np.frombuffer(envelope.body, np.uint8).copy())
        changes = parted(one_bit.decode(code, length, sent.rotation), self._large, moved) if moved else {}
        with np.errstate(all="ignore"):
            for key, place in marked.items():
                start = np.zeros_like(self._large[place]) if is_delta else self._large[place]
                arrays[key] = array_like(self.model[key], start + changes.get(place, 0))
        return arrays


def same(first: Arrays, second: Arrays) -> bool:
    return list(first) == list(second) and all(first[key].data == second[key].data for key in first)


def _shapes(arrays: Large) -> dict[int, tuple[int, ...]]:
    return {place: array.shape for place, array in arrays.items()}
