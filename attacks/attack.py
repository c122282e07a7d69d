"""What every attack shares. An attack is a mixin that overrides some of the honest client's hooks."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from hedgerow.attacks.terms import Terms, split_terms
from hedgerow.attacks.work import AttackWork, Knowledge, TrainingHooks, on_each_batch, on_each_gradient
from hedgerow.common.attributes import copied_attributes, plugin_classes, replace_attributes
from hedgerow.common.devices import to_device
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.common.mistakes import own_methods, refuse_copy
from hedgerow.common.randomness import Purpose, globals_seeded, plugin_draws, stream
from hedgerow.common.spec import Component, Registry, parse_spec
from hedgerow.common.user_code import load_installed_plugins
from hedgerow.strategies.rule import Rule

ClientT = TypeVar("ClientT")
# The entry of knowledge that holds an update which the adversary has forged already.
FORGED = "hedgerow.forged"
TRAINING_HOOKS = ("train", "on_batch", "on_gradient")


class Moment(IntEnum):
    """When a plugin attack may draw. All attackers then draw the same, wherever they run."""

    BEGINNING = 0
    DECIDING = 1
    OBSERVING = 2
    FORGING = 3
    SCORING = 4


@dataclass(frozen=True)
class Scene:
    """The federation as the attackers know it."""

    clients: int
    attackers: int
    rule: Rule | None = None
    ids: Sequence[int] = ()
    """The round's clients: the attackers, then those whose updates were seen, then the rest."""
    trained: int | None = None
    """How many leading columns the rule sees. The others are statistics."""
    round: int = 1
    """The round being attacked, from 1."""
    model: Tensor | None = None
    """The weights that the server sent in this round. Do not write to them."""
    layout: Layout | None = None
    """Where each of the model's tensors is in an update."""
    server_rate: float = 1.0
    """What the server multiplies the aggregate by."""
    seen: Sequence[int] = ()
    """The client of each row that `observe` gets."""
    sent: Tensor | None = None
    """Those rows as they were sent. Under `momentum`, `observe` gets the momenta instead."""
    own: Tensor | None = None
    """For an attack that `needs_own_updates`: what each attacker would send if it were honest."""


class _Origin(NamedTuple):
    """What `make_attack` was given."""

    spec: str = ""
    seed: int = 0
    terms: Terms = Terms()


