"""Real containers, through the `docker` package."""

import os
import sys
import uuid
from pathlib import Path

import docker
import pytest
from commands import BIN, ROOT

from hedgerow.engines.grpc.enrolment import enroll


class Containers:
    """Runs $HEDGEROW_TEST_IMAGE or, so that nothing need be pulled or built, this Python mounted in an empty image."""

    def __init__(self, engine):
        self.engine, self.started = engine, []
        self.name = f"hedgerow-test-{uuid.uuid4().hex[:8]}"
        self.network = engine.networks.create(self.name, internal=True)
        self.image, self.entrypoint, self.mounts = os.environ.get("HEDGEROW_TEST_IMAGE"), "hedgerow", []
        if not self.image:
            engine.api.import_image_from_data(bytes(10240), repository=self.name)
            folders = {"/bin", "/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT)}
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


def started_containers():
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
