"""A model and plugins as they were written for release 0.1.0."""

from dataclasses import field

import numpy as np
import torch
from torch import nn

from hedgerow.attacks import ATTACKS, Attack
from hedgerow.strategies import RULES, Aggregate, Rule


def plain():
    return nn.Sequential(nn.Flatten(), nn.AvgPool1d(4), nn.Linear(16, 10))


class Mixed(nn.Module):
    """A frozen layer, batch norm with its counter, a mask and a running average of its own."""

    def __init__(self):
        super().__init__()
        self.frozen, self.norm, self.out = nn.Linear(64, 6).requires_grad_(False), nn.BatchNorm1d(6), nn.Linear(6, 10)
        self.register_buffer("mask", torch.tensor([1.0, 1, 0, 1, 1, 1]))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.level.lerp_(x.mean(), 0.1)
        return self.out(self.norm(self.frozen(x.flatten(1))) * self.mask)


@RULES.register("released-smoothing")
class Smoothing(Rule):
    last: torch.Tensor | None = field(default=None, init=False)

    def reduce(self, updates):
        self.last = updates.median(dim=0).values + (0 if self.last is None else self.last / 2)
        return Aggregate(self.last.clone(), np.full(len(updates), 1 / len(updates)))

    def state(self):
        return {} if self.last is None else {"last": self.last}

    def restore(self, state):
        self.last = state.get("last")


@ATTACKS.register("released-scaling")
class Scaling(Attack):
    """It reads the client that it is mixed into."""

    def on_update(self, update, random):
        update[: self.layout.trained] *= -self.settings.local_steps
