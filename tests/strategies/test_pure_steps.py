"""A rule's step changes nothing until it is accepted, whichever hooks the rule is written against."""

import threading
from dataclasses import field

import numpy as np
import pytest
import torch
from matrices import context_with, updates

from hedgerow.aggregation.step import Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.common.errors import InputError
from hedgerow.numerics.running_median import RunningMedian
from hedgerow.strategies import RULES, Aggregate, PreAggregator, Prepared, RoundContext, Rule, Step, make_rule
from hedgerow.strategies.centered_clipping import CenteredClipping
from hedgerow.strategies.chain import Chain, change_f
from hedgerow.strategies.clipped_clustering import ClippedClustering
from hedgerow.strategies.five_debts import FiveDebts
from hedgerow.strategies.fltrust import FLTrust
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.momentum import Momentum

CONTEXT = context_with(torch.from_numpy(updates(0)[-1]))
BUILT_IN = [name for name, rule in RULES.items() if rule.__module__.startswith("hedgerow.")]


def rows(seed):
    return torch.from_numpy(updates(seed))


def equal_trust(matrix):
    return np.full(len(matrix), 1 / len(matrix))


class Smoothed(Rule):
    """Writes to itself in place, holds something that cannot be copied, and has a parameter with a common name."""

    keep: float = 0.5
    total: torch.Tensor | None = field(default=None, init=False)

    def __post_init__(self):
        super().__post_init__()
        self.lock, self.total = threading.Lock(), torch.zeros(300)

    def reduce(self, updates):
        self.total.mul_(self.keep).add_(updates.mean(dim=0))
        return Aggregate(self.total.clone(), equal_trust(updates))


class Counting(PreAggregator):
    calls = 0

    def prepare(self, updates):
        self.calls += 1
        return Prepared(updates * self.calls)


class Pure(Rule):
    def take_step(self, updates, context, state):
        total = state.get("total", 0) + updates.mean(dim=0)
        return Step(total, equal_trust(updates), {"total": total})


PLUGINS = {
    "writing": Smoothed,
    "pure": Pure,
    "link": Counting,
    "chain": lambda: Chain(steps=[Momentum(), Counting()], last=Smoothed()),
}


@pytest.mark.parametrize("name", [*BUILT_IN, "momentum+bucketing+arc+centered-clipping", *PLUGINS])
def test_a_refused_step_leaves_no_trace(name):
    def stepper():
        return Stepper(PLUGINS[name]() if name in PLUGINS else make_rule(name, f=4), False, 5, 1, 0.5)

    plain, troubled, model = stepper(), stepper(), torch.zeros(300)
    for seed in range(3):
        expected = plain.step(Updates(list(range(21)), rows(seed)), model, 300, context=CONTEXT)
        refused = troubled.step(Updates(list(range(21)), rows(9)), model + torch.inf, 300, context=CONTEXT)
        assert refused.change is None and "overflow" in refused.skipped
        actual = troubled.step(Updates(list(range(21)), rows(seed)), model, 300, context=CONTEXT)
        assert torch.equal(actual.change, expected.change) and actual.trust == expected.trust


def test_plugins_remember_accepted_steps():
    mean = rows(0).mean(dim=0)
    for rule, factor in ((Smoothed(), 1.75), (Counting(), 3), (Pure(), 3), (Chain(steps=[Counting()], last=Mean()), 3)):
        torch.testing.assert_close([rule(rows(0)) for _ in range(3)][-1], factor * mean)


def test_a_pure_rules_state_is_saved_with_no_more_code():
    first, second = Pure(), Pure()
    first(rows(0))
    second.restore(first.state())
    assert torch.equal(first(rows(1)), second(rows(1))) and not Pure().state()


