"""Starting a run on the engine that its settings name."""

from pathlib import Path
from typing import Any, NamedTuple

from hedgerow.experiment.config import Config
from hedgerow.server.loop import OnRound, RoundLoop, round_loop

from .local import LocalFederation


class Run(NamedTuple):
    directory: Path
    summary: dict[str, Any]


def run_experiment(
    config: Config, out: Path | None = None, *, resume: bool = False, on_round: OnRound = lambda record: None
) -> Run:
    """Train, with clients that are started here. `on_round` receives each line of the record."""
    with round_loop(config, out, resume, on_round) as loop:
        return Run(loop.directory.path, loop.directory.summary or _train(loop))


def _train(loop: RoundLoop) -> dict[str, Any]:
    if loop.plan.config.engine != "local":
        # Download once, and refuse an impossible partition, before any client starts.
        with loop.signals.welcome():
            loop.plan.training_data()
    # A networked engine is imported only when it is used.
    if loop.plan.config.engine == "grpc":
        from .grpc.processes import run_on_processes

        return run_on_processes(loop)
    if loop.plan.config.engine == "ray":
        from .ray import run_on_ray

        return run_on_ray(loop)
    with loop.signals.welcome():
        federation = LocalFederation(loop.plan)
    return loop.run(federation)
