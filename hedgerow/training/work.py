"""One round's local training for a few clients, as an algorithm directs it."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.devices import to_device
from hedgerow.common.errors import InputError
from hedgerow.common.mistakes import refuse_copy
from hedgerow.common.randomness import Purpose, globals_seeded, stream
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Training

from .descent import FEWEST_FOR_VMAP, Randoms, Statistics, is_past
from .optimisers import OPTIMISERS
from .shard import Shard

Adjust = Callable[[Tensor, Tensor, slice], object]
"""Alters, in place, minus the gradients of one step. It also gets these clients' weights, and their rows."""
TakeGradient = Callable[[np.ndarray, Tensor, Randoms, Tensor, Statistics, Sequence[Shard]], Tensor]
TakeSteps = Callable[
    [Shard, Tensor, Sequence[np.ndarray], np.random.Generator, float, Tensor, dict[str, Tensor]], Tensor | float
]
"""All of one client's steps of plain SGD at once. It writes the update, and returns the mean loss."""


def local_steps(settings: Training, shard: Shard) -> int:
    return settings.local_epochs * shard.batches_per_pass or settings.local_steps


@dataclass
class Carried:
    """What goes to a cohort and comes back, beside the flat weights."""

    statistics: Tensors = field(default_factory=dict)
    memory: Tensor | None = None
    """A row for each client, which training writes to."""
    broadcast: Tensor | None = None
    reported: list[dict[str, Tensor]] = field(default_factory=list)
    """Each client's statistics after training."""

    def for_rehearsal(self) -> "Carried":
        """A copy, for training whose results are thrown away."""
        return Carried(self.statistics, None if self.memory is None else self.memory.clone(), self.broadcast)


@dataclass
class LocalWork:
    """An algorithm calls `gradient` or `descend`, once. Both return the updates, a row for each client, to alter."""

    settings: Training
    round: int
    rate: float
    weights: Tensor
    memory: Tensor
    """What the algorithm remembers for each client, from zero. Write to it in place."""
    broadcast: Tensor
    """The vector that the server's half of the algorithm sends to all, from zero."""
    _shards: Sequence[Shard]
    _take_gradient: TakeGradient
    _out: Tensor
    _losses: Tensor
    _statistics: Statistics
    _padded_to: int = 0
    _loss_limit: float = 0.0
    _take_steps: TakeSteps | None = None
    _vmaps: bool = False

    def __post_init__(self) -> None:
        settings, shards = self.settings, self._shards
        self._randoms = [stream(settings.seed, Purpose.TRAINING, shard.client, self.round) for shard in shards]
        self._steps = [local_steps(settings, shard) for shard in shards]
        self._trained, self._begun = len(self.broadcast), False

    @property
    def model(self) -> Tensor:
        """The trained values that the server sent."""
        return self.weights[: self._trained]

    @property
    def steps(self) -> Tensor:
        """A column of each client's number of local steps."""
        return to_device(np.array(self._steps), self.weights.device)[:, None]

    def gradient(self) -> Tensor:
        """Minus the gradient of one batch, with that of the weight decay."""
        self._begun = True
        for part, rows in self._runs([shard.batch(self.round - 1) for shard in self._shards]):
            self._losses[part] = self._step(part, rows, self.weights)
        if decay := self.settings.weight_decay:
            self._out[:, : self._trained].sub_(self.model, alpha=decay)
        return self._out[:, : self._trained]

    def descend(self, adjust: Adjust | None = None) -> Tensor:
        """New weights minus old, after the local steps."""
        self._begun = True
        if self._take_steps and not adjust and not (self._vmaps and self._repays_vmap()):
            for member, (shard, own, random) in enumerate(
                zip(self._shards, self._batches(), self._randoms, strict=True)
            ):
                self._losses[member] = self._take_steps(
                    shard, self.weights, list(own), random, self.rate, self._out[member], self._statistics[member]
                )
            return self._out[:, : self._trained]
        trained, out, local = self._trained, self._out, self.weights.repeat(len(self._shards), 1)
        direct = OPTIMISERS.build(self.settings.optimiser).start(local[:, :trained], self.settings.weight_decay)
        self._losses.zero_()
        for step, batches in enumerate(zip_longest(*self._batches(), fillvalue=())):
            for part, rows in self._runs(batches):
                losses = self._step(part, rows, local[part])
                self._losses[part] += losses
                descent, own = out[part, :trained], local[part, :trained]
                if self._loss_limit:
                    # A row may hold several models end to end, each with its own loss.
                    past = is_past(losses, self._loss_limit, step).view(len(descent), -1, 1)
                    descent.unflatten(1, (past.shape[1], -1)).masked_fill_(past, 0)
                if adjust:
                    refuse_copy("adjust", adjust(descent, own, part), descent)
                direct(descent, own, part, step + 1)
                own.add_(descent, alpha=self.rate)
                if trained < out.shape[1]:
                    local[part, trained:].add_(out[part, trained:])
        torch.sub(local, self.weights, out=out)
        self._losses.view(len(out), -1).div_(self.steps)
        return out[:, :trained]

    def _batches(self) -> list[Iterator[np.ndarray]]:
        """Each client's, for this round."""
        pairs = zip(self._shards, self._steps, strict=True)
        return [map(shard.batch, range((self.round - 1) * steps, self.round * steps)) for shard, steps in pairs]

    def _repays_vmap(self) -> bool:
        """Whether enough neighbours have equal batches. Costs are in the steps of a client who trains alone."""
        steps = zip_longest(*(map(len, own) for own in self._batches()))
        runs = [len(list(run)) for lengths in steps for length, run in groupby(lengths) if length]
        return sum(1.5 * min(clients, FEWEST_FOR_VMAP) for clients in runs) < sum(runs)

    def _step(self, part: slice, rows: np.ndarray, weights: Tensor) -> Tensor:
        own = self._randoms[part], self._out[part], self._statistics[part], self._shards[part]
        return self._take_gradient(rows, weights, *own)

    def _runs(self, batches: Sequence[Sized]) -> Iterator[tuple[slice, np.ndarray]]:
        """Neighbours with equal batches train together, as a row of indices each. Padding is -1."""
        start = 0
        for length, run in groupby(batches, lambda batch: len(batch) and max(len(batch), self._padded_to)):
            together = list(run)
            if length:
                rows = np.full((len(together), length), -1)
                for row, batch in zip(rows, together, strict=True):
                    row[: len(batch)] = batch
                yield slice(start, start + len(together)), rows
            start += len(together)


def train_keyed(train: Callable[[LocalWork], object], work: LocalWork) -> bool:
    """Train under a plugin's algorithm or attack, with the global generators keyed by the work's first client.

    If several clients shared those draws, their updates would depend on the cohort, and so on the engine. The work is
    then undone and the result is False: they must train one by one. A plugin that draws nothing keeps its speed.
    """
    # Clients with no memory share one zero.
    memory = work.memory.clone() if len(work.memory) > 1 and work.memory.stride(0) else None
    source = stream(work.settings.seed, Purpose.PLUGIN_TRAINING, work._shards[0].client, work.round)
    with globals_seeded(source, work.weights.device) as has_drawn:
        refuse_copy("the algorithm's train", train(work), work._out)
        if not work._begun:
            raise InputError("the algorithm's train must call work.gradient() or work.descend()")
        if len(work.memory) == 1 or not has_drawn():
            return True
    if memory is not None:
        work.memory.copy_(memory)
    return False
