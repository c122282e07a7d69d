"""The `grpc` engine: a server and a process for each client on this machine, with throwaway credentials."""

import tempfile
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from hedgerow.algorithms import make_algorithm
from hedgerow.common.errors import HedgerowError
from hedgerow.common.processes import start_child, stop_children
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import RoundLoop
from hedgerow.server.memory import check_memory

from .addresses import Address
from .client_process import run_client
from .enrolment import client_folder, enroll
from .grid import listening


def run_on_processes(loop: RoundLoop) -> dict[str, Any]:
    config = loop.plan.config
    check_memory(loop.plan, make_algorithm(config.algorithm), processes=config.clients)
    children: list[BaseProcess] = []

    def check_children() -> None:
        for client, child in enumerate(children):
            if child.exitcode is not None:
                raise HedgerowError(f"the process of client {client} ended with status {child.exitcode}")

    with tempfile.TemporaryDirectory(prefix="hedgerow-") as folder:
        credentials = Path(folder)
        enroll(credentials, config.clients)
        try:
            with listening(loop, Address("127.0.0.1", 0), credentials / "server") as grid:
                with loop.signals.welcome():
                    for client in range(config.clients):
                        arguments = config, grid.server.address, client_folder(credentials, client)
                        children.append(start_child(run_client, *arguments))
                return loop.run(GridFederation(loop, grid, check_children))
        finally:
            stop_children(children)
