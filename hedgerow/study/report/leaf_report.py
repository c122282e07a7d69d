"""The report's section on natural clients: LEAF's statistical and systems metrics."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hedgerow.runs.client_scores import PERCENTILES, evaluations, read_table
from hedgerow.runs.records import COSTS, read_metrics

from .document import Attachment, Part, Plot
from .figures import by_round
from .grouping import blocks, distinguishing
from .leaf_figures import cost_curves, hierarchies, percentile_curves, spread
from .results import FAILED, Name, Result, by
from .tables import Cell, Table


def natural_clients(results: Sequence[Result], name: Name) -> Iterator[Part]:
    scored = [result for result in results if result.config.natural and result.scores]
    if not scored:
        return
    keys = distinguishing(scored, []) or ["dataset"]
    runs = {}
    for result in scored:
        values = {key: result.row if key == "strategy" else str(getattr(result.config, key)) for key in keys}
        plain, named = (", ".join(f"{key}={show(value)}" for key, value in values.items()) for show in (str, name))
        # Two specs may have one label.
        runs[plain if named in runs else named] = result
    yield _metrics(runs).titled("metrics", "The last evaluation in percent, and what the clients spent")
    if classified := {label: run for label, run in runs.items() if "accuracy_percentiles" in run.scores}:
        caption = "Accuracy over clients: the 10th to the 90th percentile, the quartiles and the median."
        yield Plot("spread", caption, partial(spread, classified))
        yield Plot("percentiles", "The same percentiles during training.", partial(percentile_curves, classified))
    if grouped := {label: run for label, run in classified.items() if "accuracy_by_hierarchy" in run.scores}:
        yield Plot("hierarchy", "Accuracy in each group of clients, by sample.", partial(hierarchies, grouped))
    if costed := {label: run for label, run in classified.items() if run.costs}:
        yield Plot("cost", "Accuracy against all clients' costs so far.", partial(cost_curves, costed))
    for key, words in (("train_loss", "training loss"), ("duality_gap", "duality gap")):
        if lines := {label: run.series[key] for label, run in runs.items() if len(run.series[key])}:
            yield Plot(key.replace("_", "-"), f"The {words} in each round.", partial(by_round, lines, words))
    for number, (label, block) in enumerate(blocks(list(classified.values()), ["strategy", "attack"]).items()):
        if len(by(block, "strategy")) * len(by(block, "attack")) > 1:
            yield _rules_by_attacks(block, name).titled(f"rules-{number}", f"{label}: mean accuracy / 10th percentile")
    for result in scored:
        stem = result.path.resolve().name
        try:
            yield Attachment(f"{stem}_stat", _statistics(result).as_csv())
            if result.costs:
                yield Attachment(f"{stem}_sys", _systems(result).as_csv())
        except (ValueError, LookupError) as error:
            result.state = f"{FAILED}its clients' scores cannot be read: {error}"


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _metrics(runs: dict[str, Result]) -> Table:
    header = ["run", "by sample", "by device", *(f"{point}th" for point in PERCENTILES), "loss", "loss by device"]
    has_target = any(run.config.target_accuracy for run in runs.values())
    rows: list[list[Cell]] = []
    for label, run in runs.items():
        scores, target = run.scores, run.summary.get("target") or {}
        points = scores.get("accuracy_percentiles", {})
        shares = [scores["accuracy"], scores.get("accuracy_by_device"), *(points.get(str(p)) for p in PERCENTILES)]
        row: list[Cell] = [label, *map(_percent, shares), scores["loss"], scores.get("loss_by_device")]
        row += _costs(run.costs)
        rows.append(row + [target.get("round", "not reached"), *_costs(target)] * has_target)
    return Table([*header, *COSTS, *[f"{key} to target" for key in ("rounds", *COSTS)] * has_target], rows)


def _costs(totals: dict[str, int]) -> list[Cell]:
    return [f"{totals[key]:.3g}" if key in totals else None for key in COSTS]


def _rules_by_attacks(block: Sequence[Result], name: Name) -> Table:
    attacks, rows = list(by(block, "attack")), []
    for rule, results in by(block, "strategy").items():
        row: list[Cell] = [name(rule)]
        for seeds in (by(results, "attack").get(attack) for attack in attacks):
            pairs = [(run.scores["accuracy"], run.scores["accuracy_percentiles"]["10"]) for run in seeds or []]
            row.append("{:.1f} / {:.1f}".format(*100 * np.mean(pairs, axis=0)) if pairs else None)
        rows.append(row)
    return Table(["rule", *map(name, attacks)], rows)


_IDENTITY = ["client_id", "round_number", "hierarchy", "num_samples", "set"]


def _clients(result: Result, table: str) -> list[tuple[str, str, int]]:
    columns = read_table(result.path, table)
    return list(zip(*(columns[key].tolist() for key in ("name", "hierarchy", "samples")), strict=True))


def _statistics(result: Result) -> Table:
    clients, split = _clients(result, "tested"), "test" if result.config.scored_split == "test" else "val"
    rows: list[list[Cell]] = [
        [name, number, group, samples, split, f"{accuracy:.6g}", f"{loss:.6g}"]
        for number, scores in evaluations(result.path, result.rounds_done)
        for (name, group, samples), accuracy, loss in zip(clients, scores["accuracy"], scores["loss"], strict=True)
    ]
    return Table([*_IDENTITY, "accuracy", "loss"], rows)


def _systems(result: Result) -> Table:
    clients, rows = _clients(result, "trained"), []
    for record in read_metrics(result.path):
        asked = record.get("clients", range(len(clients)))
        for client, *costs in zip(asked, record["bytes_up"], record["bytes_down"], record["flops"], strict=True):
            name, group, samples = clients[client]
            rows.append([name, record["round"], group, samples, "train", *costs])
    return Table([*_IDENTITY, "bytes_written", "bytes_read", "local_computations"], rows)
