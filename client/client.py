"""The client: a trainer, with the hooks that an attack overrides."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from hedgerow.algorithms import make_algorithm
from hedgerow.algorithms.privacy import check_privacy
from hedgerow.attacks import Attack, InformedAttack, Knowledge, Scene
from hedgerow.attacks.attack import Moment, own_draws, shared_draws
from hedgerow.common.randomness import Purpose, stream
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Training
from hedgerow.numerics.privacy import privatise
from hedgerow.tasks import Dataset, Samples
from hedgerow.training.trainer import Trainer
from hedgerow.training.work import Carried


class Client(Trainer):
    """Attacks override `trains` and the three `on_` hooks; see `Attack`."""

    trains = True

    def __init__(
        self, settings: Training, dataset: Dataset, model: nn.Module, samples: Samples, rows: Mapping[int, np.ndarray]
    ) -> None:
        Trainer.__init__(self, settings, dataset, model, samples, rows, algorithm := make_algorithm(settings.algorithm))
        check_privacy(settings, algorithm, self.layout)

    def train(
        self, weights: Tensor, round_number: int, rate: float, out: Tensor, carried: Carried | None = None
    ) -> Tensor:
        """Under differential privacy an honest client clips and noises its update, and withholds all else."""
        losses, settings = Trainer.train(self, weights, round_number, rate, out, carried), self.settings
        if not settings.privacy_noise or isinstance(self, Attack):
            return losses
        for row in out:
            privatise(row, settings.privacy_clip, settings.privacy_noise)
        if carried:
            carried.reported = []
        return losses.fill_(math.nan)

    def _alters_batches(self) -> bool:
        return type(self).on_batch not in (Trainer.on_batch, Attack.on_batch)

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        pass

    def update(
        self, weights: Tensor, round_number: int, rate: float, out: Tensor, carried: Carried | None = None
    ) -> Tensor | None:
        """Write each member's update into its row of `out`. Returns their mean losses, if they trained."""
        losses = self.train(weights, round_number, rate, out, carried) if self.trains else None
        if type(self).on_update is not Client.on_update:
            for row, random in zip(out, _attack_streams(self, round_number), strict=True):
                with own_draws(self, random, row.device):
                    self.on_update(row, random)
        return losses


def attack_with(
    client: Client,
    attack: Attack,
    work: tuple[Tensor, int, float, Tensor],
    carried: Carried,
    knowledge: Knowledge | None,
    memory: Tensors | None,
) -> tuple[Tensor | None, Tensors | None]:
    """The round of a client that has this attack mixed in. Returns its losses, and the memory if it was lent one."""
    weights, round_number, _, out = work
    # An attack's memory is in one object, whichever hook reads it.
    attacker: Any = client if attack.has_memory else attack
    if memory or (memory is not None and attacker.state()):
        attacker.restore({key: value.clone() for key, value in memory.items()})
    if isinstance(attacker, InformedAttack):
        with shared_draws(attack, Moment.FORGING, round_number, out.device):
            if knowledge is None:
                # With nothing overheard, their own updates are all that the attackers know.
                client.train(*work, carried.for_rehearsal())
                scene = Scene(max(client.settings.clients, 2), len(out), round=round_number, model=weights)
                knowledge = attacker.observe(out, scene) if out.isfinite().all() else None
            if knowledge is not None:
                attacker.forge_into(out, knowledge, _attack_streams(client, round_number))
    return client.update(*work, carried), None if memory is None else attacker.state()


def _attack_streams(client: Client, round_number: int) -> list[np.random.Generator]:
    return [stream(client.settings.seed, Purpose.ATTACK, shard.client, round_number) for shard in client.shards]
