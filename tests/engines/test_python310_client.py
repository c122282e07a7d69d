"""JetPack 6 has Python 3.10, and so an older Flower. `.ci/run` builds such clients and lists them here."""

import os
from pathlib import Path

import pytest
from commands import model_gap
from federations import Site

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config

PYTHONS = os.environ.get("HEDGEROW_TEST_PYTHON310", "").split(os.pathsep)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.skipif(
    not any(PYTHONS), reason="HEDGEROW_TEST_PYTHON310 does not name a Python 3.10 with Hedgerow installed"
)
def test_an_old_client_joins_over_tls_and_trains(commands, python):
    probe = "import sys, flwr; assert sys.version_info[:2] == (3, 10) and flwr.__version__ < '1.42'"
    commands.start(python, "-c", probe).ends_with(0)
    site = Site(commands, 3)
    site.serve("--strategy mean --rounds 5 --set evaluation=clients")
    old = commands.start(
        python, "-m", "hedgerow", "client", "--server", site.address, "--credential", "credentials/client-0"
    )
    site.join(1)
    site.join(2)
    assert "the run has finished" in old.ends_with(0)
    site.server.ends_with(0)
    run_experiment(Config(clients=3, attack="none", strategy="mean", rounds=5, device="cpu"), Path("local"))
    assert model_gap("run", "local") < 1e-4
