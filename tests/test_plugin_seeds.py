"""A plugin's draws from the global generators follow the seed, and its memory is never lost in silence."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap

from hedgerow.algorithms import ALGORITHMS
from hedgerow.attacks import ATTACKS
from hedgerow.common.errors import InputError
from hedgerow.common.user_code import load_plugins
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server.loop import round_loop
from hedgerow.strategies import RULES, RoundContext, make_rule
from hedgerow.strategies.hooks import watches_on

PLUGIN = """
import random
import numpy as np
import torch
from hedgerow.algorithms import ALGORITHMS, Algorithm
from hedgerow.attacks import ATTACKS, Attack, InformedAttack
from hedgerow.strategies import RULES, Aggregate, PreAggregator, Prepared, Rule, Step
from hedgerow.strategies.centered_clipping import CenteredClipping

def noise(like):
    return 0.01 * (torch.randn(like.shape) + torch.tensor(np.random.randn(*like.shape)).float() + random.gauss(0, 1))

def mean_of(updates):
    return Aggregate.mean_of(updates, np.ones(len(updates)))

@RULES.register("test-noisy")
class Noisy(Rule):
    def reduce(self, updates):
        return mean_of(updates + noise(updates))

@RULES.register("test-shaken")
class Shaken(PreAggregator):
    seed: int = 0

    def __post_init__(self):
        super().__post_init__()
        self.size = random.random() + np.random.RandomState(self.seed).rand()

    def prepare_step(self, updates, context, state):
        return Prepared(updates + self.size * noise(updates)), state

@ATTACKS.register("test-own")
class Own(Attack):
    def __post_init__(self):
        super().__post_init__()
        self.size = random.random()

    def attacks_in(self, round_number):
        return round_number == 1 or random.random() < 0.7

    def on_batch(self, inputs, labels, classes):
        return inputs, torch.randint_like(labels, classes)

    def on_update(self, update, _):
        update += self.size * noise(update)

@ATTACKS.register("test-informed")
class Informed(InformedAttack):
    def observe(self, honest, scene):
        return {"row": honest[0] + noise(honest[0])}

    def forge(self, knowledge):
        return knowledge["row"] + noise(knowledge["row"])

    def vary(self, update, knowledge, _):
        update += noise(update)

@ALGORITHMS.register("test-langevin")
class Langevin(Algorithm):
    remembers_clients = True

    def train(self, work):
        updates = work.descend()
        work.memory.add_(noise(updates))
        updates += work.memory

    def server_step(self, aggregate, state):
        return aggregate + noise(aggregate), state

@RULES.register("test-counting")
class Counting(Rule):
    def take_step(self, updates, context, state):
        self.rounds = getattr(self, "rounds", 0) + 1
        return Step(*mean_of(updates), state)

@RULES.register("test-listing")
class Listing(Rule):
    seen = []

    def reduce(self, updates):
        self.seen.append(len(updates))
        return mean_of(updates)

@RULES.register("test-generating")
class Generating(CenteredClipping):
    def __post_init__(self):
        super().__post_init__()
        self.generator = torch.Generator()

    def take_step(self, updates, context, state):
        return super().take_step(updates * torch.rand(1, generator=self.generator), context, state)
"""
SMALL = {"clients": 4, "byzantine": 2, "rounds": 4, "strategy": "mean", "attack": "none", "f": 0, "device": "cpu"}
ROWS = torch.randn(9, 3000, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def plugin(tmp_path):
    (path := tmp_path / "drawing.py").write_text(PLUGIN)
    load_plugins([str(path)])
    yield str(path)
    for registry in (RULES, ATTACKS, ALGORITHMS):
        for name in [name for name in registry if name.startswith("test-")]:
            del registry[name]


def seed_host(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def host_draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "test-noisy"},
        {"strategy": "test-shaken+median"},
        {"attack": "test-own"},
        {"attack": "test-informed"},
        {"algorithm": "test-langevin"},
    ],
    ids=str,
)
def test_a_resumed_run_matches_and_the_host_is_not_disturbed(settings, plugin):
    settings = SMALL | settings | {"plugins": [plugin]}
    seed_host(1)
    expected = host_draws()
    seed_host(1)
    run_experiment(Config.of(settings), Path("whole"))
    assert host_draws() == expected
    run_experiment(Config.of(settings | {"rounds": 2}), Path("resumed"))
    seed_host(2)
    run_experiment(Config.of(settings), Path("resumed"), resume=True)
    assert model_gap("whole", "resumed") == 0


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["test-own", "test-informed"])
def test_clients_in_their_own_processes_draw_the_same(attack, plugin):
    settings = {
        "strategy": "test-noisy",
        "algorithm": "test-langevin",
        "attack": attack,
        "plugins": [plugin],
        "seed": 3,
    }
    for engine in ("local", "grpc"):
        run_experiment(Config.of(SMALL | settings | {"engine": engine}), Path(engine))
    assert model_gap("local", "grpc") < 1e-5


@pytest.mark.parametrize("spec", ["test-noisy", "test-shaken+median", "flame", "bucketing+median"])
def test_every_bit_of_a_secret_seed_counts(spec):
    first, again, *others = (make_rule(spec, 1, seed)(ROWS) for seed in (2**127 + 5, 2**127 + 5, 5, 2**126 + 5))
    assert first.equal(again) and not any(first.equal(other) for other in others)


@pytest.mark.parametrize("spec", ["test-noisy", "flame", "flame:seed=3", "bucketing+test-noisy"])
@pytest.mark.parametrize("seed", [7, 2**100 + 7])
def test_a_seed_may_be_given_later(spec, seed):
    (rule := make_rule(spec, 1, 2**90 + 1)).reseed(seed)
    assert rule(ROWS).equal(make_rule(spec, 1, seed)(ROWS))


def test_each_round_and_each_bare_call_has_its_own_draws():
    rule = make_rule("test-noisy")
    first, again, second = (rule.propose(ROWS, context=RoundContext(round=number)).update for number in (1, 1, 2))
    assert first.equal(again) and not first.equal(second) and not rule(ROWS).equal(rule(ROWS))


@pytest.mark.parametrize("spec", ["test-noisy", "test-shaken+test-noisy"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_plugin_is_never_given_a_matrix_that_is_not_finite(spec, bad):
    with pytest.raises(InputError, match="must be finite"):
        make_rule(spec)(np.array([[1.0], [bad], [2.0]]))


@pytest.mark.parametrize(
    ("spec", "remembers"),
    [("test-counting", True), ("nnm+test-listing", True), ("test-generating", True), ("test-shaken+test-noisy", False)],
)
def test_memory_outside_the_state_is_noticed(spec, remembers):
    watches = watches_on(rule := make_rule(spec, f=1))
    rule(ROWS)
    assert any(watch.changed for watch in watches) == remembers


def test_a_server_refuses_to_resume_without_that_memory(plugin):
    settings = SMALL | {"strategy": "test-counting", "plugins": [plugin]}
    run_experiment(Config.of(settings), Path("run"))
    longer = Config.of(settings | {"rounds": 6})
    with (
        pytest.raises(InputError, match=r"test-counting.*state\(\)"),
        round_loop(longer, Path("run"), True, print, deployed=True),
    ):
        pass
