"""`hedgerow run` and `hedgerow server`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc.addresses import DEFAULT_ADDRESS, Address

from .console import RoundProgress, describe, log, require_server_python
from .tables import sites_dataset

if TYPE_CHECKING:
    from hedgerow.engines.launch import Run
    from hedgerow.experiment.config import Config

Source = Annotated[str | None, Argument(metavar="[FILE.toml | PRESET]", help="Settings, which options override.")]
DatasetOption = Annotated[str | None, Option(help="digits (the default), another in `hedgerow list`, or a path.")]
Algorithm = Annotated[
    str | None, Option(help="fedavg (the default), fedsgd, fedprox:mu=0.1 or another in `hedgerow list`.")
]
Partition = Annotated[str | None, Option(help="iid, dirichlet:alpha=0.1, or natural for a data set's own users.")]
Strategy = Annotated[str | None, Option(help="recommended (the default), krum:f=3 or another in `hedgerow list`.")]
Attack = Annotated[
    str | None, Option(help="Such as alie or none. The default is ipm:epsilon=100, or none on your data.")
]
Clients = Annotated[int | None, Option(help="How many clients, attackers included.")]
Byzantine = Annotated[int | None, Option(help="How many of them attack: those with the lowest ids.")]
Rounds = Annotated[int | None, Option(help="How many rounds. With --resume, a larger number adds rounds to a run.")]
Seed = Annotated[int | None, Option(help="Keys all randomness.")]
Device = Annotated[str | None, Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run directory. The default is a new one under runs/.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it if there is none.")]
StartFrom = Annotated[
    str | None, Option(metavar="RUN|FILE", help="Begin with another run's model, or with a safetensors file.")
]
Plugins = Annotated[list[str] | None, Option("--plugin", metavar="FILE.py", help="Your own rules and attacks.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")]


def run(
    context: typer.Context,
    source: Source = None,
    dataset: DatasetOption = None,
    algorithm: Algorithm = None,
    partition: Partition = None,
    strategy: Strategy = None,
    attack: Attack = None,
    clients: Clients = None,
    byzantine: Byzantine = None,
    rounds: Rounds = None,
    seed: Seed = None,
    engine: Annotated[str | None, Option(help="local (the default), grpc or ray.")] = None,
    device: Device = None,
    out: Out = None,
    resume: Resume = False,
    start_from: StartFrom = None,
    plugins: Plugins = None,
    assignments: Assignments = None,
) -> None:
    """Train a federation on this machine.

    With no arguments: 20 clients on digits, five of them attacking, defended by the recommended rule.
    """
    config = _config_from(context.params, defaults={})

    from hedgerow.engines.launch import run_experiment

    _train(config, lambda progress: run_experiment(config, out, resume=resume, on_round=progress))


def server(
    context: typer.Context,
    source: Source = None,
    address: Annotated[str, Option(metavar="HOST:PORT", help="Where to listen.")] = DEFAULT_ADDRESS,
    credentials: Annotated[Path | None, Option(metavar="DIR", help="From `hedgerow enroll`.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Admit anyone who reaches the address, with no TLS.")] = False,
    dataset: DatasetOption = None,
    algorithm: Algorithm = None,
    partition: Partition = None,
    strategy: Strategy = None,
    attack: Annotated[str | None, Option(help="For rehearsals: the attack that the first clients will run.")] = None,
    clients: Clients = None,
    byzantine: Byzantine = None,
    rounds: Rounds = None,
    seed: Seed = None,
    device: Device = None,
    out: Out = None,
    resume: Resume = False,
    start_from: StartFrom = None,
    plugins: Plugins = None,
    assignments: Assignments = None,
    schema: Annotated[
        str | None, Option(metavar="FILE", help="From `hedgerow schema`: train on the clients' own data.")
    ] = None,
    trusted_data: Annotated[
        str | None, Option(metavar="FILE", help="The server's own samples, for validated or fltrust: a file or folder.")
    ] = None,
) -> None:
    """Serve a federation whose clients run `hedgerow client`."""
    from hedgerow.engines.grpc.credentials import read_roster, server_folder
    from hedgerow.runs.flower_config import DEPLOYED_DEFAULTS

    listen = Address.parse(address)
    if not (listen.is_loopback or credentials or insecure):
        raise InputError(
            f"anyone who reaches {listen} could join as any client. Run `hedgerow enroll` and pass --credentials, "
            "or accept that with --insecure"
        )
    folder = credentials and server_folder(credentials)
    enrolled = {"clients": max(read_roster(folder), default=0) + 1} if folder else {}
    if schema and dataset:
        raise InputError("--schema takes the place of --dataset; give one of them")
    sites = {"dataset": sites_dataset(schema)} if schema else {}
    config = _config_from(context.params | {"engine": "grpc"} | sites, DEPLOYED_DEFAULTS | enrolled)

    from hedgerow.engines.grpc.serving import serve

    _train(config, lambda progress: serve(config, out, resume, progress, listen, folder, insecure))


def _config_from(options: dict[str, Any], defaults: dict[str, Any]) -> "Config":
    """The defaults, then a file, a preset or the run to resume, then the options."""
    from hedgerow.runs.records import CONFIG
    from hedgerow.study.settings import config_for

    require_server_python()
    stored = Path(options["out"], CONFIG) if options["resume"] and options["out"] else None
    return config_for(options["source"], chosen_settings(options), stored, defaults)


def chosen_settings(options: dict[str, Any]) -> dict[str, Any]:
    from hedgerow.experiment.config import Config
    from hedgerow.experiment.sources import parse_assignments

    flags = {key: value for key, value in options.items() if key in Config.model_fields and value not in (None, (), [])}
    assigned = parse_assignments(options["assignments"] or [])
    for key in flags.keys() & assigned.keys():
        raise InputError(f"{key} is set twice")
    return flags | assigned


def _train(config: "Config", start: "Callable[[RoundProgress], Run]") -> None:
    from hedgerow.server.stopping import Stopped

    try:
        directory, summary = start(RoundProgress(config.rounds))
    except Stopped as stop:
        log.warning("Stopped by %s. %s", stop, stop.advice)
        raise typer.Exit(stop.exit_code) from None
    print(describe(summary))
    print(f"The run is in {directory}")
    # Only a deployed run's summary has this key. In an experiment, such an end is a result.
    if "defended" in summary and summary["skipped_rounds"] == summary["rounds"]:
        raise HedgerowError("nothing was trained: every round was skipped, and metrics.jsonl says why")
