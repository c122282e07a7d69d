import time

from flwr.app import MetricRecord, RecordDict

from hedgerow.server.client_ids import ClientIdGrid
from hedgerow.server.relay import RelayGrid


class Nodes(RelayGrid):
    """Each node claims a client id, or with None stays silent."""

    def __init__(self, claims):
        super().__init__()
        self.claims = claims

    def get_node_ids(self):
        return list(self.claims)

    def exchange(self, kind, requests, timeout):
        return {
            node: RecordDict({"metrics": MetricRecord({"client": self.claims[node], "node": node})})
            for node in requests
            if self.claims[node] is not None
        }


def seats(grid):
    answers = grid.exchange("query", dict.fromkeys(grid.get_node_ids(), RecordDict()), 1)
    return {client: answer["metrics"]["node"] for client, answer in answers.items()}


def test_a_seat_has_one_holder_and_a_silent_node_is_asked_again():
    nodes = Nodes({50: 0, 60: None, 70: 99})
    grid = ClientIdGrid(nodes, clients=3, timeout=0.001)
    assert seats(grid) == {0: 50}
    nodes.claims |= {10: 0, 60: 1}
    time.sleep(0.01)
    assert seats(grid) == {0: 50, 1: 60}
    del nodes.claims[50]
    assert seats(grid) == {0: 10, 1: 60}
