"""Draws the MNIST runs in table2.csv beside the published values, in one map for each algorithm."""

from pathlib import Path

import matplotlib
import pandas as pd

from hedgerow.study.report import figures, published
from hedgerow.study.report.scoreboard import WORST, Score

HERE = Path(__file__).parent


def draw(algorithm: str, picture: str) -> None:
    block = f"dataset == 'mnist' and algorithm == '{algorithm.lower()}'"
    ours = pd.read_csv(HERE / "table2.csv").query(block)
    theirs = pd.read_csv(Path(published.__file__).with_suffix(".csv")).query(block)
    theirs = theirs.drop(columns=["dataset", "algorithm"]).set_index(["partition", "strategy"])
    board, runs = {}, dict(iter(ours.groupby(["partition", "strategy"])))
    # The paper's order of rules, with IID data first.
    for partition, rule in sorted((row for row in theirs.index if row in runs), key=lambda row: row[0] != "iid"):
        paper = theirs.loc[partition, rule]
        percents = runs[partition, rule].groupby("attack").accuracy_percent
        row = {attack: Score(percents.agg(list).get(attack, []), value) for attack, value in paper.items()}
        worst = Score([percents.mean().min()], paper.min(), partial=percents.ngroups < len(paper))
        board[f"{rule}, {partition}"] = row | {WORST: worst}
    with matplotlib.rc_context(figures.STYLE):
        title = f"MNIST {algorithm}, 5 attackers of 20, {ours.rounds.max():,} rounds: ours (published)"
        figure = figures.heat_map(title, board)
        figure.axes[0].axhline(ours.query("partition == 'iid'").strategy.nunique() - 0.5, color="white", linewidth=4)
        figure.savefig(HERE / picture, dpi=110)


if __name__ == "__main__":
    draw("FedSGD", "table2.png")
    draw("FedAvg", "table2-fedavg.png")
