"""A Grid that calls a ClientApp in this process."""

from flwr.app import Context, RecordDict

from hedgerow.server.relay import RelayGrid


class AppGrid(RelayGrid):
    def __init__(self, nodes, app=None):
        super().__init__()
        self.nodes, self.app = nodes, app

    def get_node_ids(self):
        return list(range(self.nodes))

    def exchange(self, kind, requests, timeout):
        return {
            node: self.app(
                self.create_message(content, kind, node, ""), Context(0, node, {"partition-id": node}, RecordDict(), {})
            ).content
            for node, content in requests.items()
        }
