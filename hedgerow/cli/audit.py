"""`hedgerow audit`."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from . import experiments as run
from .console import duration, headline, log, percent, require_server_python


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
    suite: Annotated[
        str | None, Option(help="Audit the rule in a fixed set of small federations instead: everyday.")
    ] = None,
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
    require_server_python()
    from hedgerow.server.stopping import Stopped
    from hedgerow.study.audit.result import AUDIT
    from hedgerow.study.audit.suite import SUITE
    from hedgerow.study.auditing import audit_directory, conduct_audit

    out, given = audit_directory(out, resume), run.chosen_settings(context.params | {"ray_address": None})
    started = time.monotonic()

    def on_run(stage: str, ended: int, count: int, spec: str, result: dict[str, Any] | str) -> None:
        outcome = f"failed: {result}" if isinstance(result, str) else headline(result).lower()
        log.info("[%s, %s %d/%d] %s: %s", duration(time.monotonic() - started), stage, ended, count, spec, outcome)

    options = {"budget": budget, "jobs": jobs, "ray_address": ray_address, "on_run": on_run}
    try:
        done = conduct_audit(source, given, out, suite=suite, resume=resume, breaking_point=breaking_point, **options)
    except Stopped as stop:
        log.warning("Stopped by %s. To continue: hedgerow audit --resume --out %s", stop, shlex.quote(str(out)))
        raise typer.Exit(stop.exit_code) from None
    lines, stored = (_suite_lines(done.result), SUITE) if "suite" in done.result else (_lines(done.result), AUDIT)
    print(*lines, f"The audit is in {out / stored}", sep="\n")
    if done.page:
        print(f"The page is {done.page}")
    else:
        log.warning("For the page, install Hedgerow with its `report` extra, and run this again with --resume.")
    raise typer.Exit(1 if done.result["failures"] else 0)


def _suite_lines(result: dict[str, Any]) -> list[str]:
    from hedgerow.study.audit.standings import omissions, tables_of, title_of

    tables = [f"{caption}\n{table.as_text()}\n" for caption, table in tables_of(result["federations"]).items()]
    return [f"{title_of(result)}\n", *tables, *omissions(result), result["caution"]]


def _repair_line(spec: str, repair: dict[str, Any]) -> str:
    if "refused" in repair:
        return f"No repair could be tried under {spec}: {repair['refused']}"
    success, accuracy = (
        f"from {percent(repair['before'][key])} to {percent(repair['after'][key])}" for key in ("success", "accuracy")
    )
    shown = f" shown {repair['inputs_shown']} wrong inputs" * bool(repair["inputs_shown"])
    return f"Under {spec}, a repair{shown} takes the backdoor's success {success}, and accuracy {accuracy}"


def _lines(result: dict[str, Any]) -> list[str]:
    from hedgerow.study.audit.candidates import LEVELS
    from hedgerow.study.audit.result import defence_of

    attacks = result["attacks"]
    worst = attacks[result["worst_attack"]]
    lines = [f"Ceiling, from Mean over the honest clients: {headline(result['ceiling_run']).lower()}"]
    lines.append(f"With no attack: {headline(attacks['none']).lower()}")
    for level, spec in result["by_knowledge"].items():
        lines.append(f"If attackers know {LEVELS[level]}: {headline(attacks[spec]).lower()}, under {spec}")
    if (spec := result["backdoor"]) and (course := attacks[spec]["backdoor"]):
        lines.append(f"A backdoor succeeds on {percent(course['on_leaving'])} of its test inputs, under {spec}")
    lines += [_repair_line(spec, own) for spec, own in result["repairs"].items()]
    if point := result.get("breaking_point"):
        most = point["trials"][-1]["attackers"]
        count = point["attackers"]
        lines.append(f"Attackers needed to break it: {count}" if count else f"It held against {most} attackers")
    lines += [f"The run under {spec} failed, and is left out: {why}" for spec, why in result["failures"].items()]
    worst_case = f"Worst case of {defence_of(result)}: {headline(worst).lower()}. To reproduce it:"
    return [*lines, worst_case, f"  {worst['command']}", result["caution"]]
