"""A model's constants travel only to a client whose own have another digest, and then once."""

import time
from collections.abc import Mapping

from flwr.app import Error, RecordDict

from hedgerow.common import protocol
from hedgerow.common.tensors import pack
from hedgerow.experiment.plan import Plan
from hedgerow.flower.messages import Answer
from hedgerow.server.pieces import pieces
from hedgerow.server.relay import RelayGrid, query
from hedgerow.server.requests import settings_text


class ConstantsGrid(RelayGrid):
    """Sends the constants to whoever says that it lacks them, and asks again, all within the one timeout."""

    def __init__(self, inner: RelayGrid, plan: Plan) -> None:
        self.inner, self.plan = inner, plan

    def get_node_ids(self) -> list[int]:
        return list(self.inner.get_node_ids())

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        started = time.monotonic()

        def ask(kind: str, requests: Mapping[int, RecordDict]) -> dict[int, Answer]:
            left = timeout and max(timeout - (time.monotonic() - started), 1)
            return self.inner.exchange(kind, requests, left)

        answers = self.inner.exchange(kind, requests, timeout)
        lacking = [
            c for c, a in answers.items() if isinstance(a, Error) and protocol.LACKS_CONSTANTS in (a.reason or "")
        ]
        if not (lacking and self.plan.state.constants_digest):
            return answers
        settings = {protocol.SETTINGS: settings_text(self.plan)}
        for piece in pieces(pack(self.plan.state.constants), protocol.CONSTANTS, protocol.CONSTANTS_OFFSET):
            receipts = ask(protocol.QUERY, dict.fromkeys(lacking, query(settings | piece)))
            answers |= {client: answer for client, answer in receipts.items() if isinstance(answer, Error)}
            lacking = [client for client, answer in receipts.items() if not isinstance(answer, Error)]
        return answers | ask(kind, {client: requests[client] for client in lacking})
