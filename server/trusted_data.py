"""The samples that the server holds for a rule that asks for some."""

import logging
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hedgerow.algorithms import Algorithm
from hedgerow.common.errors import InputError
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import training_shares
from hedgerow.experiment.trusted_rows import drawn_rows, withheld_rows
from hedgerow.models.objectives import Objective
from hedgerow.models.state import Values
from hedgerow.tasks import Dataset, Samples
from hedgerow.tasks.on_device import every_sample
from hedgerow.tasks.scoring import batches
from hedgerow.tasks.users import Users
from hedgerow.training.trainer import Trainer
from hedgerow.training.work import Carried

log = logging.getLogger(__name__)


def trusted_samples(plan: Plan) -> Samples:
    """Those in the file that `trusted_data` names; or else a few rows drawn from all the clients' data."""
    config, count = plan.config, plan.rule.trusted_samples
    if config.trusted_data:
        samples = _read(config.trusted_data, plan.dataset)
        if plan.needs_every_class:
            _require_every_class(samples, plan)
        log.info("The server trusts all %s samples in %s.", f"{len(samples.labels):,}", config.trusted_data)
        return samples
    if not plan.dataset.has_rows:
        raise InputError(f"{plan.rule.name} needs samples that the server trusts; give --trusted-data FILE")
    samples, shares = training_shares(plan.dataset, config)
    labels = samples.labels if plan.needs_every_class else None
    if plan.withheld:
        return samples.take(withheld_rows(shares, count, config.seed, labels))
    rows = shares.pooled() if isinstance(shares, Users) else np.sort(np.concatenate(shares))
    if count > len(rows):
        raise InputError(f"{plan.rule.name}: samples={count} is more than the {len(rows)} training samples")
    return samples.take(drawn_rows(rows, count, config.seed, labels))


def _read(source: str, dataset: Dataset) -> Samples:
    try:
        return every_sample(source, dataset)
    except InputError as error:
        raise InputError(f"trusted_data cannot be used: {error}") from error


def _require_every_class(samples: Samples, plan: Plan) -> None:
    dataset = plan.dataset
    if type(dataset.objective) is not Objective:
        return
    if missing := sorted({*range(dataset.class_count)} - {*samples.labels.long().tolist()}):
        names = dataset.notes().get("classes") or range(dataset.class_count)
        listed = textwrap.shorten(", ".join(str(names[number]) for number in missing), 60, placeholder=" ...")
        raise InputError(
            f"trusted_data cannot be used: {plan.config.trusted_data} lacks {len(missing)} of the "
            f"{dataset.class_count} classes ({listed}), so {plan.rule.name} would turn down the clients who hold "
            "those. Add samples of them; or, if no client has any, add every_class=false to the rule"
        )


class TrustedData:
    """The server trains on its samples as one more client would."""

    def __init__(self, plan: Plan, algorithm: Algorithm) -> None:
        self.plan, self.algorithm, self.client = plan, algorithm, plan.config.clients
        self.samples, settings = trusted_samples(plan).to(plan.device), plan.config.training
        own = {self.client: np.arange(len(self.samples.labels))}
        self.trainer = Trainer(settings, plan.dataset, plan.model, self.samples, own, algorithm)

    def in_round(
        self, number: int, values: Values, memories: Mapping[int, Tensor], broadcast: Tensor | None
    ) -> "TrustedRound":
        memory = None
        if self.algorithm.remembers_clients:
            memory = memories.get(self.client, values.weights.new_zeros(self.plan.layout.trained)).clone()[None]
        return TrustedRound(self, number, values, Carried(values.statistics, memory, broadcast))


@dataclass
class TrustedRound:
    """The `ServerData` of one round. Nothing is computed until a rule asks."""

    data: TrustedData
    number: int
    values: Values
    carried: Carried

    def update(self) -> Tensor:
        return self._update

    @cached_property
    def _update(self) -> Tensor:
        plan, weights = self.data.plan, self.values.weights
        update = torch.empty_like(weights)[None]
        self.data.trainer.train(weights, self.number, plan.config.rate(self.number), update, self.carried)
        return update[0, : plan.layout.trained]

    def new_memory(self) -> dict[int, Tensor]:
        return {} if self.carried.memory is None else {self.data.client: self.carried.memory[0]}

    @torch.no_grad()
    def loss(self, candidate: Tensor | None = None) -> float:
        return float(self._loss(candidate))

    def gradient(self, candidate: Tensor | None = None) -> Tensor:
        plan = self.data.plan
        # cuDNN's recurrent layers have no backward pass outside training.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            trained = [plan.model.get_parameter(key) for key in plan.layout.layers]
            gradients = torch.autograd.grad(self._loss(candidate), trained, materialize_grads=True)
        return torch.cat([gradient.to_dense().flatten() for gradient in gradients])

    def _loss(self, candidate: Tensor | None) -> Tensor:
        """Without dropout, so that candidates can be compared. The step is the plain one, with no server momentum."""
        plan, samples, weights = self.data.plan, self.data.samples, self.values.weights.clone()
        if candidate is not None:
            rate = self.data.algorithm.server_rate(plan.config, self.number)
            weights[: plan.layout.trained].add_(candidate.to(weights), alpha=rate)
        model, loss = (
            plan.state.load(Values(weights, self.values.statistics)).eval(),
            self.data.trainer.first_member_loss,
        )
        totals = [
            loss(model(inputs), targets) * len(inputs) for inputs, targets in batches(plan.dataset, samples, None)
        ]
        return torch.stack(totals).sum() / len(samples.labels)
