"""Whole rounds of the `local` engine beside ByzFL's, and beside a plain PyTorch loop over clients."""

import copy
import itertools
from collections.abc import Iterator

import byzfl
import torch
from byzfl.fed_framework import models as byzfl_models
from measuring import ms, race, ratio, table
from playing import Work, our_round
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from hedgerow.experiment.plan import Plan
from hedgerow.training.dense import product


def ready_batches(plan: Plan) -> list[list[tuple[Tensor, Tensor]]]:
    """The peers get their batches already drawn, scaled and on the device, and skip augmentation."""
    samples, shares = plan.training_data()
    size = plan.config.batch_size
    batches = [
        [samples.take(rows[start : start + size]) for start in range(0, len(rows) - size, size)] for rows in shares
    ]
    return [[(plan.dataset.prepare(x).to(plan.device), y.to(plan.device)) for x, y in own] for own in batches]


def byzfl_round(plan: Plan, rule: dict[str, object]) -> Work:
    byzfl_models.Ours = plan.dataset.model
    shared = {
        "model_name": "Ours",
        "device": str(plan.device),
        "optimizer_name": "SGD",
        "learning_rate": 0.1,
        "weight_decay": 0.0,
        "milestones": [],
        "learning_rate_decay": 0.5,
    }
    training = {"loss_name": "CrossEntropyLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.0}
    clients = [
        byzfl.Client(
            shared
            | training
            | {"training_dataloader": DataLoader(batches, batch_size=None), "store_per_client_metrics": False}
        )
        for batches in ready_batches(plan)[5:]
    ]
    no_data = DataLoader([])
    server = byzfl.Server(shared | {"aggregator_info": rule, "pre_agg_list": [], "test_loader": no_data})
    attacker = byzfl.ByzantineClient({"name": "InnerProductManipulation", "f": 5, "parameters": {"tau": 0.5}})

    def play() -> None:
        for client in clients:
            client.set_model_state(server.get_dict_parameters())
            client.compute_gradients()
        honest = [client.get_flat_gradients() for client in clients]
        server.update_model_with_gradients(honest + attacker.apply_attack(honest))

    return play


def plain_round(plan: Plan) -> Work:
    model = plan.dataset.model().to(plan.device)
    local = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(local.parameters(), lr=0.1)
    streams = [itertools.cycle(batches) for batches in ready_batches(plan)]

    def play() -> None:
        total = 0
        for batches in streams:
            local.load_state_dict(model.state_dict())
            for inputs, labels in itertools.islice(batches, plan.config.local_steps):
                optimiser.zero_grad()
                nn.functional.cross_entropy(local(inputs), labels).backward()
                optimiser.step()
            total = total + parameters_to_vector(local.parameters()).detach()
        nn.utils.vector_to_parameters(total / len(streams), model.parameters())

    return play


def bare_products(plan: Plan, clients: int) -> Work:
    """The perceptron's matrix products alone, through the same routine that training uses."""
    pairs, batch = [], plan.config.batch_size
    for depth, layer in enumerate(module for module in plan.model.modules() if isinstance(module, nn.Linear)):
        weight = layer.weight.detach().expand(clients, -1, -1)
        inputs, error = (weight.new_ones(clients, batch, width) for width in (layer.in_features, layer.out_features))
        pairs += [(inputs, weight), (error.mT.contiguous(), inputs.mT)] + [(error, weight.mT)] * bool(depth)
    return lambda: [product(left, right) for left, right in pairs]


def byzfl_rows(device: str) -> Iterator[list[str]]:
    for rule, peer in (("mean", "Average"), ("krum", "Krum"), ("trimmed-mean", "TrMean")):
        with our_round("paper-mnist-fedsgd", strategy=rule, attack="ipm:epsilon=0.5", device=device) as (plan, ours):
            theirs = byzfl_round(plan, {"name": peer, "parameters": {"f": 5}})
            times = race({"ours": ours, "peer": theirs, "floor": bare_products(plan, 15)}, lap_seconds=0.4)
        ours, peer, floor = times.values()
        yield [rule, ms(ours), ms(peer), ratio(peer, ours), ms(floor), ratio(ours, floor)]


def plain_rows(device: str) -> Iterator[list[str]]:
    presets = ["paper-mnist-fedsgd", "paper-mnist-fedavg", "paper-cifar10-fedsgd"]
    for preset in presets + ["paper-cifar10-fedavg"] * (device != "cpu"):
        with our_round(preset, strategy="mean", device=device) as (plan, ours):
            times = race({"ours": ours, "plain": plain_round(plan)}, laps=3, lap_seconds=0.5)
        yield [preset, ms(times["ours"]), ms(times["plain"]), ratio(times["plain"], times["ours"])]


def main(device: str) -> None:
    header = "Rule | Hedgerow | ByzFL | Speed-up | Products alone | Over the floor"
    table("A round of MNIST FedSGD under IPM, in ms", header, byzfl_rows(device))
    table("A round of Mean with no attack, in ms", "Preset | Hedgerow | Plain loop | Speed-up", plain_rows(device))
