"""What a report offers to a paper."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from . import paper_figures
from .attack_report import DETECTION_CAPTION
from .document import Part, Plot, Section
from .grouping import block_keys, blocks
from .paper_figures import Styles
from .paper_tables import board_of, by_attacks, comparisons, costs, lifespans, most_seeds, scores, side_by_side
from .results import Name, Names, Result, by, group
from .scoreboard import WORST, Board, Score, column_name, scoreboard
from .tuning import Tuning

_ACROSS = {"byzantine": ("attackers", "the number of attackers"), "partition": ("heterogeneity", "the partition")}
_DETECTION = {"true_positive_rate": "true positives", "false_positive_rate": "false positives"}
_DETECTION |= {"auc": "detection AUC", "attacker_weight": "attackers' weight", "precision": "precision"}
_COMPARISONS = (
    "Paired t-tests over seeds: the first defence's accuracy minus the second's, with its 95% confidence interval. "
    "p_holm allows for all the pairs under that attack."
)
_LIFESPAN = (
    "Rounds from the last attack to the first evaluation that finds the backdoor's success below 50%, as means over "
    "the seeds. ≥ marks a backdoor that outlasted a run, and 0 one that was below 50% at the first such evaluation."
)
_PRECISION = (
    "Precision / recall in percent with which the rule flags attackers, as means over the seeds. A client is flagged "
    "in a round when it gets less than half of an equal share of the trust. A rule that flags nobody has no precision."
)
_COSTS = (
    "The median cost of a round, for all clients, over each defence's runs with no attack, or else over all its runs. "
    "The time is that of the whole round, with training, on whatever machine made the run."
)


def paper_sections(tuning: Tuning, labels: Mapping[str, str]) -> Iterator[Section]:
    results, name = tuning.reported, Names({"none": "no attack", **labels})
    styles = paper_figures.line_styles(group(results, lambda run: run.defence), name)
    for label, suffix, block in _blocks(results):
        parts = [*_tables(suffix, block, name, tuning), *_curves(suffix, block, name, styles)]
        yield Section(label, parts, for_paper=True)
    for setting, (_, words) in _ACROSS.items():
        for label, suffix, block in _blocks(results, setting):
            yield Section(f"{label}, by {words}", [*_against(setting, suffix, block, name, styles)], for_paper=True)


def _blocks(results: Sequence[Result], *across: str) -> Iterator[tuple[str, str, list[Result]]]:
    """Each block that has an accuracy, with its label and a suffix that tells its files from the others'."""
    keys = block_keys(results, within := ["strategy", "attack", *across])
    differing = [key for key in keys if len({run.settings([key]) for run in results}) > 1]
    for label, block in blocks(results, within).items():
        finished = [run for run in block if run.percent is not None]
        if finished and all(len(by(finished, setting)) > 1 for setting in across):
            pairs = zip(differing, block[0].settings(differing), strict=True)
            yield label, "".join(f" {key} {value}" for key, value in pairs), block


def _tables(suffix: str, block: Sequence[Result], name: Name, tuning: Tuning) -> Iterator[Part]:
    config, accuracy = block[0].config, scoreboard(block)
    boards = {"accuracy": accuracy, "backdoor success": board_of(block, lambda r: r.summary.get("backdoor_success"))}
    for key, words in _DETECTION.items():
        boards[words] = board_of(block, lambda run, key=key: getattr(run.detection, key, None))
    attackers = max(run.attackers for run in block)
    threat = f"{attackers} attacker{'s' * (attackers != 1)}" + f" among {config.clients} clients" * bool(config.clients)
    caption = (
        f"{config.scored_split.capitalize()} accuracy in percent after {config.rounds:,} rounds, with {threat}. "
        f"{_spread(accuracy)} The worst case is the defence's lowest mean."
    )
    caption += " ≤ marks one that lacks some attacks." * any(row[WORST].partial for row in accuracy.values())
    caption += " Each defence's settings were chosen on validation samples." * bool(block[0].tuned)
    yield by_attacks(accuracy, block, name).titled(f"table{suffix}", caption)
    if block[0].tuned:
        caption = "Each candidate's mean score on the validation samples, under the attack that hurt it most."
        yield tuning.choices_behind(block, name).titled(f"choices{suffix}", caption)
    if board := boards["backdoor success"]:
        caption = f"Backdoor success in percent, after the last round; lower is better. {_spread(board)}"
        yield by_attacks(board, block, name, lower_wins=True).titled(f"backdoors{suffix}", caption)
        caption = "Accuracy / backdoor success in percent, after the last round, as means over the seeds."
        yield side_by_side(accuracy, board, block, name).titled(f"accuracy-and-success{suffix}", caption)
    if table := lifespans(block, name):
        yield table.titled(f"lifespan{suffix}", _LIFESPAN)
    if board := boards["detection AUC"]:
        caption = (
            "Detection AUC in percent: the chance that the rule trusts an attacker less than an honest client of "
            f"the same round, where 50 is no better than guessing. {_spread(board)}"
        )
        yield by_attacks(board, block, name).titled(f"detection{suffix}", caption)
    if board := boards["true positives"]:
        table = side_by_side(boards["precision"], board, block, name)
        yield table.titled(f"precision-and-recall{suffix}", _PRECISION)
    yield costs(block, name).titled(f"costs{suffix}", _COSTS)
    caption = f"Every mean in percent, with its 95% confidence interval. {DETECTION_CAPTION}"
    yield scores(boards).titled(f"scores{suffix}", caption, folded=True)
    if (tests := comparisons(accuracy)).rows:
        yield tests.titled(f"comparisons{suffix}", _COMPARISONS, folded=True)


def _curves(suffix: str, block: Sequence[Result], name: Name, styles: Styles) -> Iterator[Plot]:
    finished = [run for run in block if run.percent is not None and len(run.curve)]
    for attack, runs in by(finished, "attack").items():
        caption = f"Accuracy during training: {column_name(attack, block, name)}."
        caption += " Bands are 95% confidence intervals over seeds." * (len(by(runs, "seed")) > 1)
        yield Plot(f"curves {attack}{suffix}", caption, partial(paper_figures.curves, runs, styles))


def _against(setting: str, suffix: str, block: Sequence[Result], name: Name, styles: Styles) -> Iterator[Plot]:
    stem, words = _ACROSS[setting]
    attacks: dict[str, dict[str, dict[object, Score]]] = {}
    for value, runs in by(block, setting).items():
        defences = {rule: first.defence for rule, (first, *_) in by(runs, "strategy").items()}
        for rule, row in scoreboard(runs).items():
            for attack, score in row.items():
                attacks.setdefault(attack, {}).setdefault(defences[rule], {})[value] = score
    for attack, lines in attacks.items():
        if (attack, setting) != ("none", "byzantine"):
            caption = f"Final accuracy against {words}: {name(attack)}."
            caption += " Bars are 95% confidence intervals over seeds." * (len(by(block, "seed")) > 1)
            draw = partial(paper_figures.against, setting, lines, styles, block[0].config.scored_split)
            yield Plot(f"{stem} {attack}{suffix}", caption, draw)


def _spread(board: Board) -> str:
    if (seeds := most_seeds(board)) == 1:
        return "There is one seed, so there are no intervals." + " The best is bold." * (len(board) > 1)
    marks = " The best mean is bold, and † marks one that beats every other in a paired t-test at p below 0.05."
    return f"Means over {seeds} seeds, ± the half-width of their 95% confidence interval." + marks * (len(board) > 1)
