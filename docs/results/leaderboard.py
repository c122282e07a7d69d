"""Fills audit.csv and audit-backdoors.csv, which are beside it.

`leaderboard.py FOLDER...` adds the finished audits in those folders, and replaces rows with the same settings.
`leaderboard.py --run FOLDER` also audits on digits each rule that has no row yet. Run it again to resume.

The budgets behind the rows:

- On MNIST at seed 11, a rule that a budget of 4 took to chance got no more, `lasa` had 2, and the rest had the default.
- Seeds 12 and 13 had 12, or 8 for `steering-filter` at seed 13. `--attack` added its worst attack from seed 11, and for
  `server-gains` it added `flatter:along=up,length=1,help=0.2,blend=mean`.
- On digits, a rule that stayed above 50% at a budget of 20 got 50, and `steering-filter` got 100. Each rule above 11.5%
  was also run under the sixteen standard attacks (`clustering` under ten), and each whose backdoor was below 100% under
  the six backdoors. A row holds the worse of its audit and those runs.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

from hedgerow.common.files import write_atomically
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import read_stored
from hedgerow.strategies import RULES, PreAggregator
from hedgerow.study.audit.audit import run_audit
from hedgerow.study.audit.result import AUDIT, SETTINGS

HERE = Path(__file__).parent
SCORES, BACKDOORS = HERE / "audit.csv", HERE / "audit-backdoors.csv"
KEY = ["dataset", "algorithm", "partition", "strategy", "seed", "rounds"]
DIGITS = {"partition": "dirichlet", "seed": 11, "attack": "none", "threads": 1, "device": "cpu"}
# A rule gets the larger budget unless the smaller has already taken it this low.
BUDGETS, BROKEN = (20, 50), 0.5
# The pre-aggregators in their usual chains; any other comes before the trimmed mean. Twenty clients limit some to f=4.
USUAL = {
    "momentum": "momentum+arc+nnm+geomed",
    "arc": "arc+nnm+trimmed-mean",
    "bucketing": "bucketing+trimmed-mean:f=4",
    "bulyan": "bulyan:f=4",
}


def add(folder: Path) -> None:
    result, config = json.loads((folder / AUDIT).read_text()), Config.of(read_stored(folder / SETTINGS))
    if result["failures"]:
        raise SystemExit(f"{folder} is incomplete, since these runs failed: {', '.join(result['failures'])}")
    key, attacks = {name: getattr(config, name) for name in KEY}, result["attacks"]
    scores = percents(ceiling=result["ceiling"], none=attacks["none"]["accuracy"], worst=result["worst"])
    merge(SCORES, key | scores | {"worst_attack": result["worst_attack"]})
    if (spec := result["backdoor"]) and (course := attacks[spec]["backdoor"]):
        scores = percents(
            success=course["on_leaving"], final_success=course["final"], accuracy=attacks[spec]["accuracy"]
        )
        merge(BACKDOORS, key | scores | {"backdoor_attack": spec})


def percents(**shares: float) -> dict[str, float]:
    return {f"{name}_percent": round(100 * share, 2) for name, share in shares.items()}


def merge(path: Path, row: dict[str, object]) -> None:
    table = pd.concat([*([pd.read_csv(path)] if path.exists() else []), pd.DataFrame([row])])
    write_atomically(path, table.drop_duplicates(KEY, keep="last").sort_values(KEY).to_csv(index=False).encode())


def missing_rules() -> list[str]:
    done = pd.read_csv(SCORES).query("dataset == 'digits'").strategy.tolist() if SCORES.exists() else []
    usual = {name: f"{name}+trimmed-mean" for name, kind in RULES.items() if issubclass(kind, PreAggregator)} | USUAL
    # A rule with two names is audited once, under its own.
    return [spec for name, kind in RULES.items() if name == kind.name and (spec := usual.get(name, name)) not in done]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--run", type=Path, metavar="FOLDER", help="where the audits on digits go")
    parser.add_argument("--rule", action="append", help="audit this rule, and not the missing ones")
    parser.add_argument("--jobs", type=int, help="runs at once")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        add(folder)
    for rule in (arguments.rule or missing_rules()) if arguments.run else ():
        print(f"Auditing {rule}", flush=True)
        config, folder = Config.of(DIGITS | {"strategy": rule}), arguments.run / rule
        for budget in BUDGETS:
            if run_audit(config, folder, resume=True, budget=budget, jobs=arguments.jobs)["worst"] < BROKEN:
                break
        add(folder)


if __name__ == "__main__":
    main()
