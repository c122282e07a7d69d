"""How the adversary reaches clients in other processes. With no attack, this is one plain request for each client."""

from collections.abc import Sequence

import torch
from flwr.app import RecordDict
from torch import Tensor

from hedgerow.attacks.adversary import Orders
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError
from hedgerow.common.tensors import Tensors, placed, unpack, vector_bytes
from hedgerow.experiment.plan import Plan
from hedgerow.flower.messages import Answer
from hedgerow.server.pieces import pieces
from hedgerow.server.relay import RelayGrid, query
from hedgerow.server.requests import attachment, extended, request, screen_updates
from hedgerow.server.rounds import Assignment


class Wiretap:
    """One round's exchange. `answers` holds what has come back."""

    def __init__(self, grid: RelayGrid, plan: Plan, assignment: Assignment) -> None:
        self.grid, self.plan, self.assignment, self.timeout = grid, plan, assignment, plan.config.round_timeout
        self.request = request(plan, assignment.round, assignment.values)
        if assignment.broadcast is not None:
            self.request = extended(self.request, {protocol.BROADCAST: vector_bytes(assignment.broadcast)})
        self.answers: dict[int, Answer] = {}
        self._rehearsals: dict[int, Answer] = {}

    def order(self, orders: Orders) -> Tensors | None:
        attackers, last_piece = self._brief(orders)
        roles: list[tuple[Sequence[int], dict[str, bytes | int]]] = [
            ([client for client in orders.honest if client not in self.plan.attackers], {}),
            ([client for client in orders.honest if client in self.plan.attackers], {protocol.ATTACKING: False}),
            (orders.rehearsing, {protocol.ATTACKING: True, protocol.HONESTLY: True}),
            (attackers, {protocol.ATTACKING: True, **last_piece}),
        ]
        requests: dict[int, RecordDict] = {}
        for clients, extra in roles:
            shared = extended(self.request, extra)
            requests |= {client: self._with_memory(shared, client) for client in clients}
        for client, answer in self.grid.exchange(protocol.TRAIN, requests, self.timeout).items():
            (self._rehearsals if client in orders.rehearsing else self.answers)[client] = answer
        return None if orders.memory is None else self._returned_memory(orders.attacking[0])

    def overhear(self, clients: Sequence[int]) -> tuple[list[int], Tensor]:
        heard = self.answers | self._rehearsals
        answers = {client: heard[client] for client in clients if client in heard}
        seen = screen_updates(answers, self.plan, self.assignment).finite()
        return seen.ids, seen.matrix

    def _with_memory(self, request: RecordDict, client: int) -> RecordDict:
        memory = self.assignment.memories.get(client)
        return request if memory is None else extended(request, {protocol.MEMORY: vector_bytes(memory)})

    def _brief(self, orders: Orders) -> tuple[Sequence[int], dict[str, bytes | int]]:
        """Send the attackers what they know, but for the last piece. Returns who still answers, and that piece."""
        attackers = orders.attacking
        if orders.knowledge is None and orders.memory is None:
            return attackers, {}
        *earlier, last = pieces(orders.briefing(), protocol.KNOWLEDGE, protocol.KNOWLEDGE_OFFSET)
        for piece in earlier:
            attackers = list(self.grid.exchange(protocol.QUERY, dict.fromkeys(attackers, query(piece)), self.timeout))
        return attackers, last

    def _returned_memory(self, attacker: int) -> Tensors | None:
        content = attachment(self.answers.get(attacker), protocol.ATTACK_MEMORY)
        try:
            return None if content is None else placed(unpack(content, torch.device("cpu")), self.plan.device)
        except ValueError as error:
            raise HedgerowError(f"attacker {attacker} gave back a memory that is unreadable: {error}") from None
