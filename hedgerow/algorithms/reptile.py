from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.training.evaluator import Evaluator
from hedgerow.training.personal import ReptileEvaluator

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("reptile")
class Reptile(Algorithm):
    """FedAvg with a falling server rate, scored after adapting to each user.

    Paper: Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", arXiv 2018.
    """

    shares_one_model = False

    def server_rate(self, config: Config, round_number: int) -> float:
        return config.server_rate * (1 - (round_number - 1) / config.rounds)

    def evaluator(self, plan: Plan, directory: RunDirectory) -> Evaluator:
        return ReptileEvaluator(plan, directory, self)
