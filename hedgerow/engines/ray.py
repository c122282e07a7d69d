"""The `ray` engine: Flower's Simulation Runtime."""

import logging
import signal
from concurrent.futures import Future
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from hedgerow.client.app import make_client_app, simulated_role
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.server.app import run_on_grid
from hedgerow.server.loop import RoundLoop

from .ray_session import ray_session


def run_on_ray(loop: RoundLoop) -> dict[str, Any]:
    config = loop.plan.config
    result: Future[dict[str, Any]] = Future()
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        try:
            result.set_result(run_on_grid(loop, grid))
        except BaseException as error:  # Raised again on the main thread.
            result.set_exception(error)

    on_terminate = signal.getsignal(signal.SIGTERM)
    with ray_session(config.ray_address) as ray:
        from flwr.simulation import run_simulation

        # Ray replaces the handler with one that exits at once.
        if signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)
        backend: Any = {"client_resources": _client_resources(config, ray.cluster_resources())}
        flower_log = logging.getLogger("flwr")
        level = flower_log.level
        flower_log.setLevel(logging.ERROR)
        try:
            run_simulation(server_app, make_client_app(partial(simulated_role, config)), config.clients, "ray", backend)
        finally:
            flower_log.setLevel(level)
    return result.result()


def _client_resources(config: Config, cluster: dict[str, float]) -> dict[str, float]:
    gpus = config.client_gpus
    if gpus is None:
        # Four workers to a GPU: each holds a CUDA context of its own.
        gpus = 0.25 if cluster.get("GPU") and config.device != "cpu" else 0.0
    for key, wanted, kind in (("client_cpus", config.client_cpus, "CPU"), ("client_gpus", gpus, "GPU")):
        if wanted > cluster.get(kind, 0):
            raise InputError(f"{key} = {wanted:g}, but Ray has {cluster.get(kind, 0):g} {kind}s")
    return {"num_cpus": config.client_cpus, "num_gpus": gpus}
