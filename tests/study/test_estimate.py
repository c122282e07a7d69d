from pathlib import Path

import pytest

from hedgerow.experiment.config import Config
from hedgerow.strategies import RULES
from hedgerow.study.sweep.estimate import estimate
from hedgerow.tasks import DATASETS
from hedgerow.tasks.mnist import MNIST

PLUGIN = """
import time
from hedgerow.strategies import RULES
from hedgerow.strategies.median import Median

@RULES.register("dawdler")
class Dawdler(Median):
    def reduce(self, updates):
        time.sleep(0.1)
        return super().reduce(updates)
"""
WITH_CLIENTS = """
import torch

def data():
    x = torch.randn(200, 4)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long(), torch.arange(200) % 5)
"""


@pytest.mark.slow
def test_the_estimate_counts_the_rule_even_without_the_data():
    Path("dawdler.py").write_text(PLUGIN)
    shared = {"dataset": "mnist", "algorithm": "fedsgd", "clients": 3, "attack": "none", "plugins": ["dawdler.py"]}
    cells = [Config.of(shared | {"strategy": "dawdler", "rounds": 1000, "seed": seed}) for seed in (0, 1)]
    try:
        total, training = estimate(cells)
    finally:
        RULES.pop("dawdler", None)
    # The sleep is a floor however busy the machine is.
    assert total > 2 * 1000 * 0.1 and training > 0
    assert DATASETS["mnist"] is MNIST and not Path("data").exists()


@pytest.mark.slow
def test_the_estimate_reads_items_that_name_their_clients(monkeypatch):
    Path("with_clients.py").write_text(WITH_CLIENTS)
    monkeypatch.syspath_prepend(Path.cwd())
    cell = Config.of({"dataset": "torch:factory=with_clients:data", "partition": "natural", "rounds": 2})
    assert estimate([cell]).training > 0
