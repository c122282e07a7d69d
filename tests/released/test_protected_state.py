"""A protected strategy goes on from the state that release 0.2.0 saved, as that release would have."""

from pathlib import Path

import numpy as np
import pytest
from plain_flower import APIS, START, Nodes, descend, gap
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

from hedgerow import protect

STORED = Path(__file__).parent / "protected-0.2.0"
OLDER = APIS["older"]
# A batch norm's mean, variance and count, which that release sent through the rule.
FIRST = START | {"2": np.zeros(2, np.float32), "3": np.ones(2, np.float32), "4": np.array(0)}
RULE = "momentum+bucketing+median"


def train(node, arrays):
    return descend(node, arrays) | {"2": arrays["2"] + node, "3": arrays["3"] + node, "4": arrays["4"] + 1}


@pytest.mark.parametrize(("name", "options"), [("unseeded", {}), ("seeded", {"seed": 5})])
def test_two_more_rounds_give_the_same_model(name, options):
    halfway, final = (load_arrays(STORED / f"{name}-{stage}.safetensors") for stage in ("halfway", "final"))
    halfway, final = dict(sorted(halfway.items())), dict(sorted(final.items()))
    strategy = protect(OLDER.make("FedAvg", halfway), RULE, f=1, **options)
    strategy.restore(load_file(STORED / f"{name}-state.safetensors"))
    assert gap(OLDER.run(strategy, Nodes(OLDER.app(train)), halfway, 2)[0], final) < 1e-5


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("recommended", "steering-filter"), ("arc+recommended", "arc+steering-filter"), ("validated", "server-gains")],
)
def test_a_state_goes_on_with_the_rule_that_its_name_then_stood_for(typed, meant):
    def made(rule, arrays):
        own = {"server_update": lambda given: list(descend(9, dict(zip(START, given, strict=True))).values())}
        return protect(OLDER.make("FedAvg", arrays), rule, f=1, seed=5, **own if typed == "validated" else {})

    def two_rounds(strategy, arrays):
        return OLDER.run(strategy, Nodes(OLDER.app(descend)), arrays, 2)[0]

    halfway = two_rounds(first := made(meant, START), START)
    restored, named = made(typed, halfway), made(meant, halfway)
    restored.restore(first.state()), named.restore(first.state())
    assert gap(two_rounds(restored, halfway), two_rounds(named, halfway)) == 0
    assert restored.protection.rule.name == meant