@pytest.mark.parametrize(
    ("parent", "hook"),
    [
        (CenteredClipping, "reduce"),
        (ClippedClustering, "reduce"),
        (FLTrust, "reduce"),
        (FiveDebts, "reduce_named"),
        (FiveDebts, "reduce"),
        (Momentum, "prepare"),
        (RULES["bucketing"], "prepare"),
        (RULES["dnc"], "reduce"),
    ],
)
def test_a_subclass_that_calls_a_built_in_hook_behaves_like_its_parent(parent, hook):
    calls = []

    def passing_on(self, *arguments):
        calls.append(hook)
        return getattr(parent, hook)(self, *arguments)

    rules, ids = (type("Child", (parent,), {hook: passing_on})(f=4), parent(f=4)), range(50, 8, -2)
    for seed in range(3):
        steps = [rule.propose(rows(seed), ids=ids, weights=range(1, 22), context=CONTEXT) for rule in rules]
        assert torch.equal(steps[0].update, steps[1].update)
        for rule, step in zip(rules, steps, strict=True):
            rule.adopt_state(step.state)
    assert len(calls) == 3 and rules[0].state().keys() == rules[1].state().keys()


def test_a_rule_that_takes_weights_gets_them_in_order_of_id_with_plain_rows():
    class Weighted(Rule):
        takes_weights = True

        def take_step(self, updates, context, state):
            assert context.ids == [1, 2, 3] and context.round == 7
            return Step(context.weights.float() @ updates / 3, context.weights.numpy() / 3, state)

    step = Weighted().propose(torch.eye(3), ids=[3, 1, 2], weights=[5, 2, 3], context=RoundContext(round=7))
    assert step.update.tolist() == pytest.approx([0.5, 0.2, 0.3]) == step.trust


def test_a_plugin_cannot_damage_the_model_and_gets_versions_in_order_of_id():
    class Vandal(Rule):
        def take_step(self, updates, context, state):
            assert context.model.tolist() == [1, 1, 1] and context.versions == [5, 6, 7]
            return Step(context.model.zero_(), equal_trust(updates), state)

    context = RoundContext(round=7, model=torch.ones(3), versions=[7, 5, 6])
    for rule in (Vandal(), Chain(steps=[Momentum()], last=Vandal())):
        rule.propose(torch.eye(3), ids=[3, 1, 2], context=context)
        assert context.model.tolist() == [1, 1, 1]


def test_reasons_reach_the_caller_unless_a_link_hides_who_is_who():
    class Doubting(Rule):
        def take_step(self, updates, context, state):
            return Step(updates[0], equal_trust(updates), state, {context.ids[0]: "it came first"})

    def reasons(*links):
        rule = Chain(steps=[RULES.build(link) for link in links], last=Doubting()) if links else Doubting()
        return rule.propose(torch.eye(3), ids=[9, 4, 6]).reasons

    assert reasons() == reasons("clipping") == {4: "it came first"} and not reasons("bucketing")


def test_another_f_changes_what_was_derived_from_it_and_keeps_the_memory():
    class Deriving(Smoothed):
        trim: int | None = None

        def __post_init__(self):
            super().__post_init__()
            self.bar, self.trim, self.tally = 2 * self.f, self.trim or self.f + 1, [self.f]

    chain = Chain(steps=[Momentum(f=1)], last=(last := Deriving(f=1)), f=1)
    chain(rows(0))
    last.tally.append(9)
    total, state = last.total.clone(), chain.state()
    change_f(chain, 3)
    assert [part.f for part in (chain, *chain.parts)] == [3, 3, 3] and (last.bar, last.trim) == (6, 4)
    assert total.any() and last.total.equal(total) and last.tally == [1, 9] and chain.state().keys() == state.keys()
    change_f(given := Deriving(f=1, trim=7), 3)
    assert given.trim == 7


def test_a_result_of_the_wrong_shape_and_an_endless_chain_are_refused():
    class Scalar(Rule):
        def reduce(self, updates):
            return Aggregate(updates.mean(), equal_trust(updates))

    with pytest.raises(InputError, match=r"shape \(300,\)"):
        Scalar()(rows(0))
    with pytest.raises(InputError, match="at most 16 links"):
        make_rule("clipping+" * 10**4 + "mean")


def test_a_long_history_has_the_exact_median_and_earlier_ones_stay_whole():
    random, history, seen = np.random.default_rng(0), RunningMedian(), []
    for number in range(120):
        fresh = (random.normal(size=random.integers(1, 90)) + number % 7).round(1).tolist()
        history.plus([1e9] * 2000)
        assert history.median_with(fresh) == np.median(seen + fresh)
        history, seen = history.plus(fresh), seen + fresh