class Attack(Component):
    """Override `on_batch`, `on_gradient`, `train` or `on_update`. To use the honest updates, extend `InformedAttack`.

    An attack that remembers anything between rounds also defines `state` and `restore`. All attackers share that one
    memory, which is checkpointed, and is the same on every engine.
    """

    needs_others: ClassVar[bool] = False
    """Whether it means nothing to an attacker who knows its own update alone."""
    _hedgerow_origin: ClassVar[_Origin] = _Origin()

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.defines("state")) != bool(self.defines("restore")):
            raise InputError(f"{self.name} needs both state and restore, or its memory would be lost")

    @classmethod
    def defines(cls, *hooks: str) -> list[str]:
        """Those of these hooks that it overrides."""
        return [h for h in hooks if getattr(cls, h, None) not in (None, getattr(InformedAttack, h))]

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        strays = [] if cls.defines(*TRAINING_HOOKS, "on_update") else own_methods(cls)
        idle = dict.fromkeys(strays, "an attack acts in on_batch, on_gradient, train or on_update")
        informed = ("observe", "forge", "vary", "needs_own_updates")
        return idle | dict.fromkeys(informed, "extend InformedAttack, not Attack")

    def check(self, scene: Scene) -> None:
        """Raise InputError if the attack is undefined for this federation."""

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        """Raise InputError if the attack is undefined for data like this batch."""

    @property
    def trains(self) -> bool:
        """Whether the attacker needs an update of its own."""
        return True

    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The inputs and labels to train on, in place of one attacker's batch. The first axis is the samples."""
        return inputs, labels

    def on_gradient(self, descent: Tensor) -> None:
        """Alter, in place, minus the gradient of one attacker's local step. It is a matrix of one row."""

    def train(self, work: AttackWork) -> Tensor:
        """One attacker's update, from any training that it likes. `work` has its data, the model and the loss."""
        return work.train()

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        """Alter, in place, one client's finished update."""

    def attacks_in(self, round_number: int) -> bool:
        """In the other rounds, and outside a spec's schedule, the attackers are honest and none of the hooks runs."""
        return True

    def state(self) -> dict[str, Tensor]:
        """What the attack remembers between rounds."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""

    def _state_for_later(self) -> Callable[[], dict[str, Tensor]]:
        """Gives the present state, whatever the attack does in the meantime."""
        return {key: value.clone() for key, value in self.state().items()}.copy

    def goal_metrics(self, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        """For an attack with a goal of its own: how far this model meets it, on these held-out inputs and targets."""
        return {}

    @property
    def has_memory(self) -> bool:
        return bool(self.defines("state"))

    @property
    def takes_turns(self) -> bool:
        """Whether hooks that run at each attacker may use the memory, which then passes from one to the next."""
        return self.has_memory and bool(self.defines(*TRAINING_HOOKS, "on_update", "vary"))

    def _training_hooks(self) -> TrainingHooks:
        return TrainingHooks(
            on_each_batch(self.on_batch) if self.defines("on_batch") else None,
            on_each_gradient(self.on_gradient) if self.defines("on_gradient") else None,
            may_draw=bool(plugin_classes(type(self))),
        )

    def mixed_into(self, client: type[ClientT]) -> type[ClientT]:
        """A subclass of `client` with this attack's hooks. They run on a copy of the attack, so no names collide."""
        attack = copy.copy(self)
        replace_attributes(attack, copied_attributes(self))
        members = {"attack": attack, "hooks": attack._training_hooks()}
        return cast(type[ClientT], type(type(self).__name__ + client.__name__, (client,), members))


class InformedAttack(Attack):
    """An attack that sees honest updates: everyone's if omniscient, the attackers' own if colluding.

    Write `observe`. Then either `forge` the update, or train it as any attack does, with `work.knowledge` in `train`.
    `jitter` adds Gaussian noise of about that many times the update's length, different for each attacker.
    """

    needs_own_updates: ClassVar[bool] = False
    """Whether omniscient attackers also train, to fill `Scene.own`."""

    jitter: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.defines("observe") and self.defines("forge", "vary", "on_update", *TRAINING_HOOKS)):
            raise InputError(f"{self.name} needs observe, and then forge or train")

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        if cls.defines("train"):
            return {"forge": "train gives the update; use work.knowledge there, or remove train"}
        reason = "forge gives the update with no training; replace it with train(work), which has work.knowledge"
        return dict.fromkeys(TRAINING_HOOKS, reason) if cls.defines("forge") else {}

    @property
    def trains(self) -> bool:
        return self.defines("train", "forge") != ["forge"]

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        """What an attacker needs to be told. Runs at the wiretap."""
        raise NotImplementedError

    def forge(self, knowledge: Knowledge) -> Tensor:
        """The update that every attacker sends. Runs in the attacker's process, or once if it has a memory.

        With a memory, it may instead return a row for each attacker, in order of id.
        """
        raise NotImplementedError

    def against(self, honest: Any, attackers: int = 1, **scene: Any) -> Tensor:
        """What it forges in one round with these honest updates, for trying it out. `scene` has `Scene`'s fields."""
        rows = torch.as_tensor(honest)
        return self.forge(self.observe(rows, Scene(len(rows) + attackers, attackers, **scene)))

    def vary(self, update: Tensor, knowledge: Knowledge, random: np.random.Generator) -> None:
        """Alter, in place, one attacker's copy of the forged update, or its trained one."""

    def forge_into(self, rows: Tensor, knowledge: Knowledge, randoms: Sequence[np.random.Generator]) -> None:
        """Write each attacker's update, or finish the trained one, from its own random stream."""
        if not self.trains:
            forged = knowledge[FORGED] if FORGED in knowledge else self.forge(knowledge)
            if forged.ndim == 2 and len(forged) not in (1, len(rows)):
                # An attacker who forges by itself does not know its place among the others.
                forged = forged[[int(random.integers(len(forged))) for random in randoms]]
            rows[:] = forged
        for row, random in zip(rows, randoms, strict=True):
            with own_draws(self, random, row.device):
                refuse_copy("vary", self.vary(row, knowledge, random), row)
            if self.jitter:
                noise = to_device(random.standard_normal(len(row), np.float32), row.device)
                row.add_(noise * (self.jitter * row.double().square().mean().sqrt()))


