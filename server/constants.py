"""A model's constants travel only to a client whose own have another digest, and then once."""

from functools import cached_property

from flwr.app import Error, RecordDict

from hedgerow.common import protocol
from hedgerow.common.tensors import pack
from hedgerow.experiment.plan import Plan
from hedgerow.server.conversing import Conversation, ConversingGrid
from hedgerow.server.pieces import pieces
from hedgerow.server.relay import RelayGrid, query
from hedgerow.server.requests import settings_text


class ConstantsGrid(ConversingGrid):
    """Sends the constants to whoever says that it lacks them, and asks again."""

    def __init__(self, inner: RelayGrid, plan: Plan) -> None:
        super().__init__(inner)
        self.plan = plan

    def converse(self, client: int, kind: str, request: RecordDict) -> Conversation:
        answer = yield kind, request
        lacks = isinstance(answer, Error) and protocol.LACKS_CONSTANTS in (answer.reason or "")
        if not (lacks and self.plan.state.constants_digest):
            return answer
        for piece in self._pieces:
            if not isinstance(receipt := (yield protocol.QUERY, piece), RecordDict):
                return receipt or answer
        again = yield kind, request
        return answer if again is None else again

    @cached_property
    def _pieces(self) -> list[RecordDict]:
        settings, content = {protocol.SETTINGS: settings_text(self.plan)}, pack(self.plan.state.constants)
        return [query(settings | piece) for piece in pieces(content, protocol.CONSTANTS, protocol.CONSTANTS_OFFSET)]
