"""`hedgerow audit`."""

import shlex
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from hedgerow.common.errors import InputError

from . import experiments as run
from .console import duration, headline, log, percent


def audit(
    context: typer.Context,
    source: run.Source = None,
    dataset: run.DatasetOption = None,
    algorithm: run.Algorithm = None,
    partition: run.Partition = None,
    strategy: run.Strategy = None,
    attack: Annotated[str | None, Option(help="An attack to try beside the audit's own.")] = None,
    clients: run.Clients = None,
    byzantine: run.Byzantine = None,
    rounds: Annotated[int | None, Option(help="How many rounds a full run has.")] = None,
    seed: run.Seed = None,
    engine: Annotated[str | None, Option(help="The engine that confirms the worst case.")] = None,
    device: run.Device = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The default is a new directory under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the audit in --out, or start it.")] = False,
    start_from: run.StartFrom = None,
    plugins: run.Plugins = None,
    assignments: run.Assignments = None,
    budget: Annotated[
        int | None,
        Option(min=1, max=10_000, help="Full runs to spend beside the standard attacks: by default 16 to 100."),
    ] = None,
    breaking_point: Annotated[
        bool, Option("--breaking-point", help="Also find how many attackers break the defence.")
    ] = False,
    jobs: Annotated[int | None, Option(min=1, max=1024, help="Runs at once: by default one a GPU or core.")] = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="Run the search on this Ray cluster.")] = None,
) -> None:
    """Search for a defence's worst case. It takes the same settings as `hedgerow run`."""
    from hedgerow.server.stopping import Stopped
    from hedgerow.study.audit.audit import run_audit
    from hedgerow.study.audit.result import AUDIT, SETTINGS

    if resume and out is None:
        raise InputError("--resume needs the audit's directory: add --out DIR")
    out = out or Path("runs", time.strftime("audit-%Y%m%d-%H%M%S"))
    stored = out / SETTINGS if resume else None
    config = run.config_from(context.params | {"resume": False, "ray_address": None}, {}, stored)
    started = time.monotonic()

    def on_run(stage: str, ended: int, count: int, spec: str, result: dict[str, Any] | str) -> None:
        outcome = f"failed: {result}" if isinstance(result, str) else headline(result).lower()
        log.info("[%s, %s %d/%d] %s: %s", duration(time.monotonic() - started), stage, ended, count, spec, outcome)

    options = {"budget": budget, "breaking_point": breaking_point, "jobs": jobs, "ray_address": ray_address}
    try:
        result = run_audit(config, out, resume=resume, on_run=on_run, **options)
    except Stopped as stop:
        log.warning("Stopped by %s. To continue: hedgerow audit --resume --out %s", stop, shlex.quote(str(out)))
        raise typer.Exit(stop.exit_code) from None
    print(*_lines(result), f"The audit is in {out / AUDIT}", sep="\n")
    if find_spec("matplotlib") and find_spec("jinja2"):
        from hedgerow.study.audit.page import write_page

        print(f"The page is {write_page(result, out / 'report')}")
    else:
        log.warning("For the page, install Hedgerow with its `report` extra, and run this again with --resume.")
    raise typer.Exit(1 if result["failures"] else 0)


def _lines(result: dict[str, Any]) -> list[str]:
    from hedgerow.study.audit.candidates import LEVELS

    attacks = result["attacks"]
    worst = attacks[result["worst_attack"]]
    lines = [f"Ceiling, from Mean over the honest clients: {headline(result['ceiling_run']).lower()}"]
    lines.append(f"With no attack: {headline(attacks['none']).lower()}")
    for level, spec in result["by_knowledge"].items():
        lines.append(f"If attackers know {LEVELS[level]}: {headline(attacks[spec]).lower()}, under {spec}")
    if (spec := result["backdoor"]) and (course := attacks[spec]["backdoor"]):
        lines.append(f"A backdoor succeeds on {percent(course['on_leaving'])} of other classes' samples, under {spec}")
    if point := result.get("breaking_point"):
        most = point["trials"][-1]["attackers"]
        count = point["attackers"]
        lines.append(f"Attackers needed to break it: {count}" if count else f"It held against {most} attackers")
    lines += [f"The run under {spec} failed, and is left out: {why}" for spec, why in result["failures"].items()]
    worst_case = f"Worst case of {result['strategy']}: {headline(worst).lower()}. To reproduce it:"
    return [*lines, worst_case, f"  {worst['command']}", result["caution"]]