ATTACKS = Registry[Attack]("attack")
NO_ATTACK = "none"


def make_attack(spec: str, seed: int = 0) -> Attack | None:
    """The attack that `spec` names, such as `ipm:epsilon=100` or `ipm:from=50`; None for `none`."""
    if spec.strip().lower() == NO_ATTACK:
        return None
    name, given = parse_spec(spec)
    if name not in ATTACKS:
        load_installed_plugins()
    terms, own = split_terms(given, [key.rstrip("_") for key in ATTACKS.get(name, Attack).parameters()])
    with globals_seeded(stream(seed, Purpose.PLUGIN_ATTACK, Moment.BEGINNING)):
        attack = ATTACKS.build(spec if own == given else spec_of(name, own))
    if not attack.trains and (idle := attack.defines(*TRAINING_HOOKS)) and not attack.defines("forge"):
        raise InputError(f"{name}.{idle[0]} would never be called, since its trains is False")
    vars(attack)["_hedgerow_origin"] = _Origin(spec, seed, terms)
    return attack


def spec_of(name: str, parameters: Mapping[str, object]) -> str:
    """The inverse of `parse_spec`."""
    return f"{name}:{','.join(f'{key}={value}' for key, value in parameters.items())}" if parameters else name


def terms_of(attack: Attack) -> Terms:
    return attack._hedgerow_origin.terms


def claimed_samples(attack: Attack | None, samples: int) -> int:
    """The count that a client with this many samples reports, in a round in which it makes this attack."""
    return max(round(samples * terms_of(attack).claims), 1) if attack else samples


def is_active(attack: Attack, round_number: int) -> bool:
    """Whether both the spec's schedule and the attack itself want this round."""
    with shared_draws(attack, Moment.DECIDING, round_number):
        return terms_of(attack).include(round_number) and attack.attacks_in(round_number)


def seed_attack(attack: Attack | None, seed: int) -> None:
    """Give it the run's seed, before its first round. A client makes its attack before it knows that seed."""
    if attack and (origin := attack._hedgerow_origin).spec and origin.seed != seed and plugin_classes(type(attack)):
        # Made again, since it may have drawn as it was made.
        replace_attributes(attack, dict(vars(make_attack(origin.spec, seed))))


def shared_draws(
    attack: Attack, moment: Moment, round_number: int, device: torch.device | None = None
) -> AbstractContextManager[object]:
    """Key the global generators for a plugin's hook that speaks for all the attackers."""
    return plugin_draws(attack, attack._hedgerow_origin.seed, Purpose.PLUGIN_ATTACK, moment, round_number, device)


def alter_update(attack: Attack, update: Tensor, random: np.random.Generator) -> None:
    with own_draws(attack, random, update.device):
        refuse_copy("on_update", attack.on_update(update, random), update)


def own_draws(attacker: object, random: np.random.Generator, device: torch.device) -> AbstractContextManager[object]:
    """The same for a hook that alters one attacker's update. A child stream leaves the draws of `random` alone."""
    return globals_seeded(random.spawn(1)[0], device) if plugin_classes(type(attacker)) else nullcontext()
