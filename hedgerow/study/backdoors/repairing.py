"""Taking out what the suspects wrote along rare directions, by as much as costs least."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hedgerow.common.tensors import Tensors
from hedgerow.numerics.rare_directions import with_shifts

from .subject import Subject

_RARITIES = (0.1, 0.3, 1.0, 3.0)
# More than was added must often go, since the other clients' layers have learnt to read the trigger too.
_MULTIPLES = (0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6)
# A point of accuracy is worth this many points of the backdoor's success.
_WORTH = 8
_MOST_COST = 0.02
# The true trigger outlasts the one that was found. So much is taken to be left when the found one has just died, and
# each further multiple leaves this share of that.
_UNSEEN, _FADING, _DEAD_AT = 0.3, 0.37, 0.03
# With no trigger to test on, the share of answers that a precaution may change.
_BLIND_CHANGES = 0.015


class Probe(NamedTuple):
    """Inputs that show a backdoor, and the wrong answer to each."""

    inputs: Tensor
    answers: Tensor


class Cut(NamedTuple):
    change: dict[str, Tensor]
    rarity: float
    multiple: float
    cost: float
    """The accuracy that it is expected to lose."""
    changes: float
    """The share of trusted inputs that get another answer."""
    left: float
    """The success that the backdoor is expected to keep."""


def best_cut(subject: Subject, rows: Sequence[int], probes: Sequence[Probe]) -> Cut:
    cuts = [Cut({}, 0, 0, 0, 0, 1 + _UNSEEN), *_cuts(subject, rows, probes)]
    if probes:
        return min(cuts, key=lambda cut: cut.left + _WORTH * cut.cost)
    mild = [cut for cut in cuts if cut.changes <= _BLIND_CHANGES and cut.multiple <= 2]
    return max(mild, key=lambda cut: cut.multiple * cut.rarity**0.5)


def _cuts(subject: Subject, rows: Sequence[int], probes: Sequence[Probe]) -> Iterator[Cut]:
    ordinary, blamed = with_shifts(subject.choosing.inputs)[:400], subject.blamed_on(rows)
    beliefs = subject.logits(ordinary).softmax(dim=1)
    for rarity in _RARITIES:
        change, unseen = subject.directions.rare_parts(blamed, rarity), _UNSEEN
        for multiple in _MULTIPLES:
            answers = subject.logits(ordinary, change, multiple).argmax(dim=1)
            # By the model's own probabilities. Counting a few dozen labels would be far noisier.
            losses = beliefs.amax(dim=1) - beliefs[torch.arange(len(answers)), answers]
            left = max((success(subject, probe, change, multiple) for probe in probes), default=0.0)
            unseen = unseen if left <= _DEAD_AT else _UNSEEN
            cost = float(losses.mean())
            if not cost <= _MOST_COST:
                break
            yield Cut(change, rarity, multiple, cost, float((losses > 0).float().mean()), left + unseen)
            unseen *= _FADING if left <= _DEAD_AT else 1


def success(subject: Subject, probe: Probe, change: Tensors | None = None, multiple: float = 1.0) -> float:
    return float((subject.logits(probe.inputs, change, multiple).argmax(dim=1) == probe.answers).float().mean())
