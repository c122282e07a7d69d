"""A run says so when its starting model may have trained on the rows that score it."""

from pathlib import Path

import numpy as np
from commands import summary

from hedgerow import run

QUICK = {"clients": 2, "attack": "none", "strategy": "mean", "rounds": 1, "device": "cpu"}


def flagged(**settings):
    return run(**QUICK | settings).summary.get("seen_before", False)


def test_validation_rows_that_the_source_trained_on_are_not_held_out():
    validated = {"evaluate_on": "validation"}
    run(out="plain", **QUICK), run(out="validated", **QUICK | validated)
    assert not flagged(start_from="plain", seed=3) and not flagged(start_from="validated", **validated)
    assert flagged(start_from="validated", seed=3, **validated)
    assert flagged(start_from="plain", out="second", **validated) and flagged(start_from="second", **validated)


def test_a_file_that_has_grown_is_split_afresh(hedgerow):
    inputs, data = np.random.default_rng(0).normal(size=(80, 3)), "own.npz:standardise=false"
    np.savez("own.npz", x=inputs[:60], y=inputs[:60, 0] > 0)
    run(dataset=data, out="first", **QUICK)
    assert not flagged(dataset=data, start_from="first")
    np.savez("own.npz", x=inputs, y=inputs[:, 0] > 0)
    assert "no held-out score" in hedgerow("run first/config.toml --start-from first --out second")
    assert summary("second")["seen_before"]
    Path("own.npz").rename("other.npz")
    assert not flagged(dataset="other.npz:standardise=false", start_from="first")


def test_a_file_is_known_however_its_spec_is_spaced():
    inputs = np.random.default_rng(0).normal(size=(80, 3))
    np.savez("own.npz", x=inputs[:60], y=inputs[:60, 0] > 0)
    run(dataset="npz:path=own.npz,standardise=false", out="first", **QUICK)
    np.savez("own.npz", x=inputs, y=inputs[:, 0] > 0)
    assert flagged(dataset="npz:standardise=false, path=own.npz", start_from="first")
