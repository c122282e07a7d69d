from typing import Any

from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.training.evaluator import Evaluator
from hedgerow.training.personal import LocalEvaluator

from .algorithm import ALGORITHMS, Algorithm
from .solver import Abandonable, Played, Solver


@ALGORITHMS.register("local")
class Local(Algorithm):
    """Nothing is shared: each user trains alone.

    The models are trained when they are scored, one after another, and none is kept.
    """

    aggregates = shares_one_model = False

    def evaluator(self, plan: Plan, directory: RunDirectory) -> Evaluator:
        return LocalEvaluator(plan, directory, self)

    def solver(self, plan: Plan) -> Solver:
        return _Idle(plan)


class _Idle(Solver):
    def play(self, number: int, federation: Any, abandonable: Abandonable) -> Played:
        return Played()
