"""PyTorch with FedAdam, on the Message API: python examples/flower/pytorch_fedadam.py [--unprotected]

Two of its seven nodes attack. Unprotected it learns nothing; with one line changed it does.
"""

import sys

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam
from flwr.simulation import run_simulation
from sklearn.datasets import load_digits
from torch import nn

import hedgerow

NODES, HELD_OUT = 7, 300
pixels, labels = (torch.tensor(side) for side in load_digits(return_X_y=True))
pixels = pixels.float() / 16
client, server = ClientApp(), ServerApp()


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 10))


@client.train()
def train(message: Message, context: Context) -> Message:
    model, own = make_model(), slice(HELD_OUT + int(context.node_config["partition-id"]), None, NODES)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(10):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(pixels[own]), labels[own]).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(labels[own])})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model = make_model()
    strategy = FedAdam(eta=0.05, fraction_evaluate=0.0, min_available_nodes=NODES, min_train_nodes=NODES)
    if "--unprotected" not in sys.argv:
        strategy = hedgerow.protect(strategy, "trimmed-mean", f=2)
    result = strategy.start(grid=grid, initial_arrays=ArrayRecord(model.state_dict()), num_rounds=15)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    right = model.eval()(pixels[:HELD_OUT]).argmax(dim=1) == labels[:HELD_OUT]
    print(f"accuracy {right.float().mean():.3f}")


if __name__ == "__main__":
    # For rehearsal only: attackers.
    run_simulation(server, hedgerow.attacked(client, "ipm:epsilon=10", nodes=[0, 1]), num_supernodes=NODES)
