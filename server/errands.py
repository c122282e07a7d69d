"""Requests that may outlast their round. A client works on one at a time, and the rest wait here."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flwr.app import RecordDict

from hedgerow.flower.messages import Answer
from hedgerow.server.relay import RelayGrid
from hedgerow.server.stragglers import Stragglers

_SLICE_SECONDS = 0.1


@dataclass(eq=False)
class Errand:
    kind: str
    request: RecordDict | None
    """None once it is sent."""
    done: bool = False
    answer: Answer | None = None
    """None if it timed out."""


class Errands:
    def __init__(self, grid: RelayGrid, stragglers: Stragglers) -> None:
        self.grid, self.stragglers = grid, stragglers
        self._queues: dict[int, deque[Errand]] = defaultdict(deque)

    def post(self, kind: str, requests: Mapping[int, RecordDict]) -> dict[int, Errand]:
        errands = {client: Errand(kind, request) for client, request in requests.items()}
        for client, errand in errands.items():
            self._queues[client].append(errand)
        self._send_next(errands)
        return errands

    def withdraw(self, errands: Mapping[int, Errand]) -> None:
        """Take back those that have not been sent."""
        for client, errand in errands.items():
            if errand.request is not None:
                self._queues[client].remove(errand)

    def listen(self, seconds: float = _SLICE_SECONDS) -> None:
        """Take in the answers that have come, or else wait briefly for one."""
        answers = self.grid.receive(seconds)
        for client, answer in answers.items():
            errand = self._queues[client].popleft()
            errand.done, errand.answer = True, answer
        self.stragglers.note(client for client, answer in answers.items() if answer is None)
        self._send_next(answers)

    def answers_to(self, errands: Mapping[int, Errand]) -> dict[int, Answer]:
        """Wait for all of them."""
        while not all(errand.done for errand in errands.values()):
            self.listen()
        return {client: errand.answer for client, errand in errands.items() if errand.answer is not None}

    def _send_next(self, clients: Collection[int]) -> None:
        batches: dict[str, dict[int, RecordDict]] = defaultdict(dict)
        for client in clients:
            if (queue := self._queues[client]) and (request := queue[0].request) is not None:
                batches[queue[0].kind][client], queue[0].request = request, None
        for kind, requests in batches.items():
            self.grid.send(kind, requests, self.stragglers.timeout)
