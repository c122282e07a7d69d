"""The codec against dense linear algebra, and the trail of a model that moves by it."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from hedgerow.aggregation.trail import BUILT, MOST_STEPS, Trail, mark_of, rebuilt
from hedgerow.numerics import one_bit


def draws(seed=0):
    return np.random.default_rng(seed)


def through(vector, seed=0):
    return one_bit.decode(one_bit.encode(vector, draws(seed)), len(vector), draws(seed))


def normal(length, seed=0):
    return torch.from_numpy(draws(seed).standard_normal(length, "float32"))


def test_decoding_is_exactly_the_inverse_rotation_of_the_signs():
    """In whole numbers, so no processor can round it differently."""
    code, matrix = one_bit.encode(vector := normal(3000), draws()).numpy(), hadamard(1024, np.int64)
    bits = np.unpackbits(draws().bit_generator.random_raw(3072 // 32).astype("<u8").view(np.uint8))
    first, second = 1 - 2 * bits.reshape(2, -1).astype(np.int64)
    signs, scale = 1 - 2 * np.unpackbits(code[4:]).astype(np.int64), code[:4].view("<f4")[0]
    whole = (matrix @ ((signs.reshape(3, 1024) @ matrix).ravel() * second).reshape(1024, 3)).ravel() * first
    assert np.array_equal(through(vector), whole[:3000].astype(np.float32) * scale)
    padded = np.pad(vector.double().numpy(), (0, 72))
    rotated = (((matrix @ (padded * first).reshape(1024, 3)).ravel() * second).reshape(3, 1024) @ matrix).ravel()
    assert np.array_equal(np.sign(rotated), signs)


@pytest.mark.parametrize("length", [1024, 5000, 70_000])
@pytest.mark.parametrize("shape", ["normal", "one layer", "two values", "constant", "tiny", "huge"])
def test_the_error_is_that_of_the_theory_and_averages_out(length, shape):
    base, places = normal(length), torch.arange(length)
    vector = {
        "normal": base,
        "one layer": base * (places < 150),
        "two values": (places == 3) + 0.5 * (places == 900),
        "constant": torch.ones(length),
        "tiny": base * 1e-25,
        "huge": base * 1e36,
    }[shape]
    errors = torch.stack([through(vector, seed).double() - vector for seed in range(16)]) / vector.double().norm()
    # Padding takes its share of the error with it. A rotation of very few values is less even.
    assert errors.square().sum(dim=1).mean() == pytest.approx(math.pi / 2 - 1, abs=0.06)
    assert errors.mean(dim=0).square().sum() < 1.5 * (math.pi / 2 - 1) / 16


def test_no_vector_that_suits_the_rotation_gains_much_length():
    signs = through(normal(2048))
    spike = signs - one_bit.decode(one_bit.encode(signs, draws()) ^ (torch.arange(260) == 9).byte(), 2048, draws())
    for vector in (signs, spike):
        assert through(vector).norm() <= 1.571 * vector.norm()
        assert (through(vector) - vector).norm() <= vector.norm()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_zero_stays_zero_and_what_is_not_finite_stays_so(value):
    assert not through(torch.zeros(1500)).any()
    assert not through(normal(1500).index_fill(0, torch.tensor(7), value)).isfinite().all()


def test_a_model_that_was_built_with_other_rounding_becomes_the_very_same():
    built = normal(50_000)
    trail, model = Trail.from_built(built)
    theirs = built * (1 + 3e-7 * normal(50_000, 1))
    assert not torch.equal(theirs, built) and (model - built).abs().max() < 1e-5
    assert rebuilt(theirs, BUILT, trail.steps[0])[1] == mark_of(model)
    assert rebuilt(normal(50_000, 2), BUILT, trail.steps[0])[1] != mark_of(model)


def test_any_recent_model_leads_to_the_last_and_no_more_steps_are_kept_than_a_model_costs():
    trail, model = Trail.from_built(normal(1024))
    models = [model]
    for seed in range(MOST_STEPS + 2):
        trail, model = trail.moved(model, normal(1024, seed))
        models.append(model)
    assert Trail.restored(trail.state(), 1024) == trail
    assert trail.between(BUILT, mark_of(model)) is trail.between(mark_of(models[1]), mark_of(model)) is None
    for held in (models[2], models[-2], model):
        steps = b"".join(trail.between(mark_of(held), mark_of(model)))
        assert torch.equal(rebuilt(held, mark_of(held), steps)[0], model) and len(steps) <= 4 * 1024
    for steps in (b"short", trail.steps[0] * (MOST_STEPS + 1)):
        with pytest.raises(ValueError, match="steps"):
            rebuilt(model, mark_of(model), steps)


def test_a_step_that_would_overflow_is_taken_exactly():
    model = torch.full((1024,), 3.3e38)
    trail, after = Trail((mark_of(model),)).moved(model, wanted := -3e38 * (torch.arange(1024) % 2))
    assert torch.equal(after, model + wanted) and not trail.steps
