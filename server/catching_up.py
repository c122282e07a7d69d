"""Under compression, each client is sent only the steps that the model has taken since the one it holds."""

from flwr.app import ConfigRecord, Error, RecordDict

from hedgerow.aggregation.trail import BUILT, NOTHING
from hedgerow.common import protocol
from hedgerow.flower.messages import Answer
from hedgerow.flower.replies import metrics_of
from hedgerow.server.conversing import Conversation, ConversingGrid
from hedgerow.server.downlink import Downlink
from hedgerow.server.relay import RelayGrid


class CatchingUpGrid(ConversingGrid):
    """It tries the model that the client should hold, then the one that it says it holds, and then the whole model.

    So a client that lies about this gains only a longer download.
    """

    def __init__(self, inner: RelayGrid, downlink: Downlink) -> None:
        super().__init__(inner)
        self.downlink, self._holds = downlink, dict(downlink.holds)
        self._made: dict[tuple[int, int], tuple[RecordDict, RecordDict]] = {}
        self._made_for = NOTHING

    def converse(self, client: int, kind: str, request: RecordDict) -> Conversation:
        if not isinstance(wanted := request.config_records[protocol.CONFIG].get(protocol.MARK), int):
            return (yield kind, request)
        held, tried, trail = self._holds.get(client, BUILT), set[int](), self.downlink.trail
        self._holds[client] = wanted
        for _ in range(2):
            held = BUILT if trail.between(held, wanted) is None else held
            if held in tried or (steps := trail.between(held, wanted)) is None:
                break
            self.downlink.charge(client, sum(map(len, steps)) if tried else 0)
            tried.add(held)
            answer = yield kind, self._shortened(request, held, wanted, b"".join(steps))
            if (held := _other_model(answer)) is None:
                return answer
        self.downlink.charge(client, 4 * self.downlink.trained if tried else 0)
        answer = yield kind, request
        return answer if _other_model(answer) is None else Error(0, "it asked again for the model that it was sent")

    def _shortened(self, request: RecordDict, held: int, wanted: int, steps: bytes) -> RecordDict:
        """Clients that are alike share one object, which an engine then encodes once."""
        if wanted != self._made_for:
            self._made, self._made_for = {}, wanted
        if (key := (id(request), held)) not in self._made:
            config = {**request.config_records[protocol.CONFIG], protocol.HOLDS: held, protocol.STEPS: steps}
            # The request is kept, so that no other can take its id.
            self._made[key] = request, RecordDict({protocol.CONFIG: ConfigRecord(config)})
        return self._made[key][1]


def _other_model(answer: Answer | None) -> int | None:
    """The mark of what the client holds, if it could not use the steps."""
    held = metrics_of(answer).get(protocol.HOLDS) if isinstance(answer, RecordDict) else None
    return held if isinstance(held, int) else None
