"""Training a cohort of clients at once. A networked client is a cohort of one."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.attacks.work import Batch, TrainingHooks
from hedgerow.common.attributes import plugin_classes
from hedgerow.common.devices import to_device
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.common.memory import is_out_of_memory
from hedgerow.experiment.config import Training
from hedgerow.models.calling import returns_probabilities
from hedgerow.tasks import Dataset, Samples

from .batching import choose_batching, smallest_batch, unmet_by_sparse
from .dense import DenseDescent
from .descent import LoopDescent, Randoms, Statistics, VmapDescent
from .losses import class_weights_of, training_objective, with_weights
from .optimisers import is_plain
from .precision import PRECISIONS
from .shard import Shard
from .work import Carried, LocalWork, TakeSteps, train_keyed

if TYPE_CHECKING:
    from .sparse import SparseSGD

HONEST = TrainingHooks()


class Recipe(Protocol):
    """The clients' half of an algorithm."""

    def batch_size(self, settings: Training, samples: int) -> int: ...

    def train(self, work: LocalWork) -> None: ...


class Trainer:
    hooks = HONEST
    """An attack that is mixed in overrides these."""

    def __init__(
        self,
        settings: Training,
        dataset: Dataset,
        model: nn.Module,
        samples: Samples,
        rows: Mapping[int, np.ndarray],
        recipe: Recipe,
    ) -> None:
        """`rows` gives each member's indices into `samples`, which are on the model's device."""
        self.settings, self.dataset, self.samples, self._recipe = settings, dataset, samples, recipe
        self.layout = Layout.of_model(model)
        probe = dataset.batch(samples.take(np.array([0, -1])))
        self._smallest_batch = smallest_batch(model, probe[0])
        self._objective = training_objective(settings, dataset)
        if settings.loss and returns_probabilities(model):
            raise InputError(
                f"loss {settings.loss} is given logits, but the model returns probabilities; "
                "move its last softmax or sigmoid into the loss"
            )
        self.seat(rows)
        probe = probe[0], self._targets(probe[1][None], self.shards[:1])[0]
        batch_sizes = self._smallest_batch, max(shard.batch_size for shard in self.shards)
        self.descent, self.chunk = choose_batching(settings, model, self.layout, self._objective, probe, batch_sizes)
        self._loop = self.descent.loop if isinstance(self.descent, VmapDescent) else self.descent
        for descent in filter(None, (self.descent, self._loop)):
            descent.precision = PRECISIONS[settings.precision]
        self._padded_to = settings.batch_size if self._pads() else 0
        self._plain_steps = is_plain(settings.optimiser) and not (settings.weight_decay or settings.gradient_limit)
        self.sparse: Callable[[], SparseSGD] | None = None
        if settings.batching == "sparse":
            self.take_sparse_steps()

    def take_sparse_steps(self) -> None:
        if unmet := unmet_by_sparse(self.settings, self.descent, self.samples):
            raise InputError(f"batching = sparse needs {' and '.join(unmet)}; otherwise set batching = auto")

        def make() -> "SparseSGD":
            from .sparse import SparseSGD

            assert isinstance(self.descent, DenseDescent)
            return SparseSGD(self.descent, self.dataset, self.samples)

        # On first use, since not every algorithm takes plain steps.
        self.sparse = cache(make)

    def _pads(self) -> bool:
        """Whether short batches are padded, so that unequal clients share each call.

        Padding changes rounding, so the choice never depends on who is in the cohort.
        """
        settings, descent = self.settings, self.descent
        if self._sees_batches(self.hooks) or settings.partition == "iid" or not isinstance(descent, DenseDescent):
            return False
        return descent.gains_from_padding(settings.batch_size, self.samples.labels.device)

    def _sees_batches(self, hooks: TrainingHooks) -> bool:
        return hooks.on_batch is not None or type(self.dataset).augment is not Dataset.augment

    def seat(self, rows: Mapping[int, np.ndarray]) -> None:
        """Make these clients the cohort's members."""
        settings, smallest = self.settings, self._smallest_batch
        self.shards = [
            Shard(client, own, self._recipe.batch_size(settings, len(own)), settings.seed, smallest)
            for client, own in rows.items()
        ]
        if min(shard.batch_size for shard in self.shards) < smallest:
            raise InputError(f"this model needs at least {smallest} samples in each batch and on each client")
        self._class_weights: dict[int, Tensor] = {}
        for client, own in rows.items() if settings.class_weights else ():
            labels = self.samples.labels[to_device(own, self.samples.labels.device)].long()
            weights = class_weights_of(settings.class_weights, labels.cpu().numpy(), self.dataset.class_count)
            self._class_weights[client] = to_device(weights.astype(np.float32), labels.device)

    def first_member_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What the first member would descend on, for this batch."""
        return self._objective.loss(outputs, self._targets(labels[None], self.shards[:1])[0])

    def _targets(self, labels: Tensor, shards: Sequence[Shard]) -> Tensor:
        if not self._class_weights:
            return labels
        return with_weights(labels, torch.stack([self._class_weights[shard.client] for shard in shards]))

    @torch.no_grad()
    def train(
        self,
        weights: Tensor,
        round_number: int,
        rate: float,
        out: Tensor,
        carried: Carried | None = None,
        hooks: TrainingHooks = HONEST,
    ) -> Tensor:
        """Write each member's update into its row of `out`, and return their mean losses."""
        carried, losses, start = carried or Carried(), out.new_zeros(len(out)), 0
        nothing = out.new_zeros(1).expand(self.layout.trained)
        memory = nothing.expand(len(out), -1) if carried.memory is None else carried.memory
        broadcast = nothing if carried.broadcast is None else carried.broadcast
        carried.reported = [{} for _ in self.shards]
        plugin, alone = plugin_classes(type(self._recipe)) or hooks.may_draw, bool(hooks.on_step)
        padded_to, vmaps = 0 if hooks.on_batch else self._padded_to, isinstance(self.descent, VmapDescent)
        manner = padded_to, hooks.loss_limit, self._whole_steps(hooks), vmaps
        while start < len(out):
            # Equal chunks, so that no small last one wastes a pass.
            part = slice(start, start + 1 if alone else start - (-len(out) // -(-len(out) // self.chunk)))
            # Larger clients first, so that those who still have a full batch to train on are neighbours.
            seats = range(len(out))[part]
            members = sorted(seats, key=lambda member: -len(self.shards[member].rows))
            rows = part if members == list(seats) else to_device(np.array(members), out.device)
            shards, statistics = [self.shards[k] for k in members], [dict(carried.statistics) for _ in members]
            try:
                own_memory = memory[part if carried.memory is None else rows]
                given = self.settings, round_number, rate, weights, own_memory, broadcast, shards
                work = LocalWork(*given, partial(self._gradient, hooks), out[part], losses[part], statistics, *manner)
                if not plugin:
                    self._recipe.train(work)
                elif not train_keyed(self._recipe.train, work):
                    alone = True
                    continue
            except (RuntimeError, MemoryError) as error:
                if len(shards) == 1 or not is_out_of_memory(error):
                    raise
                self.chunk = len(shards) // 2
                continue
            if rows is not part:
                out[rows], losses[rows] = out[part].clone(), losses[part].clone()
                if carried.memory is not None:
                    memory[rows] = own_memory
            for member, own in zip(members, statistics, strict=True):
                carried.reported[member] = own
            start = part.stop
        return losses

    def _whole_steps(self, hooks: TrainingHooks) -> TakeSteps | None:
        """A way to take a client's steps without ever laying out a gradient, if nothing needs to see one."""
        if not self._plain_steps or hooks.on_step or (hooks.on_gradient and not hooks.sign):
            return None
        if self.sparse:
            return partial(self._sparse_steps, hooks)
        if isinstance(loop := self._loop, LoopDescent) and not loop.writes_weights:
            return partial(self._looped_steps, loop, hooks)
        return None

    @property
    def models_at_once(self) -> int:
        """How many models `train_models` can take, if the model has no statistics."""
        return 0 if self.sparse or isinstance(self.descent, LoopDescent) else self.chunk // len(self.shards)

    @torch.no_grad()
    def train_models(self, weights: Tensor, round_number: int, rate: float) -> tuple[Tensor, Tensor]:
        """Each member's update and mean loss for each row of `weights`, as (members, models, ...).

        The algorithm sees the models end to end as one long vector, so it must treat each value by itself.
        """
        members, joined = len(self.shards), weights.flatten()
        out, losses = joined.new_empty(members, len(joined)), joined.new_zeros(members, len(weights))
        nothing = joined.new_zeros(1).expand_as(out)
        given = self.settings, round_number, rate, joined, nothing, nothing[0], self.shards
        manner = self._padded_to, self.hooks.loss_limit
        self._recipe.train(LocalWork(*given, self._gradients_of_models, out, losses, [{}] * members, *manner))
        return out.view(members, *weights.shape), losses

    def _sparse_steps(
        self,
        hooks: TrainingHooks,
        shard: Shard,
        weights: Tensor,
        batches: Sequence[np.ndarray],
        random: np.random.Generator,
        rate: float,
        out: Tensor,
        _: dict[str, Tensor],
    ) -> float:
        def altered(rows: np.ndarray) -> tuple[Tensor, Tensor]:
            inputs, labels = self.batch(rows[None], [random], hooks)
            return inputs[0], labels[0]

        assert self.sparse
        hook = altered if self._sees_batches(hooks) else None
        return self.sparse().descend(weights, batches, hook, random, rate * (hooks.sign or 1), hooks.loss_limit, out)

    def _looped_steps(
        self,
        loop: LoopDescent,
        hooks: TrainingHooks,
        shard: Shard,
        weights: Tensor,
        batches: Sequence[np.ndarray],
        random: np.random.Generator,
        rate: float,
        out: Tensor,
        moved: dict[str, Tensor],
    ) -> Tensor:
        def prepared(rows: np.ndarray) -> Batch:
            if not (altered or self._class_weights):
                return self._gather(rows)
            inputs, labels = self.batch(rows[None], [random], hooks)
            return inputs[0], self._targets(labels, [shard])[0]

        rate, altered = rate * (hooks.sign or 1), self._sees_batches(hooks)
        return loop.descend(weights, map(prepared, batches), random, rate, hooks.loss_limit, out, moved, altered)

    def _gradient(
        self,
        hooks: TrainingHooks,
        rows: np.ndarray,
        weights: Tensor,
        randoms: Randoms,
        out: Tensor,
        moved: Statistics,
        shards: Sequence[Shard],
    ) -> Tensor:
        inputs, labels = self.batch(rows, randoms, hooks)
        losses = self._descend(hooks, rows, weights, inputs, self._targets(labels, shards), randoms, out, moved)
        if hooks.on_step:
            trained = self.layout.trained
            hooks.on_step(shards[0].client, out[0, :trained], weights.reshape(-1)[:trained].clone())
        return losses

    def _gradients_of_models(
        self, rows: np.ndarray, weights: Tensor, randoms: Randoms, out: Tensor, _: Statistics, shards: Sequence[Shard]
    ) -> Tensor:
        size, models = self.layout.size, out.shape[1] // self.layout.size
        inputs, labels = self.batch(rows, randoms, self.hooks)
        sides = inputs, self._targets(labels, shards)
        inputs, targets = (side[:, None].expand(-1, models, *side.shape[1:]) for side in sides)
        each = weights.expand_as(out).reshape(-1, size), inputs.flatten(0, 1), targets.flatten(0, 1)
        return self._descend(self.hooks, rows, *each, randoms, out.view(-1, size), ()).view(-1, models)

    def batch(self, rows: np.ndarray, randoms: Randoms, hooks: TrainingHooks) -> Batch:
        """The inputs and labels of these samples. There is a row of indices, and a stream, for each client."""
        batch = self._gather(np.where(rows < 0, rows[:, :1], rows).ravel())
        inputs, labels = (side.reshape(*rows.shape, *side.shape[1:]) for side in batch)
        if self.settings.augment:
            inputs = self.dataset.augment(inputs, list(randoms))
        return hooks.on_batch(inputs, labels, self.dataset.class_count) if hooks.on_batch else (inputs, labels)

    def _gather(self, rows: np.ndarray) -> Batch:
        chosen = to_device(rows, self.samples.labels.device)
        return self.dataset.batch(Samples(*(side.index_select(0, chosen) for side in self.samples)))

    def _descend(
        self,
        hooks: TrainingHooks,
        rows: np.ndarray,
        weights: Tensor,
        inputs: Tensor,
        targets: Tensor,
        randoms: Randoms,
        out: Tensor,
        moved: Statistics,
    ) -> Tensor:
        if self._padded_to and isinstance(self.descent, DenseDescent):
            losses = self.descent(weights, inputs, targets, randoms, out, moved, real=rows >= 0)
        else:
            losses = self.descent(weights, inputs, targets, randoms, out, moved)
        descent = out[:, : self.layout.trained]
        if limit := self.settings.gradient_limit:
            descent.mul_((limit / descent.norm(dim=1, keepdim=True)).clamp(max=1))
        if hooks.on_gradient:
            hooks.on_gradient(descent)
        return losses
