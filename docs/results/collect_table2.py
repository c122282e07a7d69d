"""Adds the finished cells of a `paper-table2` sweep to table2.csv, in place of any rows for the same cells."""

import argparse
from pathlib import Path

import pandas as pd

from hedgerow.runs.records import read_config
from hedgerow.study.report.results import read_results

CELL = ["dataset", "algorithm", "partition", "strategy", "attack", "seed", "rounds"]
COLUMNS = [*CELL[:5], "accuracy_percent", *CELL[5:], "precision", "device"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--into", type=Path, default=Path(__file__).with_name("table2.csv"))
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.into).to_dict("records") if arguments.into.exists() else []
    for result in read_results(arguments.sweep)[1]:
        if result.percent is not None:
            config = read_config(result.path)
            spelling = result.published.spelling if result.published else {}
            rows.append(
                config.values() | spelling | {"accuracy_percent": result.percent, "device": config.device.split(":")[0]}
            )
    table = pd.DataFrame(rows, columns=COLUMNS).drop_duplicates(CELL, keep="last")
    table.to_csv(arguments.into, index=False, float_format="%.2f")


if __name__ == "__main__":
    main()
