from typing import Any

import numpy as np
import torch

from hedgerow.aggregation.step import Outcome
from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.experiment.plan import Plan
from hedgerow.tasks.users import Users
from hedgerow.training.trainer import Trainer
from hedgerow.training.work import Carried

from .algorithm import ALGORITHMS, Algorithm
from .solver import Abandonable, Played, Solver, stepped


@ALGORITHMS.register("pooled")
class Pooled(Algorithm):
    """One model on everyone's samples, with no federation.

    A round is `local_steps` steps, or `local_epochs` passes.
    """

    aggregates = False

    def solver(self, plan: Plan) -> Solver:
        return _PooledSolver(plan, self)


class _PooledSolver(Solver):
    def __init__(self, plan: Plan, algorithm: Algorithm) -> None:
        super().__init__(plan)
        samples, rows = plan.training_data()
        pooled = {0: rows.pooled() if isinstance(rows, Users) else np.concatenate(rows)}
        self.trainer = Trainer(
            plan.config.training, plan.dataset, plan.model, samples.to(plan.device), pooled, algorithm
        )

    def play(self, number: int, federation: Any, abandonable: Abandonable) -> Played:
        weights, carried = self.values.weights, Carried(self.values.statistics)
        with abandonable():
            change = torch.empty_like(weights)
            loss = self.trainer.train(weights, number, self.plan.config.rate(number), change[None], carried).item()
        if not (weights + change).isfinite().all():
            return Played([0], Outcome(skipped="the step is not finite", dropped={0: NOT_FINITE}))
        outcome = Outcome(change, metrics={"loss": loss}, statistics=carried.reported[0])
        self.values = stepped(self.values, outcome)
        return Played([], outcome)
