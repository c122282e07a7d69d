"""Training on a site's own data: which rows a round may use, and the correction for skewed classes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hedgerow.client.client import Client
from hedgerow.common import protocol
from hedgerow.experiment.config import Training
from hedgerow.models.state import ModelState, Values
from hedgerow.tasks import Dataset, Samples

log = logging.getLogger(__name__)

# The site's class shares are mixed with this much of the predicted ones, so that a class that it lacks still counts.
_SMOOTHING = 0.05
# The predicted shares are measured on this many pictures, a few at a time.
_MOST_PICTURES, _BATCH_VALUES = 256, 2**19


def covering(settings: Training, rows: int) -> Training:
    """With batches large enough that the local steps of one round reach every row."""
    if settings.local_epochs:
        return settings
    return settings.model_copy(update={"batch_size": max(settings.batch_size, math.ceil(rows / settings.local_steps))})


class Site:
    def __init__(
        self, settings: Training, state: ModelState, dataset: Dataset, samples: Samples, held_out: np.ndarray
    ) -> None:
        self.state, self.dataset, self.held_out, self.bias = state, dataset, held_out, None
        if settings.skew_correction and (classes := dataset.class_count) > 1:
            self.bias = _output_bias(state, dataset.prepare(samples.inputs[[0, -1]]), classes)
            rows, size = np.flatnonzero(~held_out), math.prod(dataset.input_shape)
            self.shares = samples.labels[rows].bincount(minlength=classes) / len(rows)
            are_flat = len(dataset.input_shape) == 1
            self.trained_on = samples.take(rows if are_flat else rows[:: len(rows) // _MOST_PICTURES + 1])
            self._batch = 4096 if are_flat else max(_BATCH_VALUES // size, 1)

    def seat(self, client: Client, config: Mapping[str, Any]) -> None:
        rows = ~self.held_out if config.get(protocol.HOLD_OUT) else np.ones_like(self.held_out)
        if rows.sum() != len(client.shards[0].rows):
            client.seat({client.shards[0].client: np.flatnonzero(rows)})

    @torch.no_grad()
    def corrected(self, values: Values) -> Values:
        """The model to train from: its logits are moved by log(this site's share of a class / its predicted share).

        The model then nearly fits this site's mix of classes, and training has little reason to pull it towards that
        mix (logit adjustment; Menon et al., 2021). An update is a difference, so the move itself is never sent.
        """
        if self.bias is None:
            return values
        model, weights = self.state.load(values).eval(), values.weights.clone()
        batches = map(self.dataset.prepare, self.trained_on.inputs.split(self._batch))
        sums = [model(inputs.clone()).softmax(dim=1).sum(dim=0) for inputs in batches]
        predicted = (torch.stack(sums).sum(dim=0) / len(self.trained_on.labels)).clamp_min(1e-9)
        weights[self.bias] += ((1 - _SMOOTHING) * self.shares / predicted + _SMOOTHING).log()
        return values._replace(weights=weights)


@torch.no_grad()
def _output_bias(state: ModelState, inputs: Tensor, classes: int) -> slice | None:
    """The trained values that are added to the logits, found by moving each candidate."""
    values, step = state.initial_values(), torch.arange(classes, device=inputs.device)
    before = state.load(values).eval()(inputs.clone())
    for slot in reversed(
        [s for s in state.layout.slots if s.shape == (classes,) and s.columns.stop <= state.layout.trained]
    ):
        moved = values.weights.clone()
        moved[slot.columns] += step
        after = state.load(values._replace(weights=moved))(inputs.clone())
        state.load(values)
        if torch.allclose(after, before + step, atol=1e-3):
            return slot.columns
    log.warning("the model's logits have no bias of their own, so skew_correction has no effect")
    return None
