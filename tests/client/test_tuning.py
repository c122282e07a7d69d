import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

import hedgerow
from hedgerow.training import tuning
from hedgerow.training.sparse import SparseSGD


@pytest.fixture
def sparse_calls(monkeypatch):
    calls, descend = [], SparseSGD.descend
    monkeypatch.setattr(SparseSGD, "descend", lambda *arguments: calls.append(1) or descend(*arguments))
    monkeypatch.setattr(tuning, "_SPARSE_FROM_PRODUCTS", 10**6)
    return calls


def run_on_pixels(lit, out, **settings):
    random = np.random.default_rng(0)
    x = random.random((400, 400)) * (random.random((400, 400)) < lit)
    np.savez("pixels.npz", x=x, y=random.integers(10, size=400))
    settings = {"clients": 2, "local_steps": 8, "batch_size": 64, "strategy": "mean", "rounds": 2} | settings
    return hedgerow.run(dataset="pixels.npz:hidden=128,standardise=false", out=out, **settings).state_dict()


def test_auto_takes_sparse_steps_on_sparse_data_and_keeps_to_them_when_resumed(sparse_calls):
    whole = run_on_pixels(0.1, "whole")
    assert len(sparse_calls) == 4
    run_on_pixels(0.1, "parts", rounds=1)
    resumed, looped = run_on_pixels(0.1, "parts", resume=True), run_on_pixels(0.1, "loop", batching="loop")
    assert len(sparse_calls) == 8
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.testing.assert_close(looped, whole)


@pytest.mark.parametrize(("lit", "settings"), [(0.6, {}), (0.1, {"local_steps": 1}), (0.1, {"data_version": 1})])
def test_auto_keeps_dense_steps_for_dense_data_little_work_and_runs_of_earlier_releases(lit, settings, sparse_calls):
    run_on_pixels(lit, "run", **settings)
    assert not sparse_calls


FAULTS = """
import resource
from hedgerow.training.tuning import keep_freed_memory

for tuned in (False, True):
    if tuned:
        keep_freed_memory()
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
