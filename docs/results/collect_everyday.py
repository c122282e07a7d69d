"""Adds finished suites to everyday.csv, which is beside it: a row for each rule, federation, seed and attack.

`collect_everyday.py FOLDER...` takes the folders of `hedgerow audit --suite everyday`, and replaces their rules' rows.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from hedgerow.study.audit.result import defence_of
from hedgerow.study.audit.suite import SUITE

SCORES = Path(__file__).parent / "everyday.csv"


def rows_of(folder: Path) -> Iterator[dict[str, object]]:
    result = json.loads((folder / SUITE).read_text())
    if result["failures"]:
        raise SystemExit(f"{folder} is incomplete, since these runs failed: {', '.join(result['failures'])}")
    for name, federation in result["federations"].items():
        for audit in federation["seeds"]:
            key = {"version": result["version"], "strategy": defence_of(result["defence"]), "federation": name}
            quiet = {"searched": False, "score": audit["no_attack"], "fedavg": audit["fedavg"]}
            for spec, entry in ({"none": quiet} | audit["attacks"]).items():
                runs = audit["doubted"] if spec == "none" else [entry["doubted"]]
                scores = {"ceiling": audit["ceiling"], "score": entry["score"], "fedavg": entry["fedavg"]}
                yield (
                    key
                    | {"seed": audit["seed"], "attack": spec, "searched": int(entry["searched"])}
                    | {f"{word}_percent": share and round(100 * share, 2) for word, share in scores.items()}
                    | {"runs": len(runs), "runs_with_doubt": sum(map(bool, runs))}
                )


if __name__ == "__main__":
    new = pd.DataFrame([row for folder in sys.argv[1:] for row in rows_of(Path(folder))])
    old = pd.read_csv(SCORES) if SCORES.exists() else new
    pd.concat([old[~old.strategy.isin(new.strategy)], new]).to_csv(SCORES, index=False)
