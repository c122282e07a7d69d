"""What every algorithm shares."""

import math
from collections.abc import Collection
from typing import ClassVar

from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component, Registry
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Config, Training
from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.training.evaluator import Evaluator, UserEvaluator
from hedgerow.training.optimisers import is_plain
from hedgerow.training.work import LocalWork

from .solver import Solver


class Algorithm(Component):
    """What a client does with the model, and what the server does with the aggregate. The defaults are FedAvg's.

    It holds parameters and no state: each half is handed its state, so that any algorithm resumes exactly.
    """

    sends_gradients: ClassVar[bool] = False
    """Whether an update is minus a gradient, which the server scales by the learning rate."""
    remembers_clients: ClassVar[bool] = False
    """Whether it uses `work.memory`. The server keeps each client's, so a client can restart or move."""
    broadcasts: ClassVar[bool] = False
    """Whether it defines `broadcast`."""
    needs_plain_steps: ClassVar[bool] = False
    """Whether its maths holds for plain SGD alone."""
    shares_one_model: ClassVar[bool] = True
    """Whether every client is scored with the server's model."""
    aggregates: ClassVar[bool] = True
    """Whether updates pass through the rule. If not, it defines `solver`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.broadcasts and (type(self).broadcast is Algorithm.broadcast or not self.remembers_clients):
            raise InputError(f"{self.name} sets broadcasts, so it needs broadcast() and remembers_clients = True")

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        if not cls.aggregates:
            return dict.fromkeys(("server_step", "broadcast"), "this algorithm aggregates no updates")
        idle = {"solver": "set aggregates = False"}
        return idle if cls.broadcasts else idle | {"broadcast": "set broadcasts = True"}

    def train(self, work: LocalWork) -> None:
        """The clients' half. It runs for several clients at once."""
        work.gradient() if self.sends_gradients else work.descend()

    def server_step(self, aggregate: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        """The server's half: the direction of its step, and its new state, which starts empty. It writes to nothing."""
        return aggregate, state

    def server_rate(self, config: Config, round_number: int) -> float:
        """What the server multiplies that direction by."""
        return config.server_rate * (config.rate(round_number) if self.sends_gradients else 1)

    def broadcast(self, memories: Collection[Tensor], plan: Plan) -> Tensor:
        """A vector for every client, from the memories of those who have trained. Some of them may be lies."""
        raise NotImplementedError

    def batch_size(self, settings: Training, samples: int) -> int:
        """For a client with this many samples."""
        return min(settings.batch_size, samples)

    def samples_trained(self, settings: Training, samples: int, round_number: int) -> int:
        """How many such a client works through in this round, where each pass ends in a short batch."""
        if settings.local_epochs and not self.sends_gradients:
            return settings.local_epochs * samples
        batch, steps = self.batch_size(settings, samples), 1 if self.sends_gradients else settings.local_steps
        ends = (divmod(steps * number, math.ceil(samples / batch)) for number in (round_number - 1, round_number))
        before, after = (passes * samples + batches * batch for passes, batches in ends)
        return after - before

    def check(self, config: Config, deployed: bool) -> None:
        """Raise InputError if it cannot run with these settings."""
        in_one_process = not deployed and config.engine == "local" and config.evaluation == "server"
        if not (in_one_process or (self.aggregates and self.shares_one_model)):
            raise InputError(f"{self.name} runs in one process: it needs engine = local and evaluation = server")
        if not self.aggregates and ((config.attack != "none" and config.byzantine) or config.strategy != "mean"):
            raise InputError(f"{self.name} aggregates no updates, so no rule or attack applies to it")
        if not (self.shares_one_model or config.natural):
            raise InputError(
                f"{self.name} scores each client on its own held-out samples, so it needs partition = natural"
            )

    def check_training(self, settings: Training) -> None:
        """Refuse a setting that would mean nothing here, or break the method."""
        if not is_plain(settings.optimiser):
            if self.sends_gradients:
                raise InputError(
                    f"{self.name} takes no local steps, so it has no use for optimiser = {settings.optimiser}; "
                    "choose fedavg, or set server_momentum"
                )
            if self.needs_plain_steps:
                raise InputError(
                    f"{self.name} holds for plain SGD alone, so it takes no optimiser = {settings.optimiser}"
                )
        if settings.metrics and not self.shares_one_model:
            raise InputError(f"metrics score one shared model, and {self.name} has a model for each client")

    def evaluator(self, plan: Plan, directory: RunDirectory) -> Evaluator:
        return UserEvaluator(plan, directory) if plan.config.natural else Evaluator(plan)

    def solver(self, plan: Plan) -> Solver:
        raise NotImplementedError


ALGORITHMS = Registry[Algorithm]("algorithm")


def make_algorithm(spec: str) -> Algorithm:
    """The algorithm that `spec` names, such as `fedprox:mu=0.1`."""
    return ALGORITHMS.build(spec)
