"""A cohort's round with the clients' half of the stages, which is the same on every engine."""

import math
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from hedgerow.aggregation.pipeline import Passage, Pipeline
from hedgerow.attacks import Attack
from hedgerow.attacks.adversary import Orders
from hedgerow.attacks.work import TrainingHooks
from hedgerow.client.client import Client, attack_with
from hedgerow.common.tensors import Tensors
from hedgerow.models.state import Values
from hedgerow.training.work import Carried


class Task(NamedTuple):
    """What the server has sent to a cohort."""

    round: int
    rate: float
    values: Values
    memory: Tensor | None
    """A row for each member, which the turn writes to."""
    broadcast: Tensor | None


class Turn:
    """Leaves each member's update in its row of `out`, by one of `train`, `rehearse` and `attack`."""

    def __init__(self, cohort: Client, stages: Pipeline, task: Task, out: Tensor, start: Tensor | None = None) -> None:
        """`start` is where training begins, if not at the server's model. It depends on data, so no stage is told."""
        self.cohort, self.stages, self.task, self.out = cohort, stages, task, out
        self._work = task.values.weights if start is None else start, task.round, task.rate, out
        reserved = task.memory[:, : stages.reserved] if task.memory is not None and stages.reserved else None
        self.carried = Carried(task.values.statistics, reserved, task.broadcast)
        self.losses: Tensor | None = None

    @cached_property
    def _passages(self) -> dict[int, Passage]:
        task, weights = self.task, self.task.values.weights.clone()
        memories = [None] * len(self.out) if task.memory is None else task.memory
        return {
            shard.client: Passage(self.stages, shard.client, task.round, task.rate, weights, memory)
            for shard, memory in zip(self.cohort.shards, memories, strict=True)
        }

    def train(self) -> None:
        """As honest clients. Private ones withhold all but the update."""
        hooks = TrainingHooks(on_step=self._on_step if self.stages.alters_steps else None)
        self.losses = self.cohort.train(*self._work, self.carried, hooks)
        if self.stages.stages:
            for passage, update in zip(self._passages.values(), self.out, strict=True):
                passage.on_update(update)
        if self.cohort.settings.privacy_noise:
            self.carried.reported = []
            self.losses.fill_(math.nan)

    def _on_step(self, client: int, descent: Tensor, weights: Tensor) -> None:
        self._passages[client].on_step(descent, weights)

    def rehearse(self) -> None:
        """As attackers who want to know their honest updates."""
        self.losses = self.cohort.train(*self._work, self.carried)

    def attack(self, attack: Attack, orders: Orders) -> Tensors | None:
        """Returns the attack's memory, if it was lent."""
        self.losses, lent = attack_with(self.cohort, attack, self._work, self.carried, orders.knowledge, orders.memory)
        return lent

    def payloads(self) -> list[bytes]:
        """What each member sends, where the stages give it a form of their own."""
        return [passage.encode(update) for passage, update in zip(self._passages.values(), self.out, strict=True)]
