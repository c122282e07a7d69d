"""Scoring a model on the held-out samples that the server has."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hedgerow.attacks.attack import Moment, shared_draws
from hedgerow.common.randomness import Purpose, stream
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import held_out_samples, held_out_users, seated_users
from hedgerow.models.state import Values
from hedgerow.runs.client_scores import summarise, write_table
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.tasks import Samples
from hedgerow.tasks.dataset import Split
from hedgerow.tasks.scoring import Score, batches, mark_users, score
from hedgerow.tasks.users import Users

from .metrics import Metric, every_score, measure, metrics_of


class Evaluator:
    """The whole test set at once."""

    def __init__(self, plan: Plan) -> None:
        self.plan, config = plan, plan.config
        self.samples = held_out_samples(plan.dataset, config, config.scored_split).to(plan.device)
        if config.evaluate_on == "both":
            self.validation_samples = held_out_samples(plan.dataset, config, "validation").to(plan.device)

    def evaluate(self, values: Values, round_number: int) -> dict[str, Any]:
        """The entries for the round's record."""
        scores = every_score(self.metrics, self.plan.state.load(values), self.plan.dataset, self.samples)
        return scores | self.goal_metrics(values, None) | self.validation_scores(values, round_number)

    def validation_scores(self, values: Values, round_number: int) -> dict[str, float]:
        if self.plan.config.evaluate_on != "both":
            return {}
        accuracy, loss = self.validate(values, round_number)
        return {"validation_accuracy": accuracy, "validation_loss": loss}

    def validate(self, values: Values, round_number: int) -> Score:
        return score(self.plan.state.load(values), self.plan.dataset, self.validation_samples)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return metrics_of(self.plan.config.metrics, self.plan.dataset)

    @torch.no_grad()
    def goal_metrics(self, values: Values, rows: np.ndarray | None) -> dict[str, float]:
        """Those of an attack with a goal of its own, for the shared model."""
        plan = self.plan
        if plan.attack is None or not plan.attack.defines("goal_metrics"):
            return {}
        with shared_draws(plan.attack, Moment.SCORING, 0, plan.device):
            return plan.attack.goal_metrics(plan.state.load(values).eval(), batches(plan.dataset, self.samples, rows))


class UserEvaluator(Evaluator):
    """Each natural client on its own samples."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.plan, self.directory, self._named = plan, directory, False
        self.samples, self.users = self._held_out(plan.config.scored_split)
        if plan.config.evaluate_on == "both":
            self.validation_samples, self.validation_users = self._held_out("validation")

    def _held_out(self, split: Split) -> tuple[Samples, Users]:
        plan, config = self.plan, self.plan.config
        samples, users = held_out_users(plan.dataset, seated_users(plan.dataset, config)[1], split)
        if 0 < config.evaluate_clients < len(users):
            order = stream(0, Purpose.SAMPLING).permutation(len(users))
            users = users.take(np.sort(order[: config.evaluate_clients]))
        return samples.to(plan.device), users

    def validate(self, values: Values, round_number: int) -> Score:
        # Through `marks`, so that an algorithm with a model for each user is validated as it is tested.
        twin = copy.copy(self)
        twin.samples, twin.users = self.validation_samples, self.validation_users
        return Score.of(twin.marks(values, round_number))

    def marks(self, values: Values, round_number: int) -> np.ndarray:
        return mark_users(self.plan.state.load(values), self.plan.dataset, self.samples, self.users)

    def evaluate(self, values: Values, round_number: int) -> dict[str, Any]:
        marks, users = self.marks(values, round_number), self.users
        if not self._named:
            write_table(self.directory.path, "tested", name=users.names, hierarchy=users.groups, samples=users.counts)
            self._named = True
        accuracy, loss = (marks[:, :2] / np.maximum(marks[:, 2:], 1)).T
        write_table(self.directory.path, f"round-{round_number}", accuracy=accuracy, loss=loss)
        scores = Score.of(marks)._asdict() | summarise(marks, users.groups)
        if self.metrics:
            model = self.plan.state.load(values)
            scores |= measure(self.metrics, model, self.plan.dataset, self.samples, users.pooled())
        return scores | self.goal_metrics(values, users.pooled()) | self.validation_scores(values, round_number)
