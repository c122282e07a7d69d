"""A run's parts."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hedgerow.aggregation.pipeline import Passage, Pipeline
from hedgerow.aggregation.tolerance import majority
from hedgerow.attacks import Attack
from hedgerow.attacks.adversary import Adversary
from hedgerow.common.layout import Layout
from hedgerow.models.state import ModelState
from hedgerow.strategies import Rule
from hedgerow.strategies.trusting import Trusting
from hedgerow.tasks import Dataset

from .config import Config
from .shares import Shares, training_shares
from .trusted_rows import remaining_rows


@dataclass
class Plan:
    config: Config
    """With `clients` counted, where it stood for every user."""
    dataset: Dataset
    state: ModelState
    rule: Rule
    adversary: Adversary
    stages: Pipeline
    deployed: bool = False
    """Whether its clients are ones that it did not start."""

    @property
    def model(self) -> nn.Module:
        return self.state.model

    @property
    def layout(self) -> Layout:
        return self.state.layout

    @property
    def device(self) -> torch.device:
        return self.state.device

    @property
    def attack(self) -> Attack | None:
        return self.adversary.attack

    @property
    def attackers(self) -> Collection[int]:
        return self.adversary.attackers

    @property
    def quorum(self) -> int:
        return self.config.quorum or majority(self.config.per_round)

    @property
    def keeps_evidence(self) -> bool:
        return self.deployed if self.config.evidence is None else self.config.evidence

    @property
    def withheld(self) -> int:
        """How many training samples are the server's alone."""
        withholds = any(isinstance(part, Trusting) and part.withholds_samples for part in self.rule.parts)
        return self.rule.trusted_samples if withholds and not self.config.trusted_data else 0

    @property
    def needs_every_class(self) -> bool:
        """Whether the server's own samples must hold each class of the task."""
        return any(isinstance(part, Trusting) and part.every_class for part in self.rule.parts)

    def decode(self, payload: object, client: int, version: int, weights: Tensor) -> Tensor:
        """The server's half of the stages, for an update to these weights of round `version`. Raises `Malformed`."""
        return Passage(self.stages, client, version, self.config.rate(version), weights).decode(payload)

    def training_data(self) -> Shares:
        samples, rows = training_shares(self.dataset, self.config)
        labels = samples.labels if self.needs_every_class else None
        return Shares(samples, remaining_rows(rows, self.withheld, self.config.seed, labels))
