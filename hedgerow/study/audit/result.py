"""The content of audit.json."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hedgerow.runs.records import read_metrics
from hedgerow.study.report.backdoors import course_of
from hedgerow.study.report.detection import detection_of

from .candidates import LEVELS
from .runs import Finding, Runs

AUDIT, SETTINGS = "audit.json", "settings.toml"
CAUTION = "An audit bounds robustness from above only: an attack that it did not try may do more harm."


def describe(runs: Runs, ceiling: Finding, findings: Sequence[Finding], backdoors: Sequence[Finding]) -> dict[str, Any]:
    """`findings` are those at full length, the worst first, and then the run with no attack."""
    entries = [_entry(runs, finding) for finding in findings]
    worst = next(entry for entry, finding in zip(entries, findings, strict=True) if finding.confirmed)
    levels = [level for level in LEVELS if level != "updates" or runs.config.knowledge == "omniscient"]
    by_attack, full = {entry["attack"]: entry for entry in entries}, runs.config.rounds
    undefended = ["--strategy", "mean", "--set", "quorum=1", *(("--set", "stages=none") if runs.config.stages else ())]
    return {
        "strategy": runs.config.strategy,
        "stages": runs.config.stages,
        "ceiling": ceiling.summary["accuracy"],
        "worst": worst["accuracy"],
        "worst_attack": worst["attack"],
        "ceiling_loss": ceiling.summary["loss"],
        "worst_loss": worst["loss"],
        "caution": CAUTION,
        # Attackers who know more can still do what those who know less can.
        "by_knowledge": {
            level: next(entry["attack"] for entry in entries if entry["knowledge"] in levels[: place + 1])
            for place, level in enumerate(levels)
        },
        "backdoor": backdoors[0].config.attack if backdoors else None,
        "ceiling_run": _entry(runs, ceiling, undefended),
        "attacks": by_attack,
        "brief_runs": [
            {"attack": brief.config.attack, **{key: brief.summary[key] for key in ("rounds", "accuracy", "loss")}}
            for brief in runs.findings.values()
            if brief.config.rounds < full
        ],
    }


def defence_of(settings: Mapping[str, Any]) -> str:
    """Its name in a title. Earlier releases stored no stages."""
    return " with ".join(filter(None, (settings["strategy"], settings.get("stages"))))


def command_of(runs: Runs, finding: Finding, options: Sequence[str] = ()) -> str:
    command = ["hedgerow", "run", str(runs.directory / SETTINGS), "--attack", finding.config.attack, *options]
    if finding.config.same_f != runs.config.same_f:
        command += ["--set", "same_f=true"]
    if not finding.confirmed:
        command += ["--engine", "local", "--set", f"threads={runs.config.threads or 1}"]
    return shlex.join(command)


def _entry(runs: Runs, finding: Finding, options: Sequence[str] = ()) -> dict[str, Any]:
    detection, course = detection_of(read_metrics(finding.path)), course_of(read_metrics(finding.path))
    scored = (line for line in read_metrics(finding.path) if "loss" in line)
    # The setting may hide the honest updates from an attack that would use them.
    blind = finding.candidate.level == "updates" and runs.config.knowledge == "colluding"
    return {
        "attack": finding.config.attack,
        "knowledge": "own" if blind else finding.candidate.level,
        **{key: finding.summary[key] for key in ("accuracy", "loss", "diverged")},
        "command": command_of(runs, finding, options),
        "run": finding.path.relative_to(runs.directory).as_posix(),
        "detection": detection and detection._asdict(),
        "backdoor": course and course._asdict(),
        "curve": [[line["round"], line["accuracy"], line["loss"]] for line in scored],
    }
