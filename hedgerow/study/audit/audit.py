"""An audit from start to finish."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hedgerow.attacks.attack import NO_ATTACK
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.files import write_atomically
from hedgerow.common.locking import exclusive, is_unused
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.sources import FORMAT_VERSION, read_stored, require_version, write_settings
from hedgerow.runs.records import read_json, read_metrics
from hedgerow.server.planning import make_plan
from hedgerow.study.report.backdoors import course_of

from .candidates import (
    ABSENT,
    UNATTACKED,
    Candidate,
    backdoors,
    everyday_faults,
    framing_attacks,
    late_attacks,
    leaving_early,
    named,
    quick_attacks,
    slow_attacks,
    standard_attacks,
)
from .halving import default_budget, search
from .result import AUDIT, SETTINGS, describe
from .runs import Finding, OnRun, Runs, worst_first
from .timing import search_timing

OPTIONS = "options.json"
CEILING: dict[str, Any] = {"strategy": "mean", "stages": "", "f": None, "quorum": 1}
_BREAKING_ATTACKS = 3
# A defence is broken when it falls this far below the ceiling; or, with no accuracy, when its loss is this many times.
_BROKEN_GAP, _BROKEN_RATIO = 0.1, 2


def run_audit(
    config: Config,
    directory: Path,
    *,
    resume: bool = False,
    budget: int | None = None,
    breaking_point: bool = False,
    jobs: int | None = None,
    ray_address: str | None = None,
    on_run: OnRun = lambda *_: None,
) -> dict[str, Any]:
    """Search for the worst case of the defence in `config`. Returns what it writes to audit.json."""
    plan = _plan(config)
    if not is_unused(directory) and not (directory / SETTINGS).exists():
        raise InputError(f"{directory} holds other files; choose a new or empty directory")
    with exclusive(directory):
        stored = _begin(config, directory, resume)
        budget = int(budget or stored.get("budget") or default_budget(plan))
        breaking_point = breaking_point or stored.get("breaking_point", False)
        write_versioned(directory / OPTIONS, {"budget": budget, "breaking_point": breaking_point})
        runs = Runs(config, directory, jobs, ray_address, on_run)
        earlier = runs.finished_earlier()
        standard, triggered = [*standard_attacks(plan), *everyday_faults(plan)], backdoors(plan)
        as_set = [] if config.attack == NO_ATTACK else [named(config.attack)]
        runs.queue("ceiling", [ABSENT], **CEILING)
        runs.queue("no attack", [UNATTACKED], same_f=True)
        runs.queue("as set", as_set)
        runs.queue("backdoors", triggered)
        found = find_worst(runs, plan, budget)
        ceiling = runs.one("ceiling", ABSENT, **CEILING)
        unattacked = runs.one("no attack", UNATTACKED, same_f=True)
        planted = _by_success(runs.run("backdoors", triggered))
        found += planted + runs.run("backdoors", [leaving_early(plan, best.candidate) for best in planted[:1]])
        tried = {finding.config.attack for finding in found}
        found += runs.run(
            "as set", [other for other in dict.fromkeys([*as_set, *earlier]) if other.attack not in tried]
        )
        if unattacked.quality < worst_first(found)[0].quality:
            # The attackers' best plan is never to start. `--attack none` would not say so, as it also sets f to 0.
            found += runs.run("full length", [Candidate(f"absent:from={config.rounds + 1}", "own")])
        findings = [*_confirmed(runs, found), unattacked]
        result = describe(runs, ceiling, findings, _by_success(findings))
        result |= {"budget": budget, "standard": [candidate.attack for candidate in (*standard, *triggered)]}
        if breaking_point:
            result["breaking_point"] = _breaking_point(runs, plan, worst_first(found)[:_BREAKING_ATTACKS])
        result |= {"repairs": _repairs(found, directory, on_run), "failures": runs.failures}
        return write_versioned(directory / AUDIT, result)


def find_worst(runs: Runs, plan: Plan, budget: int) -> list[Finding]:
    """Each attack that ran at full length."""
    certain = [*standard_attacks(plan), *everyday_faults(plan), *framing_attacks(plan), *late_attacks(plan)]
    if not (found := search(runs, plan, certain, slow_attacks(plan), quick_attacks(plan), budget)):
        raise HedgerowError(f"no attack could be run: {next(iter(runs.failures.values()))}")
    tried = {finding.config.attack for finding in found}
    timed = {finding.config.attack: finding for finding in search_timing(runs, plan, found)}
    return found + [finding for spec, finding in timed.items() if spec not in tried]


def _plan(config: Config) -> Plan:
    if not config.byzantine:
        raise InputError("an audit needs attackers; give their number with --byzantine")
    # With no attack named, the checks must still count the attackers.
    return make_plan(config.model_copy(update={"attack": ABSENT.attack}) if config.attack == NO_ATTACK else config)


def _begin(config: Config, directory: Path, resume: bool) -> dict[str, Any]:
    """Returns the options of the audit that is being resumed."""
    if (directory / SETTINGS).exists():
        if not resume:
            raise InputError(f"{directory} already holds an audit; add --resume to continue it, or choose another")
        if differences := Config.of(read_stored(directory / SETTINGS)).differences(config):
            raise InputError(f"cannot resume {directory} with other settings: {'; '.join(differences)}")
    stored = read_json(directory / OPTIONS) if (directory / OPTIONS).exists() else {}
    require_version(stored.get("format_version", FORMAT_VERSION), directory / OPTIONS)
    write_settings(directory / SETTINGS, config)
    return stored


def write_versioned(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format_version": FORMAT_VERSION} | content
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
    return content


def _by_success(findings: Sequence[Finding]) -> list[Finding]:
    """Those that measured a backdoor, the most successful first."""
    courses = [(course, finding) for finding in findings if (course := course_of(read_metrics(finding.path)))]
    return [finding for _, finding in sorted(courses, key=lambda pair: (-pair[0].on_leaving, -pair[0].final))]


def _repairs(findings: Sequence[Finding], directory: Path, on_run: OnRun) -> dict[str, Any]:
    from .repairs import repairs

    return repairs(findings, directory, on_run)


def _confirmed(runs: Runs, findings: Sequence[Finding]) -> list[Finding]:
    """The worst first. That one ran as the user would run it, so no run that is listed is below it."""
    ranked = worst_first(findings)
    while not ranked[0].confirmed:
        ranked = worst_first([runs.confirm(ranked[0]), *ranked[1:]])
    return ranked


def _breaking_point(runs: Runs, plan: Plan, worst: Sequence[Finding]) -> dict[str, Any]:
    """Bisects for the fewest attackers that break the defence, up to half of the clients. Its f stays as it is."""
    holds, breaks, trials = 0, (most := max(plan.config.clients // 2, 1)) + 1, []
    while breaks - holds > 1:
        count = (holds + breaks) // 2
        stage, changes = f"{count} attackers", {"byzantine": count, "f": plan.rule.f}
        attacks = [finding.candidate for finding in worst]
        runs.queue(stage, attacks, **changes)
        ceiling = runs.one("ceiling", ABSENT, **CEILING, byzantine=count)
        found = runs.run(stage, attacks, **changes)
        if not any(_is_broken(finding, ceiling) for finding in found):
            changed = replace(plan, config=plan.config.model_copy(update=changes))
            found += runs.run(stage, [*standard_attacks(changed), *everyday_faults(changed)], **changes)
        if not found:
            raise HedgerowError(f"no attack could be run with {count} attackers: {[*runs.failures.values()][-1]}")
        broken = _is_broken(lowest := worst_first(found)[0], ceiling)
        holds, breaks = (holds, count) if broken else (count, breaks)
        key = "loss" if ceiling.summary["accuracy"] is None else "accuracy"
        scores = {"ceiling": ceiling.summary[key], "worst": lowest.summary[key], "attack": lowest.config.attack}
        trials.append({"attackers": count, **scores, "broken": broken})
    trials.sort(key=lambda trial: trial["attackers"])
    return {"attackers": breaks if breaks <= most else None, "f": plan.rule.f, "trials": trials}


def _is_broken(finding: Finding, ceiling: Finding) -> bool:
    (accuracy, gain), (best, best_gain) = finding.quality, ceiling.quality
    return gain < _BROKEN_RATIO * best_gain if ceiling.summary["accuracy"] is None else accuracy < best - _BROKEN_GAP
