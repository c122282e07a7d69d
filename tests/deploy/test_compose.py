"""docker-compose.yml itself, under the Compose tool."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import BIN, ROOT, model_gap, records, summary
from containers import started_containers

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config

containers = pytest.fixture(started_containers, name="containers")


class Compose:
    def __init__(self, containers):
        self.tool = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        self.containers, self.variables = containers, {}
        mounts = [*containers.mounts, f"{ROOT}/deploy/compose.sh:/opt/hedgerow/compose.sh:ro"]
        image = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": "/tmp", "USER": "test", "HEDGEROW_DATA": "/data"}
        service = {"volumes": mounts, "environment": image, "tmpfs": ["/tmp"]} if containers.mounts else {}
        services = {name: service for name in ("setup", "server", "client")}
        Path("mounts.yml").write_text(json.dumps({"services": services, "networks": {"default": {"internal": True}}}))

    def __call__(self, line, *more, files=()):
        files = [f"--file={name}" for name in (ROOT / "docker-compose.yml", "mounts.yml", *files)]
        own = {"IMAGE": self.containers.image, "RESULTS": Path("results").resolve(), **self.variables}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HEDGEROW_")}
        environment |= {f"HEDGEROW_{name}": str(value) for name, value in own.items()}
        command = [*self.tool, *files, "--project-name", self.containers.name, *line.split(), *more]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)

    def run(self, **variables):
        self.variables = variables
        ended = self("up --no-build")
        (run,) = Path("results").iterdir()
        assert (run / "summary.json").exists(), ended.stdout + ended.stderr
        return run


@pytest.fixture
def compose(containers):
    tool = Compose(containers)
    if tool("version").returncode:
        pytest.skip("needs Docker Compose")
    yield tool
    tool("down --volumes --timeout 1")


def test_twenty_clients_on_a_cpu_by_default_and_cuda_with_the_gpu_file(compose):
    plain, gpu = (
        yaml.safe_load(compose("config", files=files).stdout)["services"]
        for files in ([], [ROOT / "docker-compose.gpu.yml"])
    )
    assert int(plain["client"]["deploy"]["replicas"]) == int(gpu["client"]["deploy"]["replicas"]) == 20
    assert [services["setup"]["build"]["args"]["TORCH"] for services in (plain, gpu)] == ["cpu", "torch"]
    assert gpu["client"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.slow
def test_four_clients_match_a_simulation_and_each_opens_only_its_own_credential(compose):
    run = compose.run(CLIENTS=4, ROUNDS=10, STRATEGY="median")
    run_experiment(Config(clients=4, byzantine=1, strategy="median", rounds=10, device="cpu"), Path("local"))
    assert model_gap(run, "local") < 1e-5 and all(line["attacker_ids"] == [0] for line in records(run))

    peek = "for id in 0 1 2 3; do cat /credentials/client-$id/credential.json >/dev/null && echo opened $id; done"
    as_client_2 = "run --rm --no-deps -T --entrypoint setpriv client --reuid 1000 --regid 1000 --groups 20002 sh -c"
    assert compose(as_client_2, peek).stdout.split() == ["opened", "2"]


@pytest.mark.slow
def test_sites_with_their_own_tables_and_model(compose, hedgerow):
    Path("sites").mkdir(), Path("code").mkdir()
    subprocess.run([sys.executable, ROOT / "examples/sites/make_tables.py"], check=True)
    for number, name in enumerate(["clinic-0", "clinic-1", "clinic-2", "the south clinic"]):
        Path(f"clinic-{number}.csv").rename(f"sites/{name}.csv")
    hedgerow("schema sites/clinic-1.csv:label=outlook --out schema.json")
    shutil.copyfile("schema.json", "sites/schema.json")
    features = sum(len(each.get("categories", "1")) for each in json.loads(Path("schema.json").read_text())["columns"])
    Path("code/network.py").write_text(f"from torch import nn\ndef make():\n    return nn.Linear({features}, 2)\n")

    compose.variables = own = {"SITES": Path("sites").resolve(), "CODE": Path("code").resolve(), "ROUNDS": 20}
    refused = compose("run --rm -T setup")
    assert refused.returncode == 2 and "set HEDGEROW_CLIENTS=4" in refused.stdout + refused.stderr

    run = compose.run(CLIENTS=4, MODEL="network:make", **own)
    assert summary(run)["accuracy"] > 0.65 and len(summary(run)["site_scores"]) == 4
    assert 'model = "network:make"' in (run / "config.toml").read_text()
    assert not any(line.get("attackers") for line in records(run))


@pytest.mark.parametrize(
    ("preset", "dataset", "fetched"),
    [
        ("", "", "digits"),
        ("cifar100-resnet18", "", "cifar100"),
        ("fashion-mnist", "", "torchvision:fashionmnist"),
        ("fashion-mnist", "mnist", "mnist"),
    ],
)
def test_setup_fetches_the_data_set_that_the_server_will_use(preset, dataset, fetched):
    # Stand-ins for what needs root or the volumes. The one that would fetch the data ends the script.
    stand_ins = "".join(f"{name}() {{ :; }}; " for name in ("hedgerow", "chown", "chmod", "ls"))
    settings = {"PRESET": preset, "DATASET": dataset, "OWNER": "1000", "CLIENTS": "1", "PATH": f"{BIN}:/usr/bin:/bin"}
    settings |= dict.fromkeys(["SITES", "ATTACK", "BYZANTINE"], "")
    command = ["sh", "-c", stand_ins + 'setpriv() { echo "$@"; exit; }; . "$0"', ROOT / "deploy/compose.sh", "setup"]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert output.lower().replace("name=", "").endswith(f"hedgerow data {fetched}\n")
