"""Draws table2.png: the MNIST FedSGD runs in table2.csv, beside the published values."""

from pathlib import Path

import matplotlib
import pandas as pd
from hedgerow.study import figures, published
from hedgerow.study.scoreboard import WORST, Score

HERE = Path(__file__).parent
BLOCK = "dataset == 'mnist' and algorithm == 'fedsgd'"


def main() -> None:
    ours = pd.read_csv(HERE / "table2.csv").query(BLOCK)
    theirs = pd.read_csv(Path(published.__file__).with_suffix(".csv")).query(BLOCK)
    theirs = theirs.drop(columns=["dataset", "algorithm"]).set_index(["partition", "strategy"])
    board = {}
    for (partition, rule), runs in ours.groupby(["partition", "strategy"], sort=False):
        paper = theirs.loc[partition, rule]
        percents = runs.groupby("attack").accuracy_percent
        row = {attack: Score(percents.agg(list).get(attack, []), value) for attack, value in paper.items()}
        worst = Score([percents.mean().min()], paper.min(), partial=percents.ngroups < len(paper))
        board[f"{rule}, {partition}"] = row | {WORST: worst}
    with matplotlib.rc_context(figures.STYLE):
        figure = figures.heat_map("MNIST FedSGD, 5 attackers of 20, 6,000 rounds: ours (published)", board)
        figure.axes[0].axhline(ours.query("partition == 'iid'").strategy.nunique() - 0.5, color="white", linewidth=4)
        figure.savefig(HERE / "table2.png", dpi=110)


if __name__ == "__main__":
    main()
