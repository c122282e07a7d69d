"""A LoRA fine-tune that sends only its adapter: python examples/flower/lora_adapter.py [--unprotected] [--model NAME]

Each node has a part of Python's language reference, and two of the seven attack. The frozen model is a tiny random
transformer; or, with `transformers` installed, a pretrained one such as distilbert/distilgpt2.
"""

import argparse
from pydoc_data.topics import topics

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import hedgerow

NODES, RANK, LENGTH, BATCH = 7, 4, 32, 8
TEXT = "".join(topics.values())[:200_000]
client, server = ClientApp(), ServerApp()


class LowRank(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(rows, RANK))
        self.down = nn.Parameter(torch.randn(RANK, columns) / columns**0.5)

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 32), nn.Linear(32, 256)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return (self.head(self.layer(self.embedding(tokens), causal)),)


def load(name: str) -> tuple[nn.Module, Tensor]:
    """The frozen model with a new adapter, the same on every node, and the text as rows of tokens."""
    torch.manual_seed(0)
    if name:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model, tokens = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name).encode(TEXT)
    else:
        model, tokens = TinyTransformer(), list(TEXT.encode())
    for key, module in list(model.requires_grad_(False).named_modules()):
        if key.rpartition(".")[2] in ("c_attn", "q_proj", "v_proj", "linear2", "head"):
            register_parametrization(module, "weight", LowRank(*module.weight.shape))
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    return model, rows[torch.randperm(len(rows))]


def adapter(model: nn.Module) -> ArrayRecord:
    return ArrayRecord({key: value.detach() for key, value in model.named_parameters() if value.requires_grad})


def loss_on(model: nn.Module, rows: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(rows[:, :-1])[0].flatten(0, 1), rows[:, 1:].flatten())


@client.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    model, rows = load(config["model"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
    own = rows[4 * BATCH + int(context.node_config["partition-id"]) :: NODES]
    optimiser = torch.optim.Adam([value for value in model.parameters() if value.requires_grad], lr=0.02)
    for batch in own.roll(config["server-round"] * 4 * BATCH, 0).split(BATCH)[:4]:
        optimiser.zero_grad()
        loss_on(model, batch).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(own)})
    return Message(RecordDict({"arrays": adapter(model), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    model, rows = load(options.model)
    before = loss_on(model, rows[: 4 * BATCH]).item()
    strategy = FedAvg(fraction_evaluate=0.0, min_available_nodes=NODES, min_train_nodes=NODES)
    if not options.unprotected:
        strategy = hedgerow.protect(strategy, "nnm+geomed", f=2)
    result = strategy.start(grid, adapter(model), options.rounds, train_config=ConfigRecord({"model": options.model}))
    model.load_state_dict(result.arrays.to_torch_state_dict(), strict=False)
    print(
        f"sent {result.arrays.count_bytes():,} bytes, for a model of {4 * sum(map(torch.numel, model.parameters())):,}"
    )
    print(f"held-out loss {before:.3f} before, {loss_on(model, rows[: 4 * BATCH]).item():.3f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unprotected", action="store_true")
    parser.add_argument("--model", default="")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # For rehearsal only: attackers.
    run_simulation(server, hedgerow.attacked(client, "ipm:epsilon=10", nodes=[0, 1]), num_supernodes=NODES)
