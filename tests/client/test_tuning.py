import math
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from hedgerow.common.layout import Layout
from hedgerow.models.cct import CCT
from hedgerow.models.objectives import Objective
from hedgerow.training.descent import LoopDescent
from hedgerow.training.pooling import CompiledMaxPool
from hedgerow.training.tuning import tune_for_cpu

PRECISIONS = [torch.float32, torch.bfloat16]


def loop_of(model):
    return LoopDescent(model, Layout.of_model(model), Objective(), channels_last=True)


def compiled_pools(descent):
    return sum(isinstance(layer, CompiledMaxPool) for layer in descent.model.modules())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(12))
def test_compiled_pooling_equals_pytorchs_through_ties_and_values_that_are_not_finite(precision, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers((1, 2, 1, 1), (4, 70, 10, 10)))
    values = random.choice([-math.inf, -1.5, -0.0, 0.0, 0.3, 2.0, math.inf, math.nan, *random.normal(size=seed)], shape)
    images = torch.tensor(values).to(precision, memory_format=torch.channels_last).requires_grad_()
    theirs, ours = nn.MaxPool2d(3, 2, 1)(images), CompiledMaxPool()(images)
    gradient = torch.tensor(random.normal(size=theirs.shape)).to(precision)
    gradient[0, 0, 0, 0] = math.nan
    results = [[pooled, *torch.autograd.grad(pooled, images, gradient)] for pooled in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tuned_loop_gives_the_same_update_to_the_bit(precision):
    model, images = CCT(), torch.randn(1, 5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    plain, tuned = loop_of(model), loop_of(model)
    tune_for_cpu(tuned)
    assert (compiled_pools(plain), compiled_pools(tuned)) == (0, 2)
    updates = torch.empty(2, 1, plain.layout.size)
    for descent, update in zip((plain, tuned), updates, strict=True):
        descent.precision, weights = precision, descent.layout.flatten(model.state_dict())
        descent(weights, images, torch.arange(5)[None], [np.random.default_rng(0)], update)
    assert updates.any() and torch.equal(*updates)


def test_a_pool_that_the_user_has_changed_or_hooked_is_left_alone():
    model = CCT()
    model.tokeniser[1] = nn.MaxPool2d(2)
    model.tokeniser[4].register_forward_hook(lambda layer, inputs, output: 2 * output)
    tune_for_cpu(descent := loop_of(model))
    assert compiled_pools(descent) == 0


FAULTS = """
import resource, sys, torch
from hedgerow.common.layout import Layout
from hedgerow.models.objectives import Objective
from hedgerow.training.descent import LoopDescent
from hedgerow.training.tuning import tune_for_cpu

model = torch.nn.Linear(2, 2)
for tuned in (False, True):
    if tuned:
        tune_for_cpu(LoopDescent(model, Layout.of_model(model), Objective()))
    for step in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        activations = [bytearray(2**20) for _ in range(100)]
        del activations
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_tuned_process_reuses_the_pages_of_its_last_step():
    plain, tuned = map(int, subprocess.check_output([sys.executable, "-c", FAULTS]).split())
    assert tuned < plain / 10
