"""What trusted samples add to `agreement-filter`. Its formula and bounds are tested with that rule's."""

import numpy as np
import pytest
import torch

from hedgerow.strategies import make_rule
from hedgerow.strategies.validated import UNHELPFUL

AXES = torch.eye(40, dtype=torch.float64)


def noisy_rows(random):
    return torch.from_numpy(0.05 * random.normal(size=(7, 40))) + AXES[0]


def test_the_samples_settle_a_dispute_that_the_updates_leave_open():
    random, plain, rule = np.random.default_rng(0), make_rule("recommended", f=2), make_rule("validated", f=2)
    rule.reference = AXES[1]
    for _ in range(5):
        rows = noisy_rows(random) + torch.tensor([-1, -1, 1, 1, 0, 0, 0])[:, None] * AXES[1] / 2
        without, step = plain.aggregate(rows), rule.propose(rows)
        rule.adopt_state(step.state)
    assert without.trust[:2].sum() > 0.2 and step.trust[:2].sum() < 0.01
    assert step.reasons == {0: UNHELPFUL, 1: UNHELPFUL}


@pytest.mark.parametrize("own", [AXES[0] + AXES[1], 0 * AXES[0], torch.nan * AXES[0]])
def test_flattering_the_server_earns_nothing_and_a_server_that_diverged_costs_nothing(own):
    random, plain, rule = np.random.default_rng(1), make_rule("recommended", f=2), make_rule("validated", f=2)
    rule.reference = own
    for _ in range(20):
        rows = noisy_rows(random)
        rows[:2] = AXES[0] + AXES[1] + 0.2 * AXES[2]
        torch.testing.assert_close(rule(rows), plain(rows))
