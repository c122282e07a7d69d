"""Making some nodes of an ordinary Flower app Byzantine."""

import logging
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, RecordDict
from torch import Tensor

from hedgerow.attacks import Attack, InformedAttack, Scene, make_attack
from hedgerow.attacks.attack import Moment, alter_update, is_active, seed_attack, shared_draws, terms_of
from hedgerow.attacks.work import on_each_gradient
from hedgerow.common.errors import InputError, unknown
from hedgerow.common.layout import Layout
from hedgerow.common.randomness import Purpose, globals_seeded, stream
from hedgerow.common.tensors import pack, unpack
from hedgerow.strategies.chain import make_rule
from hedgerow.strategies.context import RoundContext

from .alteration import Alteration, Arrays, Training
from .clients import wrap

log = logging.getLogger("flwr")

Nodes = Collection[int] | Callable[[Context], bool]
Knowledge = Literal["own", "colluding", "omniscient"]

_STATE = "hedgerow.attack"
_PARTITION, _PARTITIONS = "partition-id", "num-partitions"


def attacked(
    app: Any,
    attack: str,
    nodes: Nodes | None = None,
    seed: int = 0,
    *,
    knowledge: Knowledge | None = None,
    rule: str | None = None,
) -> Any:
    """`app`, with these nodes' training replies altered by `attack`.

    Args:
        app: A `ClientApp` of either API, or a `client_fn`. A `NumPyClient` or `Client` object is one node, and attacks.
        attack: The attack's spec, such as `alie` or `ipm:epsilon=10`.
        nodes: Values of the node config's `partition-id`, or a test of the context. By default, every node.
        seed: Keys an attack that is random.
        knowledge: The honest updates that an attacker forges from: its `own`, those of the `colluding` attackers, or,
            if `omniscient`, those of all other nodes. It learns the others' by training as they would, so it needs a
            simulation. The default is `own`, or `colluding` for an attack that needs several.
        rule: The spec of the server's rule, for an attack that searches against it.

    Examples:
        >>> from flwr.clientapp import ClientApp
        >>> isinstance(attacked(ClientApp(), "alie", nodes=[0, 1]), ClientApp)
        True
    """
    behaviour = make_attack(attack)
    if behaviour is None:
        return app
    if idle := behaviour.defines("on_batch", "train", "check_batch", "goal_metrics"):
        raise InputError(
            f"{behaviour.name}.{idle[0]} needs the model or the training batches, which a wrapper cannot see; "
            "use `hedgerow run`"
        )
    if terms_of(behaviour).claims != 1:
        raise InputError("a wrapper alters only the update, so it takes no claims; use `hedgerow run`")
    knowledge = knowledge or ("colluding" if behaviour.needs_others else "own")
    if knowledge not in ("own", "colluding", "omniscient"):
        raise unknown("knowledge", str(knowledge), ["own", "colluding", "omniscient"])
    if knowledge == "omniscient":
        knowledge = terms_of(behaviour).knowledge or knowledge
    is_object = not callable(app)
    alone = knowledge == "own" or (knowledge == "colluding" and isinstance(nodes, Collection) and len(set(nodes)) == 1)
    if (behaviour.needs_others and alone) or (is_object and knowledge != "own"):
        raise InputError(
            f"{behaviour.name} needs other clients' updates, which a lone attacker cannot see; wrap a ClientApp or a "
            "client_fn, and name two or more nodes or give knowledge='omniscient'"
        )
    if is_object and nodes is not None and (callable(nodes) or len(nodes) != 1):
        raise InputError("a client object is one node; wrap only the attackers' objects, or wrap the client_fn")
    if rule:
        make_rule(rule, f=1)
    node = next(iter(nodes)) if is_object and isinstance(nodes, Collection) else 0
    return wrap(app, _Rehearsal(attack, nodes, seed, knowledge, rule), node)


