"""Federations in containers, through the `docker` package."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import docker
import pytest
import yaml
from commands import BIN, ROOT, model_gap, records, rounds_done, until

from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config


class Containers:
    """Runs $HEDGEROW_TEST_IMAGE or, so that nothing need be pulled or built, this Python mounted in an empty image."""

    def __init__(self, engine):
        self.engine, self.started = engine, []
        self.name = f"hedgerow-test-{uuid.uuid4().hex[:8]}"
        self.network = engine.networks.create(self.name, internal=True)
        self.image, self.entrypoint, self.mounts = os.environ.get("HEDGEROW_TEST_IMAGE"), "hedgerow", []
        if not self.image:
            engine.api.import_image_from_data(bytes(10240), repository=self.name)
            folders = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT)}
            self.mounts = [f"{folder}:{folder}:ro" for folder in folders if Path(folder).exists()]
            self.image, self.entrypoint = self.name, str(BIN / "hedgerow")

    def start(self, holder, command, *mounts):
        container = self.engine.containers.run(
            self.image,
            f"{command} --device cpu",
            entrypoint=self.entrypoint,
            name=f"{self.name}-{holder}",
            network=self.name,
            user=os.getuid(),
            environment={"HOME": "/tmp", "USER": "test"},
            tmpfs={"/tmp": ""},
            volumes=[*self.mounts, f"{Path.cwd()}/credentials/{holder}:/credential:ro", *mounts],
            detach=True,
        )
        self.started.append(container)
        return container

    def federation(self, clients, options):
        enroll(Path("credentials"), clients)
        Path("run").mkdir()
        serve = f"server --address 0.0.0.0:9092 --credentials /credential --out /run-folder --resume {options}"
        join = f"client --server {self.name}-server --credential /credential --threads 1 --attack alie --byzantine 1"
        server = self.start("server", f"{serve} --attack alie --byzantine 1", f"{Path.cwd()}/run:/run-folder")
        return server, [self.start(f"client-{client}", join) for client in range(clients)]

    def remove(self):
        for container in self.started:
            container.remove(force=True)
        self.network.remove()
        if self.image == self.name:
            self.engine.images.remove(self.name)


@pytest.fixture
def containers():
    try:
        engine = docker.from_env()
        engine.ping()
    except docker.errors.DockerException as error:
        pytest.skip(f"no Docker engine: {error}")
    if sys.platform != "linux":
        pytest.skip("mounts this machine's Python and folders, which needs Linux")
    started = Containers(engine)
    yield started
    started.remove()


def assert_exit_zero(*containers):
    for container in containers:
        assert container.wait(timeout=400)["StatusCode"] == 0, container.logs().decode()


@pytest.mark.slow
def test_a_small_federation_matches_local(containers):
    server, clients = containers.federation(3, "--strategy median --rounds 20")
    assert_exit_zero(server, *clients)
    config = Config(clients=3, byzantine=1, attack="alie", strategy="median", rounds=20, device="cpu")
    run_experiment(config, Path("local"))
    assert model_gap("run", "local") < 1e-5


@pytest.mark.slow
def test_one_run_survives_kills_a_pause_a_partition_and_a_restart(containers):
    options = "--strategy median --rounds 3000 --set quorum=3 --set round_timeout=20 --set join_timeout=60"
    server, clients = containers.federation(9, f"{options} --set checkpoint_seconds=1")

    def absent_now(*expected):
        until(lambda: (lines := records("run")) and set(lines[-1]["dropped"]) == set(map(str, expected)), 300)

    absent_now()
    for client in (1, 2, 3):
        clients[client].kill()
    clients[4].pause()
    containers.network.disconnect(clients[5])
    absent_now(1, 2, 3, 4, 5)
    server.restart()
    stopped_at = rounds_done("run")
    until(lambda: rounds_done("run") > stopped_at, 300)
    clients[4].unpause()
    containers.network.connect(clients[5])
    absent_now(1, 2, 3)
    assert_exit_zero(server, clients[0], *clients[4:])

    lines = records("run")
    assert [line["round"] for line in lines] == list(range(1, 3001)) and stopped_at < 3000
    assert {client for line in lines for client in line["dropped"]} >= set("12345")
    assert set(lines[-1]["dropped"]) == set("123")
    assert json.loads(Path("run/summary.json").read_text())["accuracy"] > 0.85


def test_compose_gives_each_client_its_own_credential_and_a_gpu_on_request():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    clients = [f"client-{client}" for client in range(20)]
    assert list(services) == ["setup", "server", *clients]
    for name in ["server", *clients]:
        assert [volume for volume in services[name]["volumes"] if "credential" in volume] == [f"{name}:/credential:ro"]
        assert f"{name}:/credentials/{name}" in services["setup"]["volumes"]
    assert list(yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]) == clients


@pytest.mark.parametrize(
    ("preset", "dataset", "fetched"),
    [
        ("", "", "digits"),
        ("paper-cifar10-fedsgd", "", "cifar10"),
        ("cifar100-resnet18", "", "cifar100"),
        ("fashion-mnist", "", "torchvision:.*fashionmnist"),
        ("fashion-mnist", "mnist", "mnist"),
    ],
)
def test_compose_fetches_the_data_set_that_the_server_will_use(preset, dataset, fetched):
    # Stand-ins for what needs root or the volumes. The one that would fetch the data ends the script.
    stand_ins = 'hedgerow() { :; }; chown() { :; }; ls() { :; }; setpriv() { echo "$@"; exit; }'
    settings = {"PRESET": preset, "DATASET": dataset, "OWNER": "1000", "PATH": f"{BIN}:{os.environ['PATH']}"}
    command = ["sh", "-c", f'{stand_ins}; . "$0"', ROOT / "deploy/compose.sh", "setup"]
    output = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True).stdout
    assert re.search(f"hedgerow data {fetched}$", output, re.IGNORECASE)
