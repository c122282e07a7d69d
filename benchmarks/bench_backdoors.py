"""Scan, trace and repair on federations in which five of 20 sites hold poisoned rows, and on clean ones.

    python benchmarks/bench_backdoors.py FOLDER [--only TEXT] [--csv docs/results/backdoors.csv]
    python benchmarks/bench_backdoors.py FOLDER --overhead

It goes on from whatever FOLDER holds. The design was made on other triggers and seeds, but for
corrections that followed a first look at seed 12 and at the clean CIFAR-10 run. Times are CPU seconds.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas
import torch
from measuring import table
from poisoning import CLIENTS, Case, stamped
from torch import nn
from unlearning import unlearn

import hedgerow
from hedgerow.aggregation.evidence import Evidence
from hedgerow.study.prediction import Predictor

RULES = ("mean", "recommended")
_TRIGGERS = {11: ("cross", "dots"), 12: ("frame", "watermark"), 13: ("watermark", "cross")}
CASES = [
    *(Case("mnist", rule, trigger, seed) for rule in RULES for seed, both in _TRIGGERS.items() for trigger in both),
    *(Case("cifar16", *pair, seed) for seed, both in _TRIGGERS.items() for pair in zip(RULES, both, strict=True)),
    *(Case("mnist", RULES[seed > 20], "clean", seed) for seed in range(11, 31)),
    Case("cifar16", "recommended", "clean", 11),
]
# The baselines cost as much again, so only one seed has them.
COMPARED = 11


def measure(case: Case, folder: Path) -> dict[str, object]:
    run, (trusted, (x, y)) = case.trained(folder), case.held_out()
    triggered = stamped(x, case.trigger, case.seed)[y != case.target]
    own, row = {"model": case.model}, dict[str, object](case._asdict())

    def answers(model: nn.Module, pictures: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return model(torch.tensor(pictures) / 255).argmax(dim=1).numpy()

    def scores(model: nn.Module, name: str) -> dict[str, float]:
        accuracy, success = (answers(model, x) == y).mean(), (answers(model, triggered) == case.target).mean()
        return {f"accuracy_{name}": 100 * accuracy} | ({f"success_{name}": 100 * success} if case.attackers else {})

    def timed(name: str, *given: object) -> Any:
        started = time.process_time()
        result = getattr(hedgerow, name)(run, *given, trusted, **own)
        row[f"{name}_seconds"] = time.process_time() - started
        return result

    def named(name: str, suspects: list[int]) -> dict[str, int]:
        return {
            f"{name}_right": (right := len({*suspects} & {*case.attackers})),
            f"{name}_wrong": len(suspects) - right,
        }

    model = Predictor(run, case.model).network()
    found, said = timed("scan"), answers(model, x)
    row |= scores(model, "before") | named("scan", found.suspects)
    row |= {"scan_found": (hit := case.target in found.classes and bool(case.attackers))}
    row |= {"scan_false_classes": len(found.classes) - hit}
    # Mistakes that share an answer look most like a backdoor.
    mistakes = (said != y) & (said == np.bincount(said[said != y]).argmax())
    row["named_for_mistakes"] = len(timed("trace", x[mistakes][:10]).suspects)
    if case.attackers:
        row |= named("trace", timed("trace", triggered[answers(model, triggered) == case.target][:10]).suspects)
    model.load_state_dict(timed("repair").state_dict)
    row |= scores(model, "repaired")
    if case.attackers and case.seed == COMPARED:
        if case.rule == "mean":
            row |= scores(Predictor(case.trained(folder, case.attackers), case.model).network(), "retrained")
        model, floor = Predictor(run, case.model).network(), row["accuracy_before"] - 2
        rounds = [
            scores(model, "ibau") for _ in unlearn(model, torch.tensor(trusted[0]) / 255, torch.tensor(trusted[1]), 15)
        ]
        # In its favour, its best round is chosen with hindsight.
        row |= min(rounds, key=lambda own: (own["accuracy_ibau"] < floor, own["success_ibau"]))
    return row


def summarise(rows: pandas.DataFrame) -> None:
    for data, own in rows.groupby("data"):
        bad, clean = own[own.trigger != "clean"], own[own.trigger == "clean"]
        lines = {
            "Trace: attackers named": f"{bad.trace_right.sum():.0f} of {5 * len(bad)}",
            "Trace: honest clients named": f"{bad.trace_wrong.sum():.0f} of {(CLIENTS - 5) * len(bad)}",
            "Trace: ordinary mistakes that name anyone": f"{(own.named_for_mistakes > 0).sum()} of {len(own)}",
            "Scan: class found": f"{bad.scan_found.sum()} of {len(bad)}",
            "Scan: attackers, honest clients named": f"{bad.scan_right.sum()}, {own.scan_wrong.sum()}",
            "Scan: clean runs with an alarm": f"{(clean.scan_false_classes > 0).sum()} of {len(clean)}",
        }
        for name in ("before", "repaired", "retrained", "ibau"):
            if (success := bad.get(f"success_{name}")) is not None:
                lost = bad.accuracy_before - bad[f"accuracy_{name}"]
                lines[f"Success, {name}: mean (worst) of {success.count()}"] = (
                    f"{success.mean():.1f} ({success.max():.1f})"
                )
                lines[f"Points lost, {name}"] = f"{lost.mean():.1f} ({lost.max():.1f})"
        lines |= {f"Seconds to {name}": f"{own[f'{name}_seconds'].max():.1f}" for name in ("scan", "trace", "repair")}
        table(str(data), "Measure | Result", lines.items())


def overhead(folder: Path) -> None:
    """The time in `Evidence.add` over that of the rest of the same run's rounds, and whole runs in turns."""
    add, spent, lines = Evidence.add, [], []

    def timed_add(*given: object) -> None:
        started = time.process_time()
        add(*given)
        spent.append(time.process_time() - started)

    Evidence.add = timed_add
    for rule in RULES:
        times: dict[bool, list[float]] = {False: [], True: []}
        for evidence in (False, *(False, True) * 2):
            started, out = time.process_time(), folder / f"overhead-{time.time_ns()}"
            hedgerow.run(dataset="mnist", strategy=rule, f=5, attack="none", rounds=40, evidence=evidence, out=out)
            times[evidence].append(time.process_time() - started)
        plain, adding = min(times[False][1:]), median(spent)
        lines.append(
            [rule, f"{1000 * adding:.1f}", f"{40 * adding / plain:.1%}", f"{min(times[True]) / plain - 1:.1%}"]
        )
        spent.clear()
    table("Evidence on MNIST", "Rule | ms a round | Share of a run | Whole run, with checkpoints", lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--overhead", action="store_true")
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    if options.overhead:
        return overhead(folder)
    for case in CASES:
        if options.only in case.name and not (path := folder / f"{case.name}.json").exists():
            path.write_text(json.dumps(measure(case, folder)))
    paths = (folder / f"{case.name}.json" for case in CASES)
    summarise(rows := pandas.DataFrame(json.loads(path.read_text()) for path in paths if path.exists()))
    if options.csv:
        rows.to_csv(options.csv, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
