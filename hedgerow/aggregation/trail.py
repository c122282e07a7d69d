"""A model that moves in steps of one bit for each value, so that whoever holds an earlier one can rebuild it exactly.

A model is known by its mark, which is a digest of its values. All vectors here are float32 on the host.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics import one_bit

NOTHING, BUILT = 0, 1
"""In place of a mark: no model, and the one that anybody can build from the seed."""
# Any more would be longer than the model itself.
MOST_STEPS = 31
# Processors draw a model's first values with slightly different rounding, which is far less than half of this.
_GRID = 2.0**-16


def mark_of(model: Tensor) -> int:
    """It fits Flower's integers, and is neither `NOTHING` nor `BUILT`."""
    digest = hashlib.sha256(model.cpu().contiguous().numpy().astype("<f4", copy=False).data).digest()
    return int.from_bytes(digest[:8], "little") >> 1 | 2


@dataclass(frozen=True)
class Trail:
    """The latest steps. Step k leads from the model of mark k to the next, and the last mark is today's model."""

    marks: tuple[int, ...]
    steps: tuple[bytes, ...] = ()

    @classmethod
    def from_built(cls, built: Tensor) -> tuple["Trail", Tensor]:
        """The model on a fine grid. The first step says which values are odd there, and so undoes others' rounding."""
        with np.errstate(all="ignore"):
            odd = np.packbits(np.rint(built.numpy() / _GRID) % 2 == 1).tobytes()
        step = odd.ljust(one_bit.code_size(len(built)), b"\0")
        model = _taken(built, BUILT, step)
        return cls((BUILT, mark_of(model)), (step,)), model

    def moved(self, model: Tensor, wanted: Tensor) -> tuple["Trail", Tensor]:
        """One more step, which is about `wanted`, and the model that it leads to. It is exact where that overflows."""
        step = one_bit.encode(wanted, _rotation(self.marks[-1])).numpy().tobytes()
        if not (after := _taken(model, self.marks[-1], step)).isfinite().all():
            return Trail((mark_of(after := model + wanted),)), after
        return Trail((*self.marks[-MOST_STEPS:], mark_of(after)), (*self.steps, step)[-MOST_STEPS:]), after

    def between(self, held: int, wanted: int) -> Sequence[bytes] | None:
        """The steps from one model to another, if the trail has them."""
        if held == wanted:
            return ()
        places = {mark: place for place, mark in enumerate(self.marks)}
        is_known = held in places and places[held] < places.get(wanted, -1)
        return self.steps[places[held] : places[wanted]] if is_known else None

    def state(self) -> dict[str, Tensor]:
        steps = np.frombuffer(b"".join(self.steps), np.uint8)
        return {"marks": torch.tensor(self.marks), "steps": torch.from_numpy(steps.copy())}

    @classmethod
    def restored(cls, state: Mapping[str, Tensor], length: int) -> "Trail":
        return cls(tuple(state["marks"].tolist()), _split(state["steps"].cpu().numpy().tobytes(), length))


def rebuilt(model: Tensor, mark: int, steps: bytes) -> tuple[Tensor, int]:
    """The model after these steps, which are joined, and its mark. Raises ValueError if they cannot be its steps."""
    for step in _split(steps, len(model)):
        mark = mark_of(model := _taken(model, mark, step))
    return model, mark


def _split(steps: bytes, length: int) -> tuple[bytes, ...]:
    size = one_bit.code_size(length)
    if len(steps) % size or len(steps) > MOST_STEPS * size:
        raise ValueError(f"{len(steps):,} bytes are not up to {MOST_STEPS} steps of {size:,}")
    return tuple(steps[start : start + size] for start in range(0, len(steps), size))


def _taken(model: Tensor, mark: int, step: bytes) -> Tensor:
    code = np.frombuffer(step, np.uint8)
    if mark != BUILT:
        return model + one_bit.decode(torch.from_numpy(code.copy()), len(model), _rotation(mark))
    odd = np.unpackbits(code, count=len(model))
    nearest = 2 * np.rint((model.numpy().astype(np.float64) / _GRID - odd) / 2) + odd
    return torch.from_numpy((nearest * _GRID).astype(np.float32))


def _rotation(mark: int) -> np.random.Generator:
    return stream(mark, Purpose.STAGE)
