"""The client as a Flower `ClientApp`, for Flower's own runtimes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from hedgerow.attacks import make_attack
from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.client.participant import Participant
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.common import protocol
from hedgerow.common.devices import choose_device
from hedgerow.common.errors import HedgerowError, InputError, unknown
from hedgerow.common.npy import read_npy
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.defaults import dataset_spec
from hedgerow.experiment.participation import attackers_of
from hedgerow.flower.clients import in_simulation
from hedgerow.models.building import REFERENCE_MODEL
from hedgerow.runs.flower_config import config_of_run
from hedgerow.tasks.dataset import UnfitError
from hedgerow.tasks.on_device import open_data

log = logging.getLogger(__name__)

_REMEMBERED = {"knowledge": b"", "constants": b"", "held_model": b""}


@dataclass(frozen=True)
class Role:
    client: int
    attack: str = NO_ATTACK
    device: str = "auto"
    model: str = REFERENCE_MODEL
    data: str = ""
    dataset: str = ""
    user: str = ""
    loss: str = ""
    metrics: str = ""
    """With commas between them."""
    privacy: OwnPrivacy | None = None
    schema: str = ""
    reveals_scores: bool = False


def simulated_role(config: Config, context: Context) -> Role:
    client = int(context.node_config["partition-id"])
    # Ray shows each worker only the GPU that it was given.
    device = "cpu" if config.device == "cpu" or config.client_gpus == 0 else "auto"
    load_plugins(config.plugins)
    if not config.clients:
        config = config.model_copy(update={"clients": int(context.node_config["num-partitions"])})
    attack = config.attack if client in attackers_of(config) else NO_ATTACK
    return Role(
        client, attack, device, config.model, dataset=config.dataset, loss=config.loss, metrics=",".join(config.metrics)
    )


def _node_role(context: Context) -> Role:
    """A simulated node is the experimenter's own. A SuperNode follows its operator's node config alone."""
    if in_simulation():
        return simulated_role(config_of_run(context.run_config), context)
    if "partition-id" not in context.node_config:
        raise InputError("start this SuperNode with --node-config 'partition-id=N'")
    given: dict[str, Any] = {key.replace("_", "-"): value for key, value in context.node_config.items()}
    known = ["privacy-clip", "privacy-noise", "privacy-rounds"]
    for key in given.keys() - known:
        if key.startswith("privacy"):
            raise unknown("key of the node config", key, known)
    clip, noise, rounds = (given.get(key, 0) for key in known)
    chosen = {key: str(value) for key, value in given.items() if key in Role.__annotations__ and key != "client"}
    if not isinstance(reveals := given.get("reveal-scores", False), bool):
        raise InputError("reveal-scores in the node config must be true or false, without quotes")
    privacy = OwnPrivacy.of(float(clip), float(noise), int(rounds))
    return Role(int(given["partition-id"]), **chosen, privacy=privacy, reveals_scores=reveals)


# A Ray worker serves many clients in turn, and loading data for each message would cost more than training.
@lru_cache(maxsize=256)
def _participant(role: Role) -> Participant:
    try:
        data_file = open_data(role.data, Path(role.schema) if role.schema else None) if role.data else None
    except Exception as error:  # Its text may quote a cell, and the server has not yet said whether the run is private.
        raise UnfitError("this client cannot read its data file; its own log says why", error) from None
    device, attack = choose_device(role.device), make_attack(role.attack)
    participant = Participant(
        role.client, device, attack, data_file, role.model, dataset_spec(role.dataset), role.user, role.privacy
    )
    participant.own_functions = [role.loss, *map(str.strip, role.metrics.split(","))]
    participant.reveals_scores = role.reveals_scores
    return participant


def make_client_app(role_of: Callable[[Context], Role]) -> ClientApp:
    def respond(message: Message, context: Context) -> Message:
        # Flower sends the text of an error to the server, and leaves this node's log here.
        try:
            return answer(message, context)
        except UnfitError as unfit:
            log.error("%s", unfit.detail)
            raise
        except HedgerowError:
            raise
        except Exception as error:
            log.exception("cannot answer the server")
            raise HedgerowError(f"{type(error).__name__}; see the client's log") from None

    def answer(message: Message, context: Context) -> Message:
        participant, kind = _participant(role_of(context)), message.metadata.message_type
        arrays = {key: read_npy(a.data) for key, a in message.content.array_records.get(protocol.ARRAYS, {}).items()}
        # The next piece may reach another process, and only the context follows it there.
        memory = context.state.config_records.setdefault(protocol.KNOWLEDGE, ConfigRecord())
        for key, initial in _REMEMBERED.items():
            setattr(participant, key, memory.get(key, initial))
        reply = participant.handle(kind, arrays, message.content.config_records[protocol.CONFIG])
        memory.update({key: getattr(participant, key) for key in _REMEMBERED})
        content = RecordDict({protocol.METRICS: MetricRecord({**reply.metrics})})
        if kind == protocol.TRAIN:
            content[protocol.ARRAYS] = ArrayRecord({key: Array(array) for key, array in reply.arrays.items()})
            content[protocol.CONFIG] = ConfigRecord({protocol.KIND: protocol.DELTA, **reply.attachments})
        return Message(content, reply_to=message)

    client_app = ClientApp()
    for register in (client_app.train, client_app.evaluate, client_app.query):
        register()(respond)
    return client_app


app = make_client_app(_node_role)
