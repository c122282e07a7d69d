"""Differential privacy for the clients of an ordinary Flower app."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ConfigRecord, Context, MessageType, RecordDict
from flwr.client import Client, NumPyClient

from hedgerow.aggregation.privacy import Privacy
from hedgerow.common import protocol
from hedgerow.common.budget import Budget, spent
from hedgerow.common.errors import InputError
from hedgerow.common.secrecy import RefusalError

from .alteration import Alteration, Arrays, Training
from .clients import in_simulation, wrap

_STATE = "hedgerow.privacy"
_COUNTS = (protocol.SAMPLES, "num_examples")


def private(
    client: Any, *, clip: float, noise: float, rounds: int | None = None, reveal: Collection[str] = (), name: str = ""
) -> Any:
    """`client`, with each update clipped and noised before it leaves. That holds under any rule, and any server.

    `hedgerow.epsilon(noise, rounds)` gives the guarantee. Nothing else that depends on the data is sent: metrics and
    the text of errors are withheld, the sample count is 1, arrays of whole numbers go back as they came, and other
    requests are refused.

    Args:
        client: A `ClientApp`, a `client_fn`, a `NumPyClient` or a `Client`.
        clip: The longest update, in L2 norm over all arrays.
        noise: The standard deviation of the noise on each value, as a multiple of `clip`.
        rounds: Refuse to train more often than this, in all runs together. The count is kept on this node's disk, and
            `hedgerow budget` shows and renews it. A simulated node counts for one simulation.
        reveal: Metrics to send as they are, outside the guarantee. Evaluation is refused unless some are named; in the
            older API, "loss" must be.
        name: The budget to spend. By default the node config names it. A lone client object has none, and needs this.

    Examples:
        >>> from flwr.clientapp import ClientApp
        >>> isinstance(private(ClientApp(), clip=0.3, noise=20, rounds=10), ClientApp)
        True
    """
    stage = Privacy(clip=clip, noise=noise)
    if rounds is not None and rounds < 1:
        raise InputError(f"rounds must be at least 1, not {rounds}")
    is_lone = isinstance(client, Client | NumPyClient)
    if rounds and is_lone and not name:
        raise InputError(
            "a lone client object does not say which node it is, so its rounds cannot be counted. Wrap the client_fn, "
            "as in private(client_fn, ...), or name this node's budget, as in name='north-clinic'"
        )
    revealed = {reveal} if isinstance(reveal, str) else set(reveal)
    return wrap(client, _Private(stage, rounds, revealed, name, is_lone), discreet=True)


def _node_name(context: Context) -> str:
    """The node config is the operator's. The ids of the node and the run, and the run config, are the server's."""
    config = context.node_config
    if "partition-id" in config:
        return f"partition {config['partition-id']}"
    return " ".join(["node", *(f"{key}={value}" for key, value in sorted(config.items()))])


@dataclass
class _Private(Alteration):
    """The privacy stage around a Flower client, with all else that the client would send held back."""

    stage: Privacy
    rounds: int | None
    reveal: set[str]
    name: str
    is_lone: bool

    def check(self, kind: str, context: Context) -> None:
        if kind == MessageType.TRAIN:
            if self.rounds:
                self._spend(self.rounds, context)
        elif kind != MessageType.EVALUATE:
            advice = "; give the strategy initial_parameters" if kind == "get_parameters" else ""
            raise RefusalError(f"a private client does not answer {kind}, which has no noise{advice}")
        elif not self.reveal:
            raise RefusalError("a private client evaluates only what `reveal` names; or set fraction_evaluate=0")

    def _spend(self, rounds: int, context: Context) -> None:
        """Before training, since a failure there says something about the data too."""
        if self.is_lone or not in_simulation():
            return Budget(self.name or _node_name(context), rounds).spend(self.stage.noise)
        # A simulated node exists for one run, and may move between hosts. Its context is all the disk that it has.
        sent: Any = context.state.config_records.get(_STATE, {}).get("rounds", 0)
        if sent >= rounds:
            raise spent(rounds)
        context.state[_STATE] = ConfigRecord({"rounds": sent + 1})

    def altered(self, training: Training, sent: Arrays, stored: Mapping[str, Array]) -> dict[str, Array]:
        altered, shapes = super().altered(training, sent, stored), {array.shape for array in sent.values()}
        for key, array in training.trained.items():
            if array.size != 1 and array.shape not in shapes:
                raise InputError(f"array {key!r} has a shape that the server did not send, and a shape has no noise")
        return altered

    def alter(self, training: Training) -> Arrays:
        changes = {key: c for key, c in training.changes().items() if training.trained[key].dtype.kind == "f"}
        update = torch.from_numpy(np.concatenate([np.zeros(0), *(change.ravel() for change in changes.values())]))
        self.stage.on_update(update)
        parts = zip(changes.items(), update.split([change.size for change in changes.values()]), strict=False)
        return training.start | {key: training.start[key] + part.numpy().reshape(c.shape) for (key, c), part in parts}

    def report(self, values: Mapping[str, Any]) -> dict[str, Any]:
        counts = {key: values[key] if self.reveal.intersection(_COUNTS) else 1 for key in _COUNTS if key in values}
        return {key: value for key, value in values.items() if key in self.reveal} | counts

    def check_loss(self) -> None:
        if "loss" not in self.reveal:
            raise RefusalError("evaluation in the older API always sends the loss, so `reveal` must name it")

    def filter(self, kind: str, content: RecordDict) -> None:
        if "evaluateres.loss" in content:
            self.check_loss()
        for name in list(content.array_records) if kind != MessageType.TRAIN else []:
            del content[name]
        for name, record in [*content.metric_records.items(), *content.config_records.items()]:
            # Flower's own status in the older API, and the kind of update, are not about the data.
            kept = {"code": record["code"], "message": ""} if name.endswith("res.status") else self.report(record)
            if record.get(protocol.KIND) in (protocol.DELTA, protocol.WEIGHTS):
                kept[protocol.KIND] = record[protocol.KIND]
            content[name] = type(record)(kept)
