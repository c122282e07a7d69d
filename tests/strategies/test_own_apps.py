"""Awkward models in an ordinary Flower app, and attackers added by wrapping it."""

import io

import numpy as np
import pytest
import torch
from flower_apps import AppGrid
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

import hedgerow
from hedgerow.strategies import RULES, Mean, Median, RobustStrategy

# Two need the server's data, and the others let a long update overflow float16.
LEFT_OUT = (
    "fltrust",
    "validated",
    "server-gains",
    "mean",
    "bucketing",
    "clustering",
    "foolsgold",
    "robust-learning-rate",
)


def to_array(tensor):
    if tensor.dtype != torch.bfloat16:
        return Array(tensor)
    # As NumPy saves an array of ml_dtypes' bfloat16.
    np.save(file := io.BytesIO(), tensor.view(torch.int16).numpy().view("V2"))
    return Array("bfloat16", tuple(tensor.shape), "numpy.ndarray", file.getvalue())


def to_tensor(array):
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.numpy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.numpy())


def record_of(model):
    return ArrayRecord({key: to_array(tensor) for key, tensor in model.state_dict().items()})


def awkward(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("big", torch.tensor(2**62 + 1))
    return model.to(dtype)


def app_for(dtype):
    app = ClientApp()

    @app.train()
    def train(message, context):
        model = awkward(dtype)
        model.load_state_dict({key: to_tensor(array) for key, array in message.content["arrays"].items()})
        inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(context.node_id)).to(dtype)
        model(inputs).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        metrics = MetricRecord({"num-examples": 16, "node": context.node_id})
        return Message(RecordDict({"arrays": record_of(model), "metrics": metrics}), reply_to=message)

    return app


def train(strategy, app, dtype=torch.float32, rounds=1):
    result = strategy.start(AppGrid(11, app), record_of(awkward(dtype)), rounds)
    return {key: to_tensor(array) for key, array in result.arrays.items()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("rule", [name for name in RULES if name not in LEFT_OUT])
def test_models_come_back_whole_under_attack(rule, dtype):
    app = hedgerow.attacked(app_for(dtype), "noise:mean=-50,std=5", [0, 1])
    before, after = awkward(dtype).state_dict(), train(RobustStrategy(rule, f=2, fraction_evaluate=0), app, dtype, 2)
    assert [(key, t.dtype, t.shape) for key, t in after.items()] == [(k, t.dtype, t.shape) for k, t in before.items()]
    assert all(torch.equal(after[key], before[key]) for key in ("0.weight", "0.bias", "mask", "big"))
    assert torch.equal(after["2.weight"], after["3.weight"]) and not torch.equal(after["2.weight"], before["2.weight"])
    assert after["1.num_batches_tracked"] == 2 and 0.8 < after["1.running_var"].min() < 1


@pytest.mark.parametrize(("attack", "factor"), [("sign-flip", -1), ("ipm:epsilon=3", -3), ("none", 1)])
def test_the_wrapper_alters_the_update(attack, factor):
    app, start = app_for(torch.float32), awkward().state_dict()["2.bias"]
    honest = train(Mean(fraction_evaluate=0), app)["2.bias"] - start
    altered = train(Mean(fraction_evaluate=0), hedgerow.attacked(app, attack, lambda context: True))["2.bias"] - start
    torch.testing.assert_close(altered, factor * honest)


@pytest.mark.parametrize("attack", ["label-flip", "alie"])
def test_the_wrapper_refuses_what_it_cannot_do(attack):
    with pytest.raises(hedgerow.InputError, match="cannot see"):
        hedgerow.attacked(ClientApp(), attack, [0])


def test_fedavgs_own_arguments_are_taken():
    def count(replies, key):
        return MetricRecord({"total": sum(reply["metrics"][key] for reply in replies)})

    strategy = Median(
        fraction_train=0.1, min_train_nodes=3, min_available_nodes=9, fraction_evaluate=0, train_metrics_aggr_fn=count
    )
    result = strategy.start(AppGrid(11, app_for(torch.float32)), record_of(awkward()), 1)
    assert result.train_metrics_clientapp[1]["total"] == 48
