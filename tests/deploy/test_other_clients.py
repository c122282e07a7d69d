"""Clients like a board's: on JetPack 6's Python 3.10 with an older Flower, and on ARM. `.ci/run` builds them."""

import os
from pathlib import Path

import pytest
from commands import model_gap
from federations import Site

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config

PYTHONS = os.environ.get("HEDGEROW_TEST_PYTHON310", "").split(os.pathsep)
ARM = os.environ.get("HEDGEROW_TEST_ARM")


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.skipif(
    not any(PYTHONS), reason="HEDGEROW_TEST_PYTHON310 does not name a Python 3.10 with Hedgerow installed"
)
def test_an_old_client_joins_over_tls_and_trains(commands, python):
    probe = "import sys, flwr; assert sys.version_info[:2] == (3, 10) and flwr.__version__ < '1.42'"
    commands.start(python, "-c", probe).ends_with(0)
    assert_trains_to_the_same_model(commands, python)


@pytest.mark.slow
@pytest.mark.skipif(not ARM, reason="HEDGEROW_TEST_ARM does not name a Python from .ci/arm_python.sh")
def test_an_arm_client_with_no_extras_joins_over_tls_and_trains(commands):
    probe = (
        "import platform, importlib.util as u; assert platform.machine() == 'aarch64' and not u.find_spec('sklearn')"
    )
    commands.start(ARM, "-c", probe).ends_with(0)
    assert_trains_to_the_same_model(commands, ARM)


def assert_trains_to_the_same_model(commands, python):
    site = Site(commands, 3)
    site.serve("--strategy mean --rounds 5 --set evaluation=clients --set join_timeout=900")
    other = commands.start(
        python, "-m", "hedgerow", "client", "--server", site.address, "--credential", "credentials/client-0"
    )
    site.join(1, patience=900)
    site.join(2, patience=900)
    assert "the run has finished" in other.ends_with(0, seconds=900)
    site.server.ends_with(0)
    run_experiment(Config(clients=3, attack="none", strategy="mean", rounds=5, device="cpu"), Path("local"))
    assert model_gap("run", "local") < 1e-4
