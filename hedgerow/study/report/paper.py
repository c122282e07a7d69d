"""What a report offers to a paper."""

from collections.abc import Iterator, Sequence

import matplotlib

from hedgerow.study.sweep.grid import Sweep

from . import paper_figures
from .attack_report import DETECTION_CAPTION
from .cautions import cautions
from .grouping import block_keys, blocks
from .page import Page
from .paper_folder import PaperFolder
from .paper_tables import Board, Names, board_of, by_attacks, comparisons, most_seeds, scores
from .results import Result, by, group
from .scoreboard import WORST, Score, scoreboard
from .tuning import Tuning

_ACROSS = {"byzantine": ("attackers", "the number of attackers"), "partition": ("heterogeneity", "the partition")}
_DETECTION = {"true_positive_rate": "true positives", "false_positive_rate": "false positives"}
_DETECTION |= {"auc": "detection AUC", "attacker_weight": "attackers' weight"}
_COMPARISONS = (
    "Paired t-tests over seeds: the first defence's accuracy minus the second's, with its 95% confidence interval. "
    "p_holm allows for all the pairs under that attack."
)


def write_paper(page: Page, sweep: Sweep, tuning: Tuning) -> None:
    with matplotlib.rc_context(paper_figures.STYLE):  # pyright: ignore[reportArgumentType]
        _Paper(page, sweep, tuning).write()


class _Paper:
    def __init__(self, page: Page, sweep: Sweep, tuning: Tuning) -> None:
        self.page, self.tuning, self.names = page, tuning, Names(sweep.labels)
        self.folder = PaperFolder(page, sweep.title, cautions(sweep, tuning.results) + tuning.cautions())
        self.results = tuning.reported if sweep.cells else []
        self.styles = paper_figures.line_styles(group(self.results, lambda run: run.defence), self.names)

    def write(self) -> None:
        for suffix, block in self._sections(["strategy", "attack"]):
            self._add_tables(suffix, block)
            self._add_curves(suffix, block)
        for setting in _ACROSS:
            for suffix, block in self._sections(["strategy", "attack", setting]):
                self._add_against(setting, suffix, block)
        self.folder.close()

    def _sections(self, within: list[str]) -> Iterator[tuple[str, list[Result]]]:
        """Begins a section for each block that has an accuracy. The suffix tells its files from the others'."""
        keys = block_keys(self.results, within)
        differing = [key for key in keys if len(group(self.results, lambda run, key=key: run.settings([key]))) > 1]
        for label, block in blocks(self.results, within).items():
            finished = [run for run in block if run.percent is not None]
            if finished and all(len(by(finished, setting)) > 1 for setting in within[2:]):
                title = label + "".join(f", by {_ACROSS[setting][1]}" for setting in within[2:])
                self.page.section(f"For a paper: {title}", numbered=False)
                self.folder.section(title)
                pairs = zip(differing, block[0].settings(differing), strict=True)
                yield "".join(f" {key} {value}" for key, value in pairs), block

    def _add_tables(self, suffix: str, block: Sequence[Result]) -> None:
        config, accuracy = block[0].config, scoreboard(block)
        boards = {
            "accuracy": accuracy,
            "backdoor success": board_of(block, lambda r: r.summary.get("backdoor_success")),
        }
        for key, name in _DETECTION.items():
            boards[name] = board_of(block, lambda run, key=key: getattr(run.detection, key, None))
        attackers = max(run.attackers for run in block)
        threat = f"{attackers} attacker{'s' * (attackers != 1)}"
        threat += f" among {config.clients} clients" * bool(config.clients)
        caption = (
            f"{config.scored_split.capitalize()} accuracy in percent after {config.rounds:,} rounds, with {threat}. "
            f"{_spread(accuracy)} The worst case is the defence's lowest mean."
        )
        caption += " ≤ marks one that lacks some attacks." * any(row[WORST].partial for row in accuracy.values())
        caption += " Each defence's settings were chosen on validation samples." * bool(block[0].tuned)
        self.folder.table(f"table{suffix}", caption, by_attacks(accuracy, block, self.names))
        if block[0].tuned:
            caption = "Each candidate's mean score on the validation samples, under the attack that hurt it most."
            self.folder.table(f"choices{suffix}", caption, self.tuning.choices_behind(block, self.names))
        if board := boards["backdoor success"]:
            caption = f"Backdoor success in percent, after the last round; lower is better. {_spread(board)}"
            self.folder.table(f"backdoors{suffix}", caption, by_attacks(board, block, self.names, lower_wins=True))
        if board := boards["detection AUC"]:
            caption = (
                "Detection AUC in percent: the chance that the rule trusts an attacker less than an honest client of "
                f"the same round, where 50 is no better than guessing. {_spread(board)}"
            )
            self.folder.table(f"detection{suffix}", caption, by_attacks(board, block, self.names))
        caption = f"Every mean in percent, with its 95% confidence interval. {DETECTION_CAPTION}"
        self.folder.numbers(f"scores{suffix}", caption, scores(boards))
        if (tests := comparisons(accuracy)).rows:
            self.folder.numbers(f"comparisons{suffix}", _COMPARISONS, tests)

    def _add_curves(self, suffix: str, block: Sequence[Result]) -> None:
        finished = [run for run in block if run.percent is not None and len(run.curve)]
        for attack, runs in by(finished, "attack").items():
            caption = f"Accuracy during training: {self.names.column(attack, block)}."
            caption += " Bands are 95% confidence intervals over seeds." * (len(by(runs, "seed")) > 1)
            self.folder.figure(f"curves {attack}{suffix}", caption, paper_figures.curves(runs, self.styles))

    def _add_against(self, setting: str, suffix: str, block: Sequence[Result]) -> None:
        name, words = _ACROSS[setting]
        attacks: dict[str, dict[str, dict[object, Score]]] = {}
        for value, runs in by(block, setting).items():
            defences = {run.config.strategy: run.defence for run in runs}
            for rule, row in scoreboard(runs).items():
                for attack, score in row.items():
                    attacks.setdefault(attack, {}).setdefault(defences[rule], {})[value] = score
        for attack, lines in attacks.items():
            if (attack, setting) != ("none", "byzantine"):
                caption = f"Final accuracy against {words}: {self.names(attack)}."
                caption += " Bars are 95% confidence intervals over seeds." * (len(by(block, "seed")) > 1)
                figure = paper_figures.against(setting, lines, self.styles, block[0].config.scored_split)
                self.folder.figure(f"{name} {attack}{suffix}", caption, figure)


def _spread(board: Board) -> str:
    if (seeds := most_seeds(board)) == 1:
        return "There is one seed, so there are no intervals." + " The best is bold." * (len(board) > 1)
    marks = " The best mean is bold, and † marks one that beats every other in a paired t-test at p below 0.05."
    return f"Means over {seeds} seeds, ± the half-width of their 95% confidence interval." + marks * (len(board) > 1)
