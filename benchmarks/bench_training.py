"""A round of FedAvg on users' own models, beside Apple's pfl and a plain PyTorch loop over the clients.

Each contender trains the same clients in the same round, for one epoch, and averages their updates.
"""

import copy
import itertools
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import user_models
from measuring import Line, race_rounds
from playing import Work, our_round
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hedgerow.experiment.participation import drawn
from hedgerow.experiment.plan import Plan

RATE, BATCH = 0.05, 32
EQUAL, UNEQUAL, MNIST = "50 equal clients", "50 log-normal clients", "3 MNIST clients"
# The model, its clients, and how many times as fast as pfl it should be.
CASES = [
    ("perceptron", EQUAL, 8),
    ("perceptron", UNEQUAL, 4),
    ("FunctionalPerceptron", UNEQUAL, 4),
    ("normalised_perceptron", UNEQUAL, 1),
    ("ResidualPerceptron", EQUAL, 1),
    ("ResidualPerceptron", UNEQUAL, 1),
    ("two_convolutions", MNIST, 1.5),
    ("normalised_convolutions", MNIST, 1.5),
    ("LeNet", MNIST, 1.5),
    ("LSTM", MNIST, 1),
    ("Transformer", MNIST, 1),
]


def data_settings(clients: str, folder: Path) -> dict[str, object]:
    if clients == MNIST:
        return {"dataset": "mnist", "clients": 100, "clients_per_round": 3}
    random = np.random.default_rng(0)
    sizes = np.full(1000, 100) if clients == EQUAL else random.lognormal(4.1, 1, 1000).astype(int) + 5
    x = random.normal(size=(sizes.sum(), 30)).astype(np.float32)
    y = (x @ random.normal(size=(30, 10))).argmax(axis=1)
    np.savez(folder / "clients.npz", x=x, y=y, client=np.arange(1000).repeat(sizes))
    return {"dataset": f"npz:path={folder / 'clients.npz'},client=client", "clients_per_round": 50, "weighted": False}


def ready_clients(plan: Plan) -> list[tuple[Tensor, Tensor]]:
    """The peers get their samples already scaled, and need not shuffle them."""
    samples, shares = plan.training_data()
    return [plan.dataset.batch(samples.take(shares[client])) for client in range(plan.config.clients)]


def rounds_of(plan: Plan) -> Iterator[list[int]]:
    return (list(drawn(plan.config, number)) for number in itertools.count(1))


def plain_round(plan: Plan, model: nn.Module, clients: list[tuple[Tensor, Tensor]]) -> Work:
    local, rounds = copy.deepcopy(model).train(), rounds_of(plan)
    optimiser, shared = torch.optim.SGD(local.parameters(), RATE), model.state_dict()

    def play() -> None:
        totals, members = {key: torch.zeros_like(value) for key, value in shared.items()}, next(rounds)
        for client in members:
            local.load_state_dict(shared)
            for inputs, labels in zip(*(side.split(BATCH) for side in clients[client]), strict=True):
                if len(inputs) > 1:
                    optimiser.zero_grad()
                    cross_entropy(local(inputs), labels).backward()
                    optimiser.step()
            for key, value in local.state_dict().items():
                totals[key] += value
        for key, total in totals.items():
            shared[key].copy_(total / len(members))

    return play


def case_lines(name: str, clients: str, speed_up: float, **settings: object) -> Iterator[Line]:
    settings |= {"model": f"user_models:{name}", "attack": "none", "strategy": "mean", "device": "cpu"}
    settings |= {"local_epochs": 1, "batch_size": BATCH, "learning_rate": RATE}
    with TemporaryDirectory() as folder, our_round(None, **data_settings(clients, Path(folder)), **settings) as own:
        (plan, ours), make = own, getattr(user_models, name)
        ready = ready_clients(plan)
        peers = {"plain loop": plain_round(plan, make(), ready)}
        # It does not install on Python 3.13.
        if find_spec("pfl"):
            from pfl_peer import pfl_round

            peers["pfl"] = pfl_round(plan, make(), ready, rounds_of(plan))
        times = race_rounds({"ours": ours, **peers}, 5 if clients == MNIST else 15)
    for peer in peers:
        limit = 1 / speed_up if peer == "pfl" else 1
        yield Line(f"A round of `{name}`", clients, times["ours"], peer, times[peer], limit)


def lines(device: str) -> Iterator[Line]:
    for case in CASES:
        yield from case_lines(*case)
