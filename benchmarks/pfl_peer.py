"""A round of FedAvg in Apple's pfl."""

import contextlib
import io
import itertools
from collections.abc import Iterator

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from playing import Work
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hedgerow.experiment.plan import Plan


class ForPfl(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.model(inputs), labels)

    def metrics(self, *_: Tensor) -> dict[str, object]:
        """Nobody evaluates."""
        return {}


def pfl_round(plan: Plan, model: nn.Module, clients: list[tuple[Tensor, Tensor]], rounds: Iterator[list[int]]) -> Work:
    rate, batch = plan.config.learning_rate, plan.config.batch_size
    # Batch norm cannot train on a last batch of one.
    users = [Dataset([side[: len(side) - (len(side) % batch == 1)] for side in own]) for own in clients]
    data = FederatedDataset(users.__getitem__, itertools.chain.from_iterable(rounds).__next__)
    network, backend, algorithm = ForPfl(model).train(), SimulatedBackend(data, None), FederatedAveraging()
    wrapped = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    training = NNTrainHyperParams(local_num_epochs=1, local_learning_rate=rate, local_batch_size=batch)
    numbers = itertools.count(1)

    def play() -> None:
        # The algorithm counts its rounds, so each call adds one.
        schedule = NNAlgorithmParams(next(numbers), 10**6, plan.config.per_round, None)
        with contextlib.redirect_stdout(io.StringIO()):
            algorithm.run(schedule, backend, wrapped, training, NNEvalHyperParams(None), send_metrics_to_platform=False)

    return play
