"""What a round costs natural clients: LEAF's systems metrics."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import torch

from hedgerow.aggregation.step import Outcome
from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.algorithms import Algorithm
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values
from hedgerow.tasks.users import Users


class Costs:
    def __init__(self, plan: Plan, algorithm: Algorithm) -> None:
        self.plan, self.algorithm, self.counts = plan, algorithm, cast(Users, plan.training_data().rows).counts

    @cached_property
    def flops_per_sample(self) -> int:
        """Multiplications and additions in the matrix products and convolutions of a forward and backward pass."""
        from torch.utils.flop_counter import FlopCounterMode

        dataset, model = self.plan.dataset, copy.deepcopy(self.plan.model).cpu().eval()
        inputs, targets = dataset.batch(dataset.blank(2))
        # The counter cannot see into oneDNN's fused LSTM.
        fused, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            with FlopCounterMode(display=False) as counter, torch.enable_grad():
                dataset.objective.loss(model(inputs), targets).backward()
        finally:
            torch.backends.mkldnn.enabled = fused
        return counter.get_total_flops() // 2

    def of_round(self, round_number: int, clients: Sequence[int], outcome: Outcome, values: Values) -> dict[str, Any]:
        """A list for each cost, in the order of `clients`. An attacker is counted as if it had trained."""
        layout, stages, algorithm = self.plan.layout, self.plan.stages, self.algorithm
        silent = {client for client, reason in outcome.dropped.items() if reason != NOT_FINITE}
        beside = 4 * stages.memory_size + sum(tensor.nbytes for tensor in values.statistics.values())
        samples = [algorithm.samples_trained(self.plan.config, int(self.counts[k]), round_number) for k in clients]
        return {
            "flops": [self.flops_per_sample * n * (c not in silent) for c, n in zip(clients, samples, strict=True)],
            "bytes_up": [(stages.update_bytes + beside) * (client not in silent) for client in clients],
            "bytes_down": [4 * (layout.size + layout.trained * algorithm.broadcasts) + beside] * len(clients),
        }
