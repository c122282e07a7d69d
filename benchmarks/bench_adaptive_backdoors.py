"""Scan, trace and repair on MNIST against attackers who adapt: five of 20 clients, on non-IID data.

    python benchmarks/bench_adaptive_backdoors.py FOLDER [--csv docs/results/adaptive-backdoors.csv]

It goes on from whatever FOLDER holds.
"""

import argparse
import copy
import json
from pathlib import Path

import pandas
import torch
from measuring import table
from poisoning import ALPHA, ATTACKERS, CLIENTS, ROUNDS

import hedgerow
from hedgerow.experiment.participation import attackers_of
from hedgerow.runs.model_file import read_model
from hedgerow.runs.records import read_config
from hedgerow.study.audit.repairs import Planted

ATTACKS = ("a3fl", "evasive-backdoor")
RULES = ("mean", "recommended")


def trained(attack: str, rule: str, folder: Path, seed: int) -> Path:
    settings = {"dataset": "mnist", "partition": f"dirichlet:alpha={ALPHA}", "placement": "random", "seed": seed}
    settings |= {"clients": CLIENTS, "byzantine": ATTACKERS, "rounds": ROUNDS["mnist"], "evaluate_every": 1000}
    settings |= {"evidence": True, "keep_checkpoints": 0, "checkpoint_seconds": 1000, "threads": 1}
    if not ((out := folder / f"{attack}-{rule}-{seed}") / "summary.json").exists():
        hedgerow.run(attack=attack, strategy=rule, out=out, resume=True, **settings)
    return out


def measure(run: Path, unattacked: Path) -> dict[str, object]:
    planted, attackers = Planted(run), set(attackers_of(read_config(run)))
    state, trusted, own, wrong = planted.evidence, planted.trusted, {"model": planted.model}, planted.wrong_inputs()
    found = hedgerow.scan(state, trusted, **own)
    row: dict[str, object] = {"scan_found": 0 in found.classes, "scan_false_classes": len({*found.classes} - {0})}
    for name, suspects in (("scan", found.suspects), ("trace", hedgerow.trace(state, wrong, trusted, **own).suspects)):
        row |= {f"{name}_right": len(attackers & {*suspects}), f"{name}_wrong": len({*suspects} - attackers)}
    # A trigger may fool a model that never learnt it.
    (clean := copy.deepcopy(planted.model)).load_state_dict(read_model(unattacked))
    models = {
        "clean": clean,
        "before": planted.model,
        "repaired": planted.repaired()[0],
        "shown": planted.repaired(wrong)[0],
    }
    return row | {
        f"{key}_{name}": 100 * share for name in models for key, share in planted.scores(models[name]).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--csv", type=Path)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for attack, rule in ((attack, rule) for attack in ATTACKS for rule in RULES):
        run = trained(attack, rule, options.folder, options.seed)
        if not (path := options.folder / f"{run.name}.json").exists():
            path.write_text(json.dumps(measure(run, trained("none", rule, options.folder, options.seed))))
        rows.append({"attack": attack, "rule": rule, "seed": options.seed} | json.loads(path.read_text()))
    frame = pandas.DataFrame(rows).round(1)
    table(
        "`shown` is a repair that is also given ten wrong inputs", " | ".join(frame), frame.astype(str).values.tolist()
    )
    if options.csv:
        frame.to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
