"""One networked client: what it does with each request, whatever carried it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hedgerow.attacks import Attack
from hedgerow.attacks.adversary import Orders
from hedgerow.attacks.attack import claimed_samples, is_active
from hedgerow.client.held_model import as_arrays, caught_up
from hedgerow.client.owner import Owner
from hedgerow.client.privacy import asks_for_noise, budget_name
from hedgerow.client.session import Session
from hedgerow.client.turn import Turn
from hedgerow.common import protocol
from hedgerow.common.budget import Budget
from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.secrecy import WITHHELD, RefusalError, withheld
from hedgerow.common.tensors import pack, vector_bytes
from hedgerow.models.state import Values
from hedgerow.tasks.dataset import UnfitError
from hedgerow.training.metrics import every_score

# Room for the names and shapes of a model's constants.
_HEADER_BYTES = 2**22


@dataclass
class Reply:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    metrics: dict[str, int | float] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)


@dataclass
class Participant(Owner):
    """Its owner's choices, and what it keeps between requests."""

    budget: Budget | None = field(default=None, init=False)
    knowledge: bytes = field(default=b"", init=False)
    """The wiretap's pieces so far."""
    constants: bytes = field(default=b"", init=False)
    """The pieces of the server's constants, if this client built others."""
    held_model: bytes = field(default=b"", init=False)
    """Under compression, the trained values of the server's last model."""
    _session: Session | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.privacy and self.attack:
            raise InputError("an attacker adds no noise to its updates, so it cannot insist on privacy")
        if self.privacy and self.privacy.rounds:
            name = budget_name(self.client, self.data_file, self.own_dataset, self.user)
            self.budget = Budget(name, self.privacy.rounds)

    def handle(self, kind: str, arrays: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> Reply:
        if config.get(protocol.PROTOCOL) != protocol.VERSION:
            raise InputError(
                f"the server speaks protocol {excerpt(config.get(protocol.PROTOCOL), 20)} and this client "
                f"{protocol.VERSION}; install the same Hedgerow on both"
            )
        if protocol.KNOWLEDGE in config and self.attack:
            self.knowledge = self.knowledge[: config[protocol.KNOWLEDGE_OFFSET]] + config[protocol.KNOWLEDGE]
        if kind == protocol.QUERY:
            if protocol.SETTINGS in config:
                with self._discretion(config):
                    self._receive_constants(self.session_for(config), config)
            return Reply(metrics={protocol.CLIENT: self.client, protocol.PROTOCOL: protocol.VERSION})
        with self._discretion(config):
            session = self.session_for(config)
        if kind != protocol.TRAIN and session.settings.privacy_noise and not self.reveals_scores:
            raise RefusalError("a private client sends no scores, which would have no noise, without --reveal-scores")
        if protocol.STEPS in config:
            if isinstance(model := caught_up(self.held_model, session.built, config), int):
                return Reply(metrics={protocol.HOLDS: model})
            arrays = as_arrays(model, session.state.layout, config)
        values = session.values(arrays, config)
        self.held_model = vector_bytes(values.weights[: len(session.built)])
        session.hold_constants(config.get(protocol.CONSTANTS_DIGEST, ""), self.constants)
        with self._discretion(config):
            return self._train(session, values, config) if kind == protocol.TRAIN else _evaluate(session, values)

    @contextmanager
    def _discretion(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Around all that touches the data: under noise, every failure there has the same text."""
        try:
            yield
        except Exception as error:
            if not (self.privacy or asks_for_noise(config)):
                raise
            raise UnfitError(WITHHELD, error.detail) if isinstance(error, UnfitError) else withheld(error) from None

    def session_for(self, config: Mapping[str, Any]) -> Session:
        settings = self.privacy.imposed_on(config[protocol.SETTINGS]) if self.privacy else config[protocol.SETTINGS]
        if self._session is None or self._session.source != settings:
            self._session = Session(self, settings)
        if config.get(protocol.PREPARATION, own := self._session.dataset.preparation) != own:
            raise UnfitError(
                "this client's data gives other features, scaling or classes than the server's. Give it a copy of the "
                "server's data with --dataset; for sites with tables of their own, use `hedgerow server --schema` and "
                "`hedgerow client --data`",
                self._session.dataset.difference_from(config[protocol.PREPARATION]) or None,
            )
        return self._session

    def _receive_constants(self, session: Session, config: Mapping[str, Any]) -> None:
        if protocol.CONSTANTS in config:
            constants = self.constants[: config[protocol.CONSTANTS_OFFSET]] + config[protocol.CONSTANTS]
            if len(constants) > _HEADER_BYTES + sum(tensor.nbytes for tensor in session.state.constants.values()):
                raise InputError("the server's constants are larger than this client's model")
            self.constants = constants

    def _train(self, session: Session, values: Values, config: Mapping[str, Any]) -> Reply:
        if self.privacy and self.budget:
            # Before training, since a failure there says something about the data too.
            self.budget.spend(self.privacy.noise)
        if session.settings.privacy_noise:
            # Rows whose scores leave without noise are never trained on, and no others need be held out.
            config = {**config, protocol.HOLD_OUT: self.reveals_scores}
        task, reply = session.task(values, config), Reply()
        session.refresh(task.round)
        attack = self.attack if self.attack and self._attacks(self.attack, task.round, config) else None
        client, start = session.client(attacking=attack is not None), None
        if session.site:
            start = session.site.corrected(values).weights
            session.site.seat(client, config)
        turn = Turn(client, session.stages, task, torch.empty_like(values.weights)[None], start)
        if attack is None:
            turn.train()
        elif config.get(protocol.HONESTLY):
            turn.rehearse()
        else:
            told = Orders.from_briefing(self.knowledge, self.device) if protocol.KNOWLEDGE in config else Orders()
            self.knowledge = b""
            if (lent := turn.attack(attack, told)) is not None:
                reply.attachments[protocol.ATTACK_MEMORY] = pack(lent)
        if session.stages.encodes:
            reply.attachments[protocol.PAYLOAD] = turn.payloads()[0]
        else:
            reply.arrays = client.layout.on_the_wire.arrays(turn.out[0])
        count = 1 if session.settings.privacy_noise else len(client.samples.labels)
        reply.metrics[protocol.SAMPLES] = claimed_samples(attack, count)
        if turn.losses is not None and math.isfinite(loss := turn.losses.item()):
            reply.metrics[protocol.LOSS] = loss
        if any(turn.carried.reported):
            reply.attachments[protocol.STATISTICS] = pack(turn.carried.reported[0])
        if task.memory is not None:
            reply.attachments[protocol.MEMORY] = vector_bytes(task.memory)
        return reply

    @staticmethod
    def _attacks(attack: Attack, round_number: int, config: Mapping[str, Any]) -> bool:
        """A wiretap says whether this is a round to attack in. Without one, the attack does."""
        return bool(config[protocol.ATTACKING]) if protocol.ATTACKING in config else is_active(attack, round_number)


def _evaluate(session: Session, values: Values) -> Reply:
    if not (count := len(session.test_samples.labels)):
        raise InputError("this client has no held-out samples")
    scores = every_score(session.metrics, session.state.load(values), session.dataset, session.test_samples)
    return Reply(metrics={protocol.SAMPLES: count, **scores})
