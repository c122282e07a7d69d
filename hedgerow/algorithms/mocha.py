from typing import Any

import numpy as np
import torch
from torch import Tensor

from hedgerow.aggregation.step import Outcome
from hedgerow.common.devices import free_memory
from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import drawn
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import seated_users
from hedgerow.models.objectives import Objective
from hedgerow.models.state import Values
from hedgerow.numerics import mocha
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.tasks import Dataset, Samples
from hedgerow.training.evaluator import Evaluator
from hedgerow.training.personal import PersonalEvaluator

from .algorithm import ALGORITHMS, Algorithm
from .solver import Abandonable, Played, Solver

MAX_CLIENTS = 5000
_STATE = ("alpha", "sums", "relations")


@ALGORITHMS.register("mocha")
class Mocha(Algorithm):
    """A linear SVM for each client, tied to the others by learned relationships.

    Paper: Smith, Chiang, Sanjabi and Talwalkar, "Federated Multi-Task Learning", NeurIPS 2017.
    """

    aggregates = shares_one_model = False

    def check(self, config: Config, deployed: bool) -> None:
        super().check(config, deployed)
        for key in ("optimiser", "weight_decay", "class_weights", "loss", "start_from"):
            if getattr(config, key) != Config.model_fields[key].default:
                raise InputError(f"{self.name} solves a problem of its own, from zero, so it takes no {key}")

    def evaluator(self, plan: Plan, directory: RunDirectory) -> Evaluator:
        return _MochaEvaluator(plan, directory)

    def solver(self, plan: Plan) -> Solver:
        return _MochaSolver(plan)


class _MochaSolver(Solver):
    def __init__(self, plan: Plan) -> None:
        samples, users = seated_users(plan.dataset, plan.config)
        _check(plan, int(users.counts.sum()))
        problem = _problem(plan.dataset, samples.take(users.pooled()))
        self.plan, self.dual = plan, mocha.Mocha(*problem, users.counts, plan.config.mocha_lambda)
        self.values = Values(torch.from_numpy(self.dual.weights), {})

    def play(self, number: int, federation: Any, abandonable: Abandonable) -> Played:
        config, dual = self.plan.config, self.dual
        with abandonable():
            clients, random = drawn(config, number), stream(config.seed, Purpose.TRAINING, 0, number)
        if config.mocha_relate_every and number > 1 and (number - 1) % config.mocha_relate_every == 0:
            dual.relate()
        passes = max(config.local_epochs, 1) * random.uniform(config.mocha_least_work, 1, len(clients))
        steps = np.zeros(config.clients, int)
        steps[clients] = np.ceil(passes * dual.counts[clients])
        dual.ascend(steps, random)
        self.values = Values(torch.from_numpy(dual.weights), {})
        upper, lower = dual.objectives()
        outcome = Outcome(trust=dict.fromkeys(clients, 1 / len(clients)), metrics={"loss": upper / len(dual.inputs)})
        # A step is one inner product and one update of each weight.
        size = dual.sums[0].size
        traffic = [4 * size] * len(clients)
        costs = {"flops": (4 * size * steps[clients]).tolist(), "bytes_up": traffic, "bytes_down": traffic}
        return Played(clients, outcome, (), {"primal": upper, "dual": lower, "duality_gap": upper - lower}, costs)

    def model_tensors(self) -> dict[str, Tensor]:
        weights, relations = self.values.weights, torch.from_numpy(self.dual.relations)
        return {"weight": weights[..., :-1], "bias": weights[..., -1], "relations": relations}

    def state(self) -> dict[str, Tensor]:
        return {key: torch.from_numpy(getattr(self.dual, key)) for key in _STATE}

    def restore(self, state: Tensors) -> None:
        for key in _STATE:
            setattr(self.dual, key, state[key].numpy())


class _MochaEvaluator(PersonalEvaluator):
    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        super().__init__(plan, directory)
        self.require_seats()

    def marks(self, values: Values, round_number: int) -> np.ndarray:
        """The loss is the hinge loss."""
        marks = np.empty((len(self.users), 3))
        for user, seat in enumerate(self.seats):
            x, signs = _problem(self.plan.dataset, self.samples.take(self.users[user]))
            scores = x @ values.weights[seat].cpu().numpy().T
            right = signs * scores > 0 if signs.shape[1] == 1 else scores.argmax(axis=1) == signs.argmax(axis=1)
            marks[user] = right.sum(), (1 - signs * scores).clip(0).sum(), len(x)
        return marks


def _problem(dataset: Dataset, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Flat features with a 1 for the bias, and a sign for each class; of two classes, for the second alone."""
    inputs, labels = (side.cpu() for side in dataset.batch(samples))
    classes = np.arange(dataset.class_count)[1 if dataset.class_count == 2 else 0 :]
    features = np.pad(inputs.flatten(1).double().numpy(), ((0, 0), (0, 1)), constant_values=1)
    return features, np.where(labels.numpy()[:, None] == classes, 1.0, -1.0)


def _check(plan: Plan, samples: int) -> None:
    dataset, clients = plan.dataset, plan.config.clients
    inputs, _ = dataset.batch(dataset.blank(1))
    if type(dataset.objective) is not Objective or not inputs.is_floating_point() or plan.config.model != "reference":
        raise InputError("mocha trains linear classifiers of its own, on features that are numbers")
    if clients > MAX_CLIENTS:
        raise InputError(f"mocha relates at most {MAX_CLIENTS:,} clients, not {clients:,}; set clients")
    needed = 8 * (inputs.numel() * (3 * samples + 6 * clients * dataset.class_count) + 6 * clients**2)
    if needed > (free := free_memory(torch.device("cpu"))):
        raise InputError(f"mocha needs about {needed / 1e9:.1f} GB here, and {free / 1e9:.1f} GB is free")
