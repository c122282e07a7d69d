"""One attacker's round of local work, for an attack that does its own training."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.attacks.work import (
    AttackWork,
    Batch,
    Knowledge,
    OnBatch,
    OnGradient,
    on_each_batch,
    on_each_gradient,
)
from hedgerow.common.buffers import Buffers
from hedgerow.common.errors import InputError
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import Purpose, stream
from hedgerow.training.trainer import Trainer
from hedgerow.training.work import Carried, local_steps


@dataclass
class MemberWork(AttackWork):
    """The last call of `train` decides the loss, the statistics and the algorithm's memory that go to the server."""

    round: int
    rate: float
    weights: Tensor
    knowledge: Knowledge
    random: np.random.Generator
    _trainer: Trainer
    """It seats this attacker alone."""
    _model: nn.Module
    _sends_gradients: bool
    _given: Carried
    last: tuple[Tensor, Carried] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.client, self.layout = self._trainer.shards[0].client, self._trainer.layout
        self._sent, self.weights = self.weights, self.weights.clone()

    def train(
        self,
        *,
        weights: Tensor | None = None,
        rate: float | None = None,
        steps: int | None = None,
        on_batch: OnBatch | None = None,
        on_gradient: OnGradient | None = None,
    ) -> Tensor:
        trainer, hooks = copy.copy(self._trainer), self._trainer.hooks
        weights, rate = self._sent if weights is None else weights.detach(), self.rate if rate is None else rate
        if weights.shape != self._sent.shape or not math.isfinite(rate) or (steps is not None and steps < 1):
            raise InputError(f"work.train needs {len(self._sent):,} weights, a finite rate and at least one step")
        if steps is not None:
            if self._sends_gradients and steps > 1:
                raise InputError("this algorithm takes no local steps; for several, loop over work.batches(steps)")
            trainer.settings = trainer.settings.model_copy(update={"local_steps": steps, "local_epochs": 0})
        if on_batch:
            hooks = hooks._replace(on_batch=on_each_batch(on_batch))
        if on_gradient:
            hooks = hooks._replace(on_gradient=on_each_gradient(on_gradient), sign=None)
        update, carried = torch.empty_like(self._sent), self._given.for_rehearsal()
        self.last = trainer.train(weights.to(update), self.round, rate, update[None], carried, hooks), carried
        if self._sends_gradients and rate != self.rate:
            update[: self.layout.trained] *= rate / self.rate
        return update

    def model(self) -> nn.Module:
        model, statistics = copy_to_train(self._model), self._given.statistics
        self.layout.load_into(model, self._sent)
        Buffers(model, statistics).load(statistics)
        return model

    def batches(self, steps: int | None = None) -> Iterator[Batch]:
        trainer, shard = self._trainer, self._trainer.shards[0]
        random = stream(trainer.settings.seed, Purpose.TRAINING, self.client, self.round)
        if steps is None:
            steps = 1 if self._sends_gradients else local_steps(trainer.settings, shard)
        for step in range((self.round - 1) * steps, self.round * steps):
            inputs, labels = trainer.batch(shard.batch(step)[None], [random], trainer.hooks)
            yield inputs[0], labels[0]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._trainer.first_member_loss(outputs, labels)

    def update_of(self, model: nn.Module) -> Tensor:
        if self._trainer.hooks.on_gradient and not self.last:
            raise InputError("on_gradient runs only within work.train(); in a loop of your own, alter the gradients")
        update = self.layout.flatten(model.state_dict()) - self._sent
        if self._sends_gradients:
            update[: self.layout.trained] /= self.rate
        return update
