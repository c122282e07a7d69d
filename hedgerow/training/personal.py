"""Scoring each client with a model of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import seated_users
from hedgerow.models.state import Values
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.tasks.scoring import mark

from .evaluator import UserEvaluator
from .trainer import Recipe, Trainer
from .work import Carried


class PersonalEvaluator(UserEvaluator):
    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        super().__init__(plan, directory)
        self.seated = seated_users(plan.dataset, plan.config)[1]

    @property
    def seats(self) -> list[int]:
        """Each tested user's client id; -1 for one who never trains."""
        places = np.full(len(self.users.all_names), -1)
        places[self.seated.ids] = np.arange(len(self.seated))
        return places[self.users.ids].tolist()

    def require_seats(self) -> None:
        if -1 in self.seats:
            raise InputError(
                f"{self.plan.config.algorithm} has no model for an unseen user; give each test sample a client that "
                "trains, as LEAF's t=sample does"
            )


class TrainingEvaluator(PersonalEvaluator):
    """Trains each user's model when it is scored."""

    def __init__(self, plan: Plan, directory: RunDirectory, recipe: Recipe) -> None:
        super().__init__(plan, directory)
        self.recipe = recipe

    def trained(self, values: Values, rows: Mapping[int, np.ndarray], rate: float, **settings: Any) -> Iterator[int]:
        """Train from `weights` for each user in `rows`. Yields each user while their model is the plan's."""
        plan, weights = self.plan, values.weights
        training, model = plan.config.training.model_copy(update=settings), plan.state.with_statistics({})
        client = Trainer(training, plan.dataset, model, self.samples, rows, self.recipe)
        # Users of a size take the same steps, so they batch well together.
        waiting = sorted(rows, key=lambda user: len(rows[user]))
        for start in range(0, len(waiting), client.chunk):
            members = waiting[start : start + client.chunk]
            client.seat({user: rows[user] for user in members})
            changes, carried = weights.new_empty(len(members), len(weights)), Carried(values.statistics)
            client.train(weights, 1, rate, changes, carried)
            for user, change, statistics in zip(members, changes, carried.reported, strict=True):
                plan.state.load(Values(weights + change, statistics))
                yield user

    def total(self, rows: np.ndarray) -> np.ndarray:
        return mark(self.plan.model, self.plan.dataset, self.samples, rows).sum(axis=0)


class ReptileEvaluator(TrainingEvaluator):
    """Each user first adapts the shared model. An unseen one adapts on half of their samples, and tests on half."""

    def marks(self, values: Values, round_number: int) -> np.ndarray:
        config, support, query = self.plan.config, {}, {}
        for user, seat in enumerate(self.seats):
            if seat >= 0:
                support[user], query[user] = self.seated[seat], self.users[user]
            else:
                rows = stream(0, Purpose.PARTITION, user).permutation(self.users[user])
                support[user], query[user] = np.split(rows, [len(rows) // 2])
        marks, adapts = np.empty((len(self.users), 3)), {u: rows for u, rows in support.items() if len(rows)}
        self.plan.state.load(values)
        for user in support.keys() - adapts.keys():
            marks[user] = self.total(query[user])
        steps = {"local_epochs": 0, "local_steps": config.adapt_steps}
        for user in self.trained(values, adapts, config.learning_rate, **steps) if adapts else ():
            marks[user] = self.total(query[user])
        return marks


class LocalEvaluator(TrainingEvaluator):
    """Each user trains alone from the initial model, at the rate that does best on their validation samples."""

    def __init__(self, plan: Plan, directory: RunDirectory, recipe: Recipe) -> None:
        super().__init__(plan, directory, recipe)
        self.require_seats()
        self.rates = plan.config.local_rates or (plan.config.learning_rate,)
        validation = plan.dataset.users("validation")[1]
        if len(self.rates) > 1 and not len(validation):
            raise InputError("local_rates are chosen on validation samples; give the data set some, as with vf=0.2")
        self.validation = {int(user): validation[place] for place, user in enumerate(validation.ids)}

    def marks(self, values: Values, round_number: int) -> np.ndarray:
        config, rows = self.plan.config, {user: self.seated[seat] for user, seat in enumerate(self.seats)}
        work = {"local_epochs": round_number * config.local_epochs, "local_steps": round_number * config.local_steps}
        marks, best = np.empty((len(self.users), 3)), {}
        for rate in self.rates:
            for user in self.trained(values, rows, rate, **work):
                # Most right answers, then least loss.
                right, loss, _ = self.total(self.validation.get(int(self.users.ids[user]), rows[user]))
                merit = (np.nan_to_num(right), -np.nan_to_num(loss, nan=np.inf))
                if user not in best or merit > best[user]:
                    best[user], marks[user] = merit, self.total(self.users[user])
        return marks
