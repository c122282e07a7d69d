"""What the reader of a report must know before trusting it: failed runs, and results of different code."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from hedgerow.runs.provenance import changes
from hedgerow.study.sweep.changes import CodeInUse
from hedgerow.study.sweep.grid import Sweep

from .results import FAILED, Result
from .tables import Table


def failures(sweep: Sweep, results: Sequence[Result]) -> Table:
    failed = [(run.path.name, run.state.removeprefix(FAILED)) for run in results if run.state.startswith(FAILED)]
    return Table(["run", "cause"], [list(row) for row in (*failed, *sweep.invalid)])


def code_table(results: Sequence[Result]) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    for result in results:
        versions = {("Hedgerow", stage.hedgerow) for stage in result.stages}
        counts.update(versions | {part for stage in result.stages for part in (stage.code or {}).items()})
    return Table(["code", "version or SHA-256", "runs"], [[*part, count] for part, count in sorted(counts.items())])


def cautions(sweep: Sweep, results: Sequence[Result]) -> list[str]:
    notes = [f"{name} failed: {cause}" for name, cause in failures(sweep, results).rows]
    if len(notes) > 5:
        notes[5:] = [f"{len(notes) - 5} more failed; the table of failures has them all."]
    in_use, mixed = CodeInUse(), set()
    for result in results:
        mixed.update(part for before, after in pairwise(result.stages) for part in changes(before.code, after.code))
        for stage in result.stages:
            mixed.update(in_use.conflicts(result.config, stage.code))
            in_use.add(result.config, stage.code)
    if mixed:
        notes.append(f"These results mix different code: {', '.join(sorted(mixed))} changed while they were made.")
    if changed := {getattr(result.config, setting) for result in results for setting in result.versions}:
        notes.append(f"{', '.join(sorted(changed))} changed between runs, so each version has tables of its own.")
    if len(versions := {stage.hedgerow for result in results for stage in result.stages}) > 1:
        notes.append(f"These results come from more than one Hedgerow: {', '.join(sorted(versions))}.")
    return notes
