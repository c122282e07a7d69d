"""`hedgerow sweep` and `hedgerow report`."""

import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .console import duration, headline, log, require_extra, require_server_python
from .experiments import Plugins


def sweep(
    source: Annotated[str, Argument(metavar="FILE.toml | PRESET", help="The grid; see `hedgerow list`.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The default is runs/NAME. A sweep there resumes.")] = None,
    only: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Keep matching cells; may be repeated.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting. A list, as in seed=[0,1], is an axis."),
    ] = None,
    plugins: Plugins = None,
    jobs: Annotated[int | None, Option(min=1, help="Cells at once. The default is one for each GPU or core.")] = None,
    together: Annotated[
        int | None,
        Option(min=1, max=1024, help="Cells that one job trains as a batch. The default is 64 on a GPU, and else 1."),
    ] = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="Run the cells on this Ray cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the cells and estimate their cost.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Run part I of N, from 1. The parts share one --out.")] = "1/1",
) -> None:
    """Run a grid of experiments."""
    from hedgerow.experiment.sources import parse_assignments
    from hedgerow.study.sweep.grid import read_sweep
    from hedgerow.study.sweep.manifest import history_of
    from hedgerow.study.sweep.shards import WHOLE, Shard

    require_server_python()
    directory = out or Path("runs", Path(source).stem)
    overrides = parse_assignments(assignments or []) | ({"plugins": plugins} if plugins else {})
    grid = replace(read_sweep(source, overrides, only or [], history_of(directory)), shard=Shard.parse(shard))

    from hedgerow.server.stopping import Stopped
    from hedgerow.study.sweep.estimate import estimate
    from hedgerow.study.sweep.manifest import CANNOT_HOLD, last_line
    from hedgerow.study.sweep.running import default_jobs, run_sweep, still_to_run, summary_of
    from hedgerow.study.sweep.workers import default_together

    cells, waiting = grid.own_cells, still_to_run(grid, directory)
    jobs = max(min(jobs or default_jobs(grid), len(waiting)), 1)
    part = f" of the {len(grid.cells)}" * (grid.shard != WHOLE)
    print(f"{len(cells)}{part} cells, {len(waiting)} still to run, in {directory}", flush=True)
    for cell in grid.invalid:
        log.warning("The cell with %s cannot run: %s", *cell)
    if dry_run:
        total, training = (duration(seconds / jobs) for seconds in estimate(waiting.values()))
        print(f"The sweep takes about {total} here, {jobs} at a time. Training takes about {training} of that.")
        if (together or default_together(waiting)) > 1:
            print("That is for cells that run alone; those that train together take less.")
        return
    started, ended = time.monotonic(), []

    def on_cell(name: str, failure: str | None) -> None:
        ended.append(name)
        summary = summary_of(directory, name)
        reason = failure if str(failure).startswith(CANNOT_HOLD) else f"failed: {last_line(failure or '')}"
        result = _headline(summary, bool(grid.tune)) + " (diverged)" * summary["diverged"] if summary else reason
        left = (time.monotonic() - started) / max(len(ended), jobs) * (len(waiting) - len(ended))
        log.info("[%d/%d, about %s left] %s: %s", len(ended), len(waiting), duration(left), name, result)

    try:
        failures = run_sweep(grid, directory, jobs, on_cell, ray_address, together, is_command=True)
    except Stopped as stop:
        log.warning("Stopped by %s. The same command continues the sweep.", stop)
        raise typer.Exit(stop.exit_code) from None
    if grid.shard == WHOLE and (grid.tune or "ranking" in grid.figures):
        _print_standings(directory)
    impossible = sum(reason.startswith(CANNOT_HOLD) for reason in failures.values())
    failed = len(failures) - impossible + len(grid.invalid)
    counts = f"{len(cells) - len(failures)} finished, {failed} failed"
    print(counts + f", {impossible} where the rule {CANNOT_HOLD}" * bool(impossible) + ".")
    print(f"For tables and figures: hedgerow report {shlex.quote(str(directory))}")
    raise typer.Exit(1 if failed else 0)


def _headline(summary: dict[str, Any], tuned: bool) -> str:
    """A candidate's test score is not to be seen before the choice is made."""
    if tuned:
        return "validation " + headline({key: summary[f"validation_{key}"] for key in ("accuracy", "loss")}).lower()
    return headline(summary).lower()


def _print_standings(directory: Path) -> None:
    from hedgerow.study.report.grouping import blocks
    from hedgerow.study.report.results import Names, read_results
    from hedgerow.study.report.scoreboard import ranking
    from hedgerow.study.report.tuning import Tuning

    grid, results = read_results(directory, curves=False)
    tuning, name = Tuning(grid, results), Names(grid.labels)
    for label, block in blocks(tuning.reported, ["strategy", "attack"]).items():
        print(f"\n{label}")
        if block[0].tuned:
            print(f"{tuning.choices_behind(block, name).as_text()}\n\nTest accuracy of the choices, in percent:")
        print(f"{ranking(block, name).as_text()}\n")
    for caution in tuning.cautions():
        log.warning("%s", caution)


def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run or a sweep, finished or not.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The default is DIR/report.")] = None,
) -> None:
    """Write one HTML page, with its figures and tables as separate files too."""
    require_extra("report", "matplotlib", "jinja2")

    from hedgerow.study.report.writing import write_report

    page = write_report(directory, out or directory / "report")
    print(f"The report is {page}")
    if (paper := page.with_name("paper")).joinpath("paper.tex").exists():
        print(f"LaTeX tables and vector figures are in {paper}; run `pdflatex paper.tex` there to see them all.")
