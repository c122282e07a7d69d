"""The life of a client process that the `grpc` engine starts. It imports no server code."""

import logging
from pathlib import Path

import torch

from hedgerow.attacks import make_attack
from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.client.participant import Participant
from hedgerow.common.devices import choose_device
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import attackers_of

from .addresses import Address
from .client import take_part
from .credentials import Credential


def run_client(config: Config, address: Address, credential_path: Path) -> None:
    torch.set_num_threads(config.client_cpus)
    logging.getLogger("hedgerow").setLevel(logging.ERROR)
    credential = Credential.read(credential_path, "client")
    load_plugins(config.plugins)
    attack = make_attack(config.attack if credential.client in attackers_of(config) else NO_ATTACK)
    participant = Participant(
        credential.client, choose_device(config.device), attack, own_model=config.model, own_dataset=config.dataset
    )
    participant.own_functions = config.own_functions.keys()
    take_part(participant, address, credential, config.join_timeout)
