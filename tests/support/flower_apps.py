"""A Grid that calls a ClientApp in this process."""

import uuid

from flwr.app import Context, RecordDict


def number(message):
    """Give a message its id, as a Grid does on sending it. There is no public way."""
    message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
    return message


class AppGrid:
    def __init__(self, nodes, app=None):
        self.nodes, self.app = nodes, app

    def get_node_ids(self):
        return list(range(self.nodes))

    def send_and_receive(self, messages, timeout=None):
        return [self._answer(number(message), message.metadata.dst_node_id) for message in messages]

    def _answer(self, message, node):
        return self.app(message, Context(0, node, {"partition-id": node}, RecordDict(), {}))
