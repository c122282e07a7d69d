"""A plugin's class is refused if part of it would be ignored, and only then."""

import inspect

import numpy as np
import pytest
import torch

from hedgerow import strategies
from hedgerow.aggregation.stages import Stage
from hedgerow.attacks import Attack
from hedgerow.common.errors import InputError
from hedgerow.strategies import Aggregate, PreAggregator, Prepared, Rule, Step
from hedgerow.strategies.five_debts import FiveDebts


def reduce(self, updates):
    return Aggregate.mean_of(updates, np.ones(len(updates)))


def prepare(self, updates):
    return Prepared(updates)


def passing_on(self, *given):
    return FiveDebts.take_step(self, *given)


def own_step(self, updates, context, state):
    return Step(updates[0], np.ones(len(updates)), state)


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Rule, {"reduse": reduce}, "did you mean reduce"),
        (Rule, {"reduce": reduce, "takeStep": own_step}, "did you mean take_step"),
        (Rule, {"reduce": reduce, "need_f": True}, "did you mean needs_f"),
        (Rule, {"reduce": reduce, "take_step": own_step}, "reduce would never be called: take_step"),
        (Rule, {"reduce": reduce, "reduce_named": own_step}, "reduce would never be called: reduce_named"),
        (Rule, {"reduce": reduce, "prepare": prepare}, "extend that class"),
        (Rule, {"reduce": reduce, "receive": prepare}, "receive would never be called"),
        (FiveDebts, {"reduce": reduce, "take_step": passing_on}, "reduce would never be called"),
        (Rule, {"aggregate": reduce}, "aggregate would never be called"),
        (PreAggregator, {"reduce": reduce}, "reduce would never be called"),
        (PreAggregator, {"prepare": prepare, "prepare_step": own_step}, "prepare would never be called"),
        *((Rule, {"__annotations__": {name: int}, name: 1}, f"called {name}") for name in ("key", "state", "linear")),
    ],
)
def test_a_mistake_is_named(base, members, message):
    with pytest.raises(InputError, match=message):
        type("Mine", (base,), members)(f=1)


def test_helpers_and_settings_of_its_own_are_no_mistakes():
    class Base(Rule):
        f: int = 1
        trusted_samples: int = 0

        def prepare(self, updates):
            return 2 * updates

        def stats(self):
            return {}

    class Calling(Base):
        def reduce(self, updates):
            return Aggregate.mean_of(self.prepare(updates), np.ones(len(updates)))

        def take_step(self, updates, context, state):
            return Step(*self.reduce(updates), state)

    class Passing(Base):
        def reduce(self, updates):
            return Aggregate.mean_of(self.prepare(updates), np.ones(len(updates)))

        def take_step(self, updates, context, state):
            return super().take_step(updates, context, state)

    assert Calling()(torch.ones(3, 1)) == Passing()(torch.ones(3, 1)) == 2


def test_each_built_in_rule_has_its_strategy_and_no_module_is_exported():
    exported = [getattr(strategies, name) for name in strategies.__all__]
    own = {rule for rule in strategies.RULES.values() if rule.__module__.startswith("hedgerow.")}
    assert own <= {getattr(each, "rule_type", None) for each in exported} and not any(map(inspect.ismodule, exported))
    assert strategies.recommended.Recommended is FiveDebts


@pytest.mark.parametrize("base", [Attack, Stage])
def test_a_class_whose_only_method_is_no_hook_is_refused(base):
    with pytest.raises(InputError, match=r"poison would never be called: an? \w+ acts in"):
        type("Mine", (base,), {"poison": prepare})()


@pytest.mark.parametrize(
    "result",
    [
        lambda rows: rows.mean(dim=0),
        lambda rows: (rows.numpy().mean(axis=0), np.ones(3)),
        lambda rows: (rows.median(dim=0), np.ones(3)),
        lambda rows: (rows[0], np.array([2.0, -1, 0])),
    ],
)
def test_a_result_of_another_form_is_named(result):
    with pytest.raises(InputError, match="Mine must give"):
        type("Mine", (Rule,), {"reduce": lambda self, updates: result(updates)})()(torch.ones(3, 2))


def test_trust_becomes_shares_and_a_refused_step_leaves_the_state_as_it_was():
    class Careless(Rule):
        def take_step(self, updates, context, state):
            total = state.get("total", torch.zeros(2))
            total += updates[0]
            return Step(total, [0.5, 0.5, 1], {"total": total})

    rule = Careless()
    assert rule.aggregate(torch.ones(3, 2)).trust.tolist() == [0.25, 0.25, 0.5]
    rule.propose(torch.full((3, 2), 1e30))
    assert rule.state()["total"].tolist() == [1, 1]
