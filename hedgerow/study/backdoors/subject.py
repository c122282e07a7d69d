"""A trained model under examination, with the trusted samples and what each client added to it."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hedgerow.aggregation.evidence import Evidence
from hedgerow.common.errors import InputError
from hedgerow.common.tensors import Tensors
from hedgerow.models.task import Samples
from hedgerow.numerics.rare_directions import Directions

FEWEST_TRUSTED, MOST_TRUSTED = 40, 1000
_BATCH = 256

Client = int | str


class Subject:
    """The trusted samples are cut in three: to fit on, to choose with, and to report on.

    Args:
        model: It returns logits, and is not changed.
        trusted: As the model takes them.
    """

    def __init__(self, model: nn.Module, trusted: Samples, classes: Sequence[Client], evidence: Evidence) -> None:
        if len(trusted.labels) < FEWEST_TRUSTED:
            raise InputError(f"{len(trusted.labels)} trusted samples are too few; give {FEWEST_TRUSTED}, or better 200")
        self.model, self.classes, self.evidence = model.eval().requires_grad_(False), classes, evidence
        self.weights: Tensors = dict(model.named_parameters())
        order = torch.randperm(len(trusted.labels), generator=torch.Generator())[:MOST_TRUSTED]
        # Dealt out class by class, so that each part has its share of each.
        order = order[trusted.labels[order].argsort(stable=True)]
        places = torch.arange(len(order)) * 9 % 20
        parts = (order[rows].numpy() for rows in (places < 11, (places >= 11) & (places < 15), places >= 15))
        self.fitting, self.choosing, self.reporting = map(trusted.take, parts)
        self.absent = [name for place, name in enumerate(classes) if place not in self.fitting.labels]
        if not self.logits(trusted.inputs[order]).isfinite().all():
            raise InputError("the model's output is not finite on the trusted samples")
        self.clients: list[Client] = [evidence.names.get(client, client) for client in sorted(evidence.sums)]
        self.sums, self.covered = self._contributions() if self.clients else ({}, 0.0)
        """For each tensor, a row for each client; and the share of the trained values that those reach."""

    @cached_property
    def directions(self) -> Directions:
        directions = Directions(self.model, self.fitting.inputs, self.sums or self.weights)
        if not directions.spectra:
            raise InputError("the model trains no linear, convolutional or embedding layer that can be examined")
        return directions

    @property
    def unfitted(self) -> Tensor:
        return torch.cat([self.choosing.inputs, self.reporting.inputs])

    def logits(self, inputs: Tensor, less: Tensors | None = None, times: float = 1.0) -> Tensor:
        """The model's, after `times` the change `less` is taken from its weights."""
        weights = {key: self.weights[key].sub(change, alpha=times) for key, change in (less or {}).items()}
        return torch.cat([functional_call(self.model, weights, batch.clone()) for batch in inputs.split(_BATCH)])

    def blamed_on(self, rows: Sequence[int]) -> Tensors:
        """What these clients added, beyond what as many others did. With none, all that the model holds."""
        if not rows:
            return self.weights
        shares = torch.full((len(self.clients),), -len(rows) / max(len(self.clients) - len(rows), 1))
        shares[list(rows)] = 1
        return {key: torch.tensordot(shares, sums, 1) for key, sums in self.sums.items()}

    def _contributions(self) -> tuple[Tensors, float]:
        evidence, names, start, sums = self.evidence, list(self.model.state_dict()), 0, {}
        vectors = [evidence.origin, *(own for _, own in sorted(evidence.sums.items()))]
        for name, size in evidence.sizes.items():
            # Flower's older API knows arrays only by their places in the state dict.
            key = names[int(name)] if name.isdecimal() and name not in names and int(name) < len(names) else name
            if key not in names or self.model.state_dict()[key].numel() != size:
                raise InputError(f"the evidence is of another model: this one has no {name} of {size:,} values")
            rows, start = torch.stack([own[start : start + size].cpu() for own in vectors]), start + size
            if key in self.weights and (width := rows.shape[1]):
                weight, total = self.weights[key], rows[1:].sum(dim=0).double()
                # A server's optimiser, such as Adam, rescales what the rule gives it.
                gain = float((weight.flatten()[:width] - rows[0]).double() @ total / (total @ total))
                rows = rows[1:].mul_(gain if 0 < gain < math.inf else 1).nan_to_num_(0, 0, 0)
                sums[key] = nn.functional.pad(rows, (0, size - width)).view(-1, *weight.shape)
        return sums, len(evidence.origin) / max(start, 1)
