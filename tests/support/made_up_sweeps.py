"""Sweep folders with scores that a test chooses, and no training."""

import json
from pathlib import Path

from hedgerow.study.sweep.grid import read_sweep
from hedgerow.study.sweep.manifest import add_to_manifest, cell_path, record_failure

OUT = Path("sweep")


def made_up(text, scores):
    """`scores(config)` gives a run's summary entries, a reason why it failed, or None if it has not run."""
    Path("grid.toml").write_text(f"rounds = 2\n{text}", encoding="utf-8")
    sweep = read_sweep("grid.toml")
    OUT.mkdir(exist_ok=True)
    add_to_manifest(OUT, sweep)
    for name, config in sweep.cells.items():
        if isinstance(given := scores(config), str):
            record_failure(OUT, name, given)
        elif given:
            f = config.f if config.f is not None else 0 if config.attack == "none" else config.byzantine
            summary = {"format_version": 1, "rounds": 2, "loss": 1.0, "diverged": False, "f": f, "validation_loss": 1.0}
            records = [{"round": n, "trust": [], "loss": 1.0, "accuracy": given["accuracy"]} for n in (1, 2)]
            (run := cell_path(OUT, name)).mkdir(parents=True, exist_ok=True)
            (run / "summary.json").write_text(json.dumps(summary | given))
            (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return sweep
