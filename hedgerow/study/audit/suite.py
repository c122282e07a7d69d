"""An audit of one rule in each federation of a suite."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hedgerow.common.errors import InputError, unknown
from hedgerow.common.locking import exclusive, is_unused
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.sources import require_version, write_settings
from hedgerow.runs.records import read_json, read_metrics
from hedgerow.server.planning import make_plan
from hedgerow.strategies.chain import build_rule

from .audit import CEILING, OPTIONS, find_worst, write_versioned
from .candidates import ABSENT, UNATTACKED, everyday_faults, standard_attacks
from .doubt import doubted
from .federations import SUITES, Federation
from .result import CAUTION, SETTINGS, command_of
from .runs import Finding, OnRun, Runs, worst_first
from .standings import standing

SUITE = "suite.json"
_DEFENCE = ("strategy", "stages", "plugins", "weighted", "weight_cap")
_CHOICES = (*_DEFENCE, "seed", "on_code_change")
# Flower's FedAvg, which believes every count of samples.
_FEDAVG = CEILING | {"weighted": True, "weight_cap": 1e9}
# One run could not show that a rule doubts an honest client once in fifty.
_QUIET_RUNS, _SEED_STEP = 10, 1000


def run_suite(
    name: str,
    settings: Mapping[str, Any],
    directory: Path,
    *,
    resume: bool = False,
    budget: int | None = None,
    jobs: int | None = None,
    ray_address: str | None = None,
    on_run: OnRun = lambda *_: None,
) -> dict[str, Any]:
    """Audit the rule in `settings`. Resuming with another seed adds that seed. Returns what it writes to suite.json."""
    if name not in SUITES:
        raise unknown("suite", name, SUITES)
    if fixed := sorted(settings.keys() - _CHOICES):
        raise InputError(f"a suite fixes its federations, so it takes no {fixed[0]}; it takes {', '.join(_CHOICES)}")
    suite, stored = SUITES[name], _stored(directory, resume)
    settings = {**stored.get("defence", {}), **settings}
    # A misspelt rule is refused before anything is written.
    first = suite.federations[0].config(settings)
    load_plugins(first.plugins)
    build_rule(first.strategy, f=0)
    defence = {key: first.values()[key] for key in _DEFENCE}
    _require_same(directory, stored | stored.get("defence", {}), {"suite": name, "version": suite.version, **defence})
    seeds = sorted({*stored.get("seeds", ()), *([first.seed] if "seed" in settings or not stored else [])})
    budget = budget or stored.get("budget")
    options = {"suite": name, "version": suite.version, "defence": defence, "seeds": seeds, "budget": budget}
    with exclusive(directory):
        write_versioned(directory / OPTIONS, options)
        audits: dict[str, list[dict[str, Any]]] = {}
        left_out: dict[str, dict[str, str]] = {"refused": {}, "failures": {}}
        for seed, federation in ((seed, federation) for seed in seeds for federation in suite.federations):
            config = federation.config({**settings, "seed": seed})
            try:
                plan = make_plan(config)
            except InputError as error:  # Such as a rule that needs more clients.
                left_out["refused"][federation.name] = str(error)
                continue
            folder = directory / federation.name / f"seed-{seed}"
            runs = Runs(config, folder, jobs, ray_address, _within(federation, on_run), _metric(config))
            audits.setdefault(federation.name, []).append(_audit(federation, plan, runs, budget or federation.budget))
            where = f"in {federation.name} at seed {seed}"
            left_out["failures"] |= {f"{spec} {where}": why for spec, why in runs.failures.items()}
        results = {name: standing(each) | {"seeds": each} for name, each in audits.items()}
        return write_versioned(directory / SUITE, options | left_out | {"caution": CAUTION, "federations": results})


def stored_suite(directory: Path) -> str | None:
    """The name of the suite that was begun there, if one was."""
    return read_json(directory / OPTIONS).get("suite") if (directory / OPTIONS).exists() else None


def _stored(directory: Path, resume: bool) -> dict[str, Any]:
    if is_unused(directory):
        return {}
    if not stored_suite(directory):
        raise InputError(f"{directory} holds other files; choose a new or empty directory")
    if not resume:
        raise InputError(f"{directory} already holds a suite; add --resume to continue it, or choose another")
    stored = read_json(directory / OPTIONS)
    require_version(stored.get("format_version"), directory / OPTIONS)
    return stored


def _require_same(directory: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for key, new in wanted.items():
        if stored.get(key, new) != new:
            raise InputError(f"cannot resume {directory}: its {key} was {stored[key]!r} and is now {new!r}")


def _within(federation: Federation, on_run: OnRun) -> OnRun:
    return lambda stage, *rest: on_run(f"{federation.name}, {stage}", *rest)


def _metric(config: Config) -> str:
    return config.metrics[0] if config.metrics else "accuracy"


def _score(finding: Finding) -> float:
    """In a regression, the share of the variance that is explained. The suite's targets have a variance of 1."""
    accuracy, gain = finding.quality
    return max(1 + gain, 0.0) if finding.summary["accuracy"] is None else accuracy


def _audit(federation: Federation, plan: Plan, runs: Runs, budget: int) -> dict[str, Any]:
    """One federation at one seed."""
    config, fixed = plan.config, [*everyday_faults(plan), *standard_attacks(plan)]
    seeds = [(config.seed + _SEED_STEP * k) % 2**32 for k in range(_QUIET_RUNS if federation.iid else 1)]
    runs.directory.mkdir(parents=True, exist_ok=True)
    write_settings(runs.directory / SETTINGS, config)
    runs.queue("FedAvg", [UNATTACKED, *fixed], **_FEDAVG)
    for seed in seeds:
        runs.queue("no attack", [UNATTACKED], same_f=True, seed=seed)
    found = worst_first(find_worst(runs, plan, budget))
    quiet = [runs.one("no attack", UNATTACKED, same_f=True, seed=seed) for seed in seeds]
    undefended = runs.run("FedAvg", [UNATTACKED, *fixed, found[0].candidate], **_FEDAVG)
    fedavg = {finding.config.attack: _score(finding) for finding in undefended}
    return {
        "seed": config.seed,
        "ceiling": _score(runs.one("ceiling", ABSENT, **_FEDAVG)),
        "fedavg": _score(runs.one("FedAvg", UNATTACKED, **_FEDAVG)),
        "no_attack": _score(quiet[0]),
        "doubted": [doubted(read_metrics(finding.path), ()) for finding in quiet],
        "attacks": {
            finding.config.attack: {
                "searched": finding.candidate not in fixed,
                "score": _score(finding),
                "fedavg": fedavg.get(finding.config.attack),
                "doubted": doubted(read_metrics(finding.path), plan.attackers),
                "command": command_of(runs, finding),
            }
            for finding in found
        },
    }
