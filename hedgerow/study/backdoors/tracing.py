"""Which clients' updates made the model answer as it does on some inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .subject import Subject

_RARITY, _STEP = 0.3, 0.05


class Blame(NamedTuple):
    """A value for each client."""

    pushes: Tensor
    """How much further it raised the model's answer on these inputs than on trusted ones, in logits."""
    scores: Tensor
    """The same in standard deviations of its push on trusted inputs."""
    named: Tensor
    bar: float

    @property
    def rows(self) -> list[int]:
        return self.named.nonzero().flatten().tolist()


def blame(subject: Subject, inputs: Tensor, share: float = 0.18) -> Blame:
    """The inputs are judged together, and those of each answer apart, in case they have several causes.

    Honest clients react to a trigger too, though far less. So a suspect must reach this `share` of the worst.
    """
    answers, ordinary = subject.logits(inputs).argmax(dim=1), subject.unfitted
    both = torch.cat([inputs, ordinary])
    base, rare = subject.logits(both), subject.directions.rare_parts(subject.sums, _RARITY)
    pushes, spreads = [], []
    for row in range(len(subject.clients)):
        lean = (base - subject.logits(both, {key: part[row] for key, part in rare.items()}, _STEP)) / _STEP
        own, usual = (lean - lean.mean(dim=1, keepdim=True)).split([len(inputs), len(ordinary)])
        pushes.append(own[torch.arange(len(own)), answers] - usual.mean(dim=0)[answers])
        spreads.append(usual.std(dim=0)[answers])
    push, spread = torch.stack(pushes).nan_to_num(0, 0, 0), torch.stack(spreads).nan_to_num(0, 0, 0)
    # A client that the rule all but ignored has nothing to measure its push by.
    score = push / spread.clamp(min=1e-4)
    groups = [answers >= 0, *(answers == answer for answer in answers.unique())]
    found = [_judged(push[:, group], score[:, group], share) for group in groups]
    best = torch.stack([own.scores * own.named for own in found]).argmax(dim=0, keepdim=True)
    columns = (torch.stack(column).gather(0, best)[0] for column in zip(*(own[:3] for own in found), strict=True))
    return Blame(next(columns), next(columns), next(columns), found[0].bar)


def _judged(pushes: Tensor, scores: Tensor, share: float) -> Blame:
    # Ordinary mistakes are chosen for being odd, so the bar does not fall to zero as they grow in number.
    bar = 2.5 + 3.5 / scores.shape[1] ** 0.5
    push, score = pushes.median(dim=1).values, scores.median(dim=1).values
    weight = (push * score).clamp(min=0).sqrt() * (score > bar)
    return Blame(push, score, weight > share * weight.max(), bar)
