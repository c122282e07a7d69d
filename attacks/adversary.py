"""The one owner of who attacks when, what they may know and what they remember. It is the same on every engine."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hedgerow.attacks.attack import (
    FORGED,
    Attack,
    InformedAttack,
    Knowledge,
    Moment,
    Scene,
    is_active,
    shared_draws,
    terms_of,
)
from hedgerow.common.attributes import Watch, fingerprint, plugin_classes
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.common.tensors import Tensors, pack, placed, unpack
from hedgerow.strategies.insight import detached, disguise, perceive
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.state import entries_under, prefixed

_MEMORY, _LENT, _UNINFORMED = "hedgerow.memory.", "hedgerow.lent", "hedgerow.uninformed"


class Orders(NamedTuple):
    """Who is to do what next in a round."""

    honest: Sequence[int] = ()
    """With the attackers who lie low in this round."""
    rehearsing: Sequence[int] = ()
    """Attackers who train only to show each other the result."""
    attacking: Sequence[int] = ()
    knowledge: Knowledge | None = None
    memory: Tensors | None = None
    """The attack's state, lent to one attacker."""

    def briefing(self) -> bytes:
        """The knowledge and the memory, for an attacker in another process."""
        tensors = dict(self.knowledge or {})
        if self.memory is not None:
            tensors |= prefixed(_MEMORY, self.memory) | {_LENT: torch.ones(1)}
        return pack(tensors if self.knowledge is not None else tensors | {_UNINFORMED: torch.ones(1)})

    @classmethod
    def from_briefing(cls, content: bytes, device: torch.device) -> "Orders":
        tensors = unpack(content, torch.device("cpu"))
        knowledge = {key: value.to(device) for key, value in tensors.items() if not key.startswith((_MEMORY, _LENT))}
        memory = placed(entries_under(_MEMORY, tensors), device) if _LENT in tensors else None
        return cls(knowledge=None if _UNINFORMED in tensors else knowledge, memory=memory)


