"""A federation's figures, averaged over its seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from hedgerow.study.report.tables import Cell, Table

from .result import defence_of

Audit = Mapping[str, Any]
_UNDER_THREAT = ("worst", "behind_fedavg", "doubted")


def title_of(result: Mapping[str, Any]) -> str:
    seeds = f"seed{'s' * (len(result['seeds']) > 1)} {', '.join(map(str, result['seeds']))}"
    return f"{defence_of(result['defence'])} in version {result['version']} of the {result['suite']} suite, at {seeds}"


def omissions(result: Mapping[str, Any]) -> list[str]:
    refused = [f"The rule cannot run in {name}: {why}" for name, why in result["refused"].items()]
    return refused + [
        f"The run under {which} failed, and is left out: {why}" for which, why in result["failures"].items()
    ]


def tables_of(federations: Mapping[str, Mapping[str, Any]]) -> dict[str, Table]:
    """By caption. `federations` holds the `standing` of each."""

    def percent(*shares: float) -> list[Cell]:
        return [100.0 * share for share in shares]

    def under(threat: str) -> Table:
        rows: list[list[Cell]] = []
        for name, own in federations.items():
            ceiling, (worst, behind, doubted) = own["ceiling"], map(own[threat].get, _UNDER_THREAT)
            rows.append([name, *percent(ceiling, worst, ceiling - worst, behind, doubted), own[threat]["attack"]])
        return Table(["federation", "ceiling", "worst", "gap", "behind FedAvg", "doubted, %", "attack"], rows)

    quiet = [
        [name, *percent(own["fedavg"], own["no_attack"], own["fedavg"] - own["no_attack"], own["doubted"])]
        for name, own in federations.items()
    ]
    return {
        "With no attacker": Table(["federation", "FedAvg", "this rule", "cost", "doubted, %"], quiet),
        "Under everyday faults and the standard attacks": under("everyday"),
        "Under the worst attack that the search found": under("searched"),
    }


def standing(audits: Sequence[Audit]) -> dict[str, Any]:
    quiet = [clients for audit in audits for clients in audit["doubted"]]
    return {
        **{key: fmean(audit[key] for audit in audits) for key in ("ceiling", "fedavg", "no_attack")},
        "doubted": _share(quiet),
        "quiet_runs": len(quiet),
        "everyday": _everyday(audits),
        "searched": _searched(audits),
    }


def _everyday(audits: Sequence[Audit]) -> dict[str, Any]:
    """Every seed meets the same faults and standard attacks, so each is averaged before the worst is taken."""
    by_attack: dict[str, list[Audit]] = {}
    for audit in audits:
        for spec, entry in audit["attacks"].items():
            if not entry["searched"]:
                by_attack.setdefault(spec, []).append(entry)
    scores = {spec: fmean(entry["score"] for entry in entries) for spec, entries in by_attack.items()}
    behind = {spec: _behind_fedavg(entries) for spec, entries in by_attack.items()}
    worst, furthest = min(scores, key=scores.__getitem__), max(behind, key=behind.__getitem__)
    return {
        "worst": scores[worst],
        "attack": worst,
        "behind_fedavg": behind[furthest],
        "behind_fedavg_attack": furthest,
        "doubted": _share([entry["doubted"] for entries in by_attack.values() for entry in entries]),
    }


def _searched(audits: Sequence[Audit]) -> dict[str, Any]:
    """The search differs by seed, so the worst of each is averaged. The attack named is the worst of all."""
    worst = [min(audit["attacks"].items(), key=lambda item: item[1]["score"]) for audit in audits]
    return {
        "worst": fmean(entry["score"] for _, entry in worst),
        "attack": min(worst, key=lambda item: item[1]["score"])[0],
        "behind_fedavg": _behind_fedavg([entry for _, entry in worst]),
        "doubted": _share([e["doubted"] for audit in audits for e in audit["attacks"].values() if e["searched"]]),
    }


def _behind_fedavg(entries: Sequence[Audit]) -> float:
    """A run of FedAvg that failed counts as a score of 0."""
    return fmean((entry["fedavg"] or 0) - entry["score"] for entry in entries)


def _share(runs: Sequence[Sequence[int]]) -> float:
    """Of the runs, those in which some honest client was doubted."""
    return sum(map(bool, runs)) / max(len(runs), 1)