@dataclass
class _Rehearsal(Alteration):
    spec: str
    nodes: Nodes | None
    seed: int
    knowledge: Knowledge
    rule: str | None

    def applies(self, context: Context) -> bool:
        if self.nodes is None or callable(self.nodes):
            return self.nodes is None or self.nodes(context)
        return int(context.node_config.get(_PARTITION, -1)) in self.nodes

    def alter(self, training: Training) -> Arrays:
        # A simulation's workers serve many nodes in turn, so only the context can hold an attacker's memory.
        context, attack = training.context, make_attack(self.spec)
        assert attack
        seed_attack(attack, self.seed)
        memory: Any = context.state.config_records.get(_STATE, {})
        if "attack" in memory:
            attack.restore(unpack(memory["attack"], torch.device("cpu")))
        number = training.round or memory.get("round", 0) + 1
        update = _vector(training.changes(), layout := Layout.of_arrays(training.start))
        if attacking := is_active(attack, number):
            self._forge(attack, update, training, layout, number)
        kept = {"attack": pack(attack.state())} if attack.has_memory else {}
        context.state[_STATE] = ConfigRecord({"round": number, **kept})
        if not attacking:
            return training.trained
        changes = layout.arrays(update)
        return {key: start + changes[key] for key, start in training.start.items()}

    def _forge(self, attack: Attack, update: Tensor, training: Training, layout: Layout, number: int) -> None:
        node = zlib.crc32(str(training.context.node_config.get(_PARTITION, training.context.node_id)).encode())
        own_random, knowledge = stream(self.seed, Purpose.ATTACK, node, number), {}
        if isinstance(attack, InformedAttack):
            seen, scene = self._view(attack, update, training, layout, number)
            with shared_draws(attack, Moment.OBSERVING, number):
                knowledge = attack.observe(seen, scene)
        else:
            self._check(attack, training.context)
        if attack.defines("on_gradient") and attack.trains:
            with globals_seeded(stream(self.seed, Purpose.PLUGIN_TRAINING, node, number)):
                on_each_gradient(attack.on_gradient)(update[None, : layout.trained])
        if isinstance(attack, InformedAttack):
            with shared_draws(attack, Moment.FORGING, number):
                attack.forge_into(update[None], knowledge, [own_random])
        alter_update(attack, update, own_random)

    def _check(self, attack: Attack, context: Context) -> None:
        """For attackers who work alone. Only a simulation tells them the federation's size."""
        if attack.defines("check") and _PARTITIONS in context.node_config:
            attackers, honest = self._sides(context)
            attack.check(Scene(len(attackers + honest), len(attackers)))

    def _view(
        self, attack: InformedAttack, update: Tensor, training: Training, layout: Layout, number: int
    ) -> tuple[Tensor, Scene]:
        model = _vector(training.start, layout)
        scene = Scene(2, 1, trained=layout.trained, round=number, model=model, layout=layout)
        if self.knowledge == "own":
            self._check(attack, training.context)
            return update[None], replace(scene, own=update[None])
        attackers, honest = self._sides(training.context)
        if not (watched := attackers if self.knowledge == "colluding" else honest):
            raise InputError("omniscient attackers need at least one honest node")
        own = seen = self._spy(watched, training, layout, number)
        if watched is honest:
            own = self._spy(attackers, training, layout, number) if attack.needs_own_updates else None
        context = RoundContext(round=number, model=model[: layout.trained])
        rule = make_rule(self.rule, len(attackers), self.seed).in_round(context) if self.rule else None
        ids = attackers + honest
        attack.check(scene := replace(scene, clients=len(ids), attackers=len(attackers), rule=rule, ids=ids, own=own))
        return seen, scene

    def _spy(self, nodes: list[int], training: Training, layout: Layout, number: int) -> Tensor:
        """These nodes' honest updates. Each attacker trains them with the same seeds, so all agree."""
        assert training.train_as
        context, rows = training.context, []
        for node in nodes:
            other = _as_node(context, node)
            with globals_seeded(stream(self.seed, Purpose.TRAINING, node, number)):
                rows.append(_vector(training.changes(training.train_as(other)), layout))
            context.state.update({f"{_STATE}.{node}.{name}": record for name, record in other.state.items()})
        return torch.stack(rows)

    def _sides(self, context: Context) -> tuple[list[int], list[int]]:
        """The attackers' partitions, and the honest ones."""
        everyone = self._partitions(context)
        attackers = [node for node in everyone if self.applies(_as_node(context, node))]
        return attackers, [node for node in everyone if node not in attackers]

    def _partitions(self, context: Context) -> list[int]:
        if _PARTITIONS in context.node_config:
            return list(range(int(context.node_config[_PARTITIONS])))
        if self.knowledge == "omniscient" or not isinstance(self.nodes, Collection):
            raise InputError(f"attackers who share updates need {_PARTITIONS} in the node config, as in a simulation")
        log.warning("the node config has no %s, so the attackers take themselves for the largest minority", _PARTITIONS)
        return sorted(self.nodes) + [max(self.nodes) + 1 + place for place in range(len(self.nodes) + 1)]


def _as_node(context: Context, node: int) -> Context:
    """Another partition's context, with the state that this attacker keeps for it."""
    prefix = f"{_STATE}.{node}."
    state = RecordDict({name.removeprefix(prefix): r for name, r in context.state.items() if name.startswith(prefix)})
    return Context(context.run_id, node, {**context.node_config, _PARTITION: node}, state, context.run_config)


def _vector(changes: Arrays, layout: Layout) -> Tensor:
    return torch.from_numpy(np.concatenate([changes[slot.key].ravel() for slot in layout.slots], dtype=float))
