"""The client: a trainer, with the hooks that an attack overrides."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.algorithms import make_algorithm
from hedgerow.attacks import Attack, InformedAttack, Knowledge, Scene
from hedgerow.attacks.attack import Moment, alter_update, shared_draws
from hedgerow.client.attacking import MemberWork
from hedgerow.common.errors import InputError
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import Purpose, globals_seeded, stream, torch_seeded
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.config import Training
from hedgerow.tasks import Dataset, Samples
from hedgerow.training.trainer import Trainer
from hedgerow.training.work import Carried


class Client(Trainer):
    """`train` is what an honest client does. `update` is the same, unless an attack is mixed in."""

    attack: Attack | None = None

    def __init__(
        self, settings: Training, dataset: Dataset, model: nn.Module, samples: Samples, rows: Mapping[int, np.ndarray]
    ) -> None:
        Trainer.__init__(self, settings, dataset, model, samples, rows, algorithm := make_algorithm(settings.algorithm))
        self._sends_gradients = algorithm.sends_gradients
        if attack := self.attack:
            self._model = copy_to_train(model) if attack.defines("train") else None
            # Its hooks may read these two of the client's, unless it has its own use for the names.
            lent = {"settings": settings, "layout": self.layout}
            vars(attack).update({name: value for name, value in lent.items() if not hasattr(attack, name)})

    def update(
        self,
        weights: Tensor,
        round_number: int,
        rate: float,
        out: Tensor,
        carried: Carried | None = None,
        knowledge: Knowledge | None = None,
    ) -> Tensor | None:
        """Write each member's update into its row of `out`. Returns their mean losses, if they trained."""
        attack, work, losses = self.attack, (weights, round_number, rate, out, carried or Carried()), None
        if attack is None:
            return self.train(*work)
        if attack.defines("train"):
            losses = self._train_each(attack, *work, knowledge or {})
        elif attack.trains:
            losses = self.train(*work, self.hooks)
        if isinstance(attack, InformedAttack) and attack.trains and knowledge is not None:
            attack.forge_into(out, knowledge, _attack_streams(self, round_number))
        if attack.defines("on_update"):
            for row, random in zip(out, _attack_streams(self, round_number), strict=True):
                alter_update(attack, row, random)
        return losses

    def _train_each(
        self,
        attack: Attack,
        weights: Tensor,
        round_number: int,
        rate: float,
        out: Tensor,
        carried: Carried,
        knowledge: Knowledge,
    ) -> Tensor:
        assert self._model is not None
        seeded = globals_seeded if self.hooks.may_draw else torch_seeded
        losses, carried.reported = out.new_full((len(out),), math.nan), [{} for _ in out]
        for place, (shard, random) in enumerate(zip(self.shards, _attack_streams(self, round_number), strict=True)):
            member, memory = copy.copy(self), None if carried.memory is None else carried.memory[place : place + 1]
            member.shards, given = [shard], Carried(carried.statistics, memory, carried.broadcast)
            # The first child stream is that of `vary` and `on_update`.
            _, for_globals, own = random.spawn(3)
            told = {key: value.clone() for key, value in knowledge.items()}
            work = MemberWork(round_number, rate, weights, told, own, member, self._model, self._sends_gradients, given)
            with seeded(for_globals, out.device), torch.enable_grad():
                update = attack.train(work)
            if not isinstance(update, Tensor) or update.shape != weights.shape:
                raise InputError(
                    f"{attack.name}.train must return a vector of {len(weights):,} values, "
                    "as work.train() and work.update_of(model) do"
                )
            out[place] = update.detach()
            if work.last:
                losses[place : place + 1], trained = work.last
                carried.reported[place] = trained.reported[0]
                if memory is not None and trained.memory is not None:
                    memory.copy_(trained.memory)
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
    attacker = client.attack if client.attack and attack.has_memory else attack
    if memory or (memory is not None and attacker.state()):
        attacker.restore({key: value.clone() for key, value in memory.items()})
    if isinstance(attacker, InformedAttack):
        with shared_draws(attack, Moment.FORGING, round_number, out.device):
            if knowledge is None:
                # With nothing overheard, their own updates are all that the attackers know.
                client.train(*work, carried.for_rehearsal())
                if not out.isfinite().all():
                    return None, memory
                scene = Scene(max(client.settings.clients, 2), len(out), round=round_number, model=weights, own=out)
                knowledge = attacker.observe(out, replace(scene, trained=client.layout.trained, layout=client.layout))
            if not attacker.trains:
                attacker.forge_into(out, knowledge, _attack_streams(client, round_number))
    return client.update(*work, carried, knowledge), None if memory is None else attacker.state()


def _attack_streams(client: Client, round_number: int) -> list[np.random.Generator]:
    return [stream(client.settings.seed, Purpose.ATTACK, shard.client, round_number) for shard in client.shards]