class Reach(Protocol):
    """How an engine reaches one round's clients."""

    def order(self, orders: Orders) -> Tensors | None:
        """Returns the lent memory, if it came back."""
        ...

    def overhear(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        """Those among the honest or the rehearsing clients whose updates are usable, and their updates."""
        ...


@dataclass
class Adversary:
    attack: Attack | None
    attackers: Collection[int]
    """Known to the record too, but never to the rule."""
    colluding: bool
    """Whether they know their own updates alone."""
    layout: Layout
    server_rate: Callable[[int], float]
    watches: list[Watch] = field(init=False)

    def __post_init__(self) -> None:
        self.watches = [Watch(self.attack, self.attack.name)] if self.attack and not self.attack.has_memory else []
        self.colluding |= bool(self.attack and terms_of(self.attack).knowledge)
        self._active: dict[int, bool] = {}
        self._saved: Callable[[], dict[str, Tensor]] = dict

    def attacking(self, round_number: int, clients: Collection[int]) -> list[int]:
        """Who attacks in this round, in order of id."""
        # Asked once, since the answer may depend on a memory that the round changes.
        if round_number not in self._active:
            self._active = {round_number: self.attack is not None and is_active(self.attack, round_number)}
        return [client for client in clients if client in self.attackers] if self._active[round_number] else []

    def direct(self, reach: Reach, round_number: int, clients: Sequence[int], rule: Rule, model: Tensor) -> None:
        """Have every client answer, the attackers last if they need to hear the others."""
        attack, attackers = self.attack, self.attacking(round_number, clients)
        honest = sorted({*clients} - {*attackers}) if attackers else clients
        informed = isinstance(attack, InformedAttack)
        if not (attack and attackers and (informed or attack.takes_turns)):
            reach.order(Orders(honest, attacking=attackers))
            return
        watched = attackers if self.colluding or not honest else honest
        rehearsing = attackers if informed and (watched is attackers or attack.needs_own_updates) else []
        reach.order(Orders(honest, rehearsing))
        knowledge = None
        if informed:
            seen, rows = reach.overhear(watched)
            if seen:
                rows, scene = self._view(round_number, clients, seen, rows, rule, model)
                if attack.needs_own_updates:
                    scene = replace(scene, own=_rows_of(attackers, *reach.overhear(attackers), rows))
                with shared_draws(attack, Moment.OBSERVING, round_number, rows.device):
                    knowledge = _learn(attack, rows, scene)
        apart = knowledge is not None and FORGED in knowledge and knowledge[FORGED].ndim == 2
        if not (attack.takes_turns or apart):
            reach.order(Orders(attacking=attackers, knowledge=knowledge))
            return
        for place, attacker in enumerate(attackers):
            told = {**knowledge, FORGED: knowledge[FORGED][place]} if knowledge and apart else knowledge
            lent = attack.state() if attack.takes_turns else None
            memory = reach.order(Orders(attacking=[attacker], knowledge=told, memory=lent))
            if memory or (memory is not None and lent):
                attack.restore(memory)

    def _view(
        self, round_number: int, clients: Collection[int], seen: Sequence[int], rows: Tensor, rule: Rule, model: Tensor
    ) -> tuple[Tensor, Scene]:
        """What an informed attack is shown, given the updates that were overheard."""
        attackers = self.attacking(round_number, clients)
        others = [*(k for k in seen if k not in attackers), *sorted({*clients} - {*attackers, *seen})]
        ids, trained = (*attackers, *others), self.layout.trained
        scene = Scene(len(clients), len(attackers), detached(rule), ids, trained, round_number, model, self.layout)
        scene = replace(scene, server_rate=self.server_rate(round_number), seen=seen, sent=rows)
        # Colluding attackers' histories hold their forgeries, so they go by their plain updates.
        return rows if seen[0] in attackers else _perceived(rows, seen, scene), scene

    def disguise(self, round_number: int, ids: Sequence[int], updates: Tensor, rule: Rule) -> None:
        """Make each forgery what the rule perceives of its sender, as an attacker who knew its own history would."""
        if isinstance(self.attack, InformedAttack) and (attackers := set(self.attacking(round_number, ids))):
            for place, client in enumerate(ids):
                if client in attackers:
                    disguise(rule, updates[place, : self.layout.trained], client)

    def end_round(self) -> None:
        """From now on `state` includes this round. One that is abandoned half-way leaves no trace there."""
        self._saved = self.attack._state_for_later() if self.attack and self.attack.has_memory else dict

    def state(self) -> dict[str, Tensor]:
        return self._saved()

    def restore(self, state: Tensors) -> None:
        if self.attack and state:
            self.attack.restore(state)
            self.end_round()


def _perceived(rows: Tensor, ids: Sequence[int], scene: Scene) -> Tensor:
    trained = rows[:, : scene.trained]
    perceived = perceive(scene.rule, trained, ids) if scene.rule else trained
    if perceived is trained:
        return rows
    return perceived if perceived.shape == rows.shape else torch.cat([perceived, rows[:, scene.trained :]], dim=1)


def _rows_of(attackers: Sequence[int], seen: Sequence[int], rows: Tensor, like: Tensor) -> Tensor:
    """A row for each attacker: zero for one whose training failed."""
    if len(seen) == len(attackers):
        return rows
    known = dict(zip(seen, rows, strict=False))
    return torch.stack([known.get(attacker, torch.zeros_like(like[0])) for attacker in attackers])


def _learn(attack: InformedAttack, rows: Tensor, scene: Scene) -> Knowledge:
    # The training hooks run on a copy, perhaps in another process, where they would read stale attributes.
    at_risk = plugin_classes(type(attack)) and attack.trains and not attack.has_memory
    before = fingerprint(vars(attack)) if at_risk else None
    knowledge = attack.observe(rows, scene)
    if at_risk and before != fingerprint(vars(attack)):
        raise InputError(
            f"{attack.name}.observe writes to the attack, which the attackers' training would not see; "
            "return those values and read work.knowledge in train, or keep them with state and restore"
        )
    if attack.trains or not attack.has_memory:
        return knowledge
    # Forging may read and write the memory, so it happens once, here.
    forged = {FORGED: attack.forge(knowledge)}
    return {**knowledge, **forged} if attack.takes_turns else forged
