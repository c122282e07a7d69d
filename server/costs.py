"""What a round's training costs each client in bytes, and a natural client in arithmetic: LEAF's systems metrics."""

import copy
from functools import cached_property
from typing import cast

import torch

from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.algorithms import Algorithm
from hedgerow.algorithms.solver import Played
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values
from hedgerow.server import stragglers
from hedgerow.server.downlink import Downlink
from hedgerow.tasks.users import Users

_NOT_ASKED = ("not connected", stragglers.REASON)


class Costs:
    def __init__(self, plan: Plan, algorithm: Algorithm, downlink: Downlink | None) -> None:
        self.plan, self.algorithm, self.downlink = plan, algorithm, downlink

    @cached_property
    def counts(self) -> torch.Tensor:
        return cast(Users, self.plan.training_data().rows).counts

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

    def of_round(self, number: int, played: Played, values: Values) -> dict[str, list[int]]:
        """A list for each cost, in the order of the clients. An attacker is counted as if it had trained."""
        layout, stages, clients, dropped = self.plan.layout, self.plan.stages, played.clients, played.outcome.dropped
        # Where a round does not wait, these say which round asked each client, and an answer counts when it arrives.
        arrived, awaited = played.extras.get("arrivals"), played.extras.get("awaited", {})
        if arrived is None:
            arrived = {client: number for client in clients if dropped.get(client) not in _NOT_ASKED}
        answered = {client for client in arrived if dropped.get(client, NOT_FINITE) == NOT_FINITE}
        beside = 4 * stages.memory_size + sum(tensor.nbytes for tensor in values.statistics.values())
        request = 4 * (layout.size + layout.trained * self.algorithm.broadcasts) + beside
        if downlink := self.downlink:
            for client in (client for client, asked in (arrived | awaited).items() if asked == number):
                downlink.note_request(client)
                downlink.charge(client, request - 4 * layout.trained)
        costs = {
            "bytes_up": [(stages.update_bytes + beside) * (client in answered) for client in clients],
            "bytes_down": [downlink.unrecorded.pop(c, 0) if downlink else request * (c in arrived) for c in clients],
        }
        if not self.plan.config.natural:
            return costs
        samples = [self.algorithm.samples_trained(self.plan.config, int(self.counts[k]), number) for k in clients]
        flops = [self.flops_per_sample * n * (c in answered) for c, n in zip(clients, samples, strict=True)]
        return {"flops": flops} | costs
