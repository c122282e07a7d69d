"""What `hedgerow repair` makes of the backdoors that an audit planted."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hedgerow.attacks.attack import Moment, shared_draws
from hedgerow.attacks.triggered import Triggered
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import attackers_of
from hedgerow.experiment.shares import held_out_samples
from hedgerow.models.state import Values
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.runs.records import CHECKPOINT, read_config, read_summary
from hedgerow.server.planning import make_plan
from hedgerow.strategies.state import entries_under, prefixed
from hedgerow.study.backdoors import repair, trace
from hedgerow.study.backdoors.results import Repair
from hedgerow.study.sweep.grid import as_cell
from hedgerow.tasks.scoring import batches, score

from .candidates import EVASIVE
from .runs import Finding, OnRun

_FOLDER = "repairs"
_TRUSTED, _MOST_SCORED, _SHOWN = 200, 10_000, 10
# Below this success, the attacker who knows the repair has left nothing that is worth another run.
_WORTH_REPAIRING = 0.2


class Planted:
    """A finished run with a backdoor and evidence. Its held-out samples are cut in two: to trust, and to score on."""

    def __init__(self, run: Path, config: Config | None = None) -> None:
        config, saved = config or read_config(run), Checkpoint.read(run / CHECKPOINT)
        plan = make_plan(config.model_copy(update={"device": "cpu"}))
        assert plan.attack
        self.attack, self.dataset, split = plan.attack, plan.dataset, config.scored_split
        self.attack.restore(entries_under("attack.", saved.strategy))
        self.model = plan.state.load(Values(saved.weights, saved.statistics)).eval()
        self.evidence = prefixed("defence.", saved.strategy)
        held = self.dataset.load(split) if config.natural else held_out_samples(self.dataset, config, split)
        order = stream(config.seed, Purpose.SAMPLING).permutation(len(held.labels))
        count = min(_TRUSTED, len(order) // 2)
        self.trusted = self.dataset.batch(held.take(order[:count]))
        self.scored = held.take(order[count:][:_MOST_SCORED])

    @torch.no_grad()
    def scores(self, model: nn.Module) -> dict[str, float]:
        with shared_draws(self.attack, Moment.SCORING, 0):
            goals = self.attack.goal_metrics(model, batches(self.dataset, self.scored, None))
        return {"success": goals["backdoor_success"], "accuracy": score(model, self.dataset, self.scored).accuracy}

    @torch.no_grad()
    def wrong_inputs(self) -> Tensor:
        """A few on which the backdoor works, as a user might come across. They are made from trusted samples."""
        if (
            isinstance(self.attack, Triggered)
            and len(probes := self.attack.probes(self.model, *self.trusted))
            and len(wrong := probes[self.model(probes).argmax(dim=1) == self.attack.target])
        ):
            return wrong[:_SHOWN]
        raise InputError("no input shows this backdoor, and a scan cannot search over token ids")

    def repaired(self, inputs: Tensor | None = None) -> tuple[nn.Module, Repair]:
        result, model = repair(self.evidence, self.trusted, inputs=inputs, model=self.model), copy.deepcopy(self.model)
        model.load_state_dict(result.state_dict)
        return model, result


def repairs(findings: Sequence[Finding], directory: Path, on_run: OnRun) -> dict[str, dict[str, Any]]:
    """By attack: the backdoor with most success at the end, and that of the attacker who knows the repair."""

    def success(finding: Finding) -> float:
        return finding.summary.get("backdoor_success") or 0

    planted = sorted(
        (one for one in findings if success(one) and not one.summary["diverged"]), key=success, reverse=True
    )
    evasive = [one for one in planted[1:] if one.config.attack == EVASIVE and success(one) >= _WORTH_REPAIRING]
    chosen, threads = [*planted[:1], *evasive], torch.get_num_threads()
    try:
        return {one.config.attack: _repair(one, directory / _FOLDER / one.path.name, on_run) for one in chosen}
    finally:
        torch.set_num_threads(threads)


def _repair(finding: Finding, run: Path, on_run: OnRun) -> dict[str, Any]:
    """It runs again with evidence, which for every backdoor could fill a disk."""
    config = as_cell(finding.config).model_copy(update={"evidence": True})
    try:
        finished, summary = read_summary(run), run_experiment(config, run, resume=True).summary
        if not finished:
            on_run("repairing", 1, 1, config.attack, summary)
        planted = Planted(run, config)
        shown = None if planted.trusted[0].is_floating_point() else planted.wrong_inputs()
        if shown is not None and not trace(planted.evidence, shown, planted.trusted, model=planted.model).suspects:
            raise InputError(f"a trace from {len(shown)} wrong inputs names nobody, so the backdoor stays")
        model, result = planted.repaired(shown)
    except HedgerowError as error:
        return {"refused": str(error)}
    return {
        "before": planted.scores(planted.model),
        "after": planted.scores(model),
        "trusted": len(planted.trusted[1]),
        "scored": len(planted.scored.labels),
        "inputs_shown": 0 if shown is None else len(shown),
        "suspects": result.suspects,
        "attackers": sorted(attackers_of(read_config(run))),
        "run": f"{_FOLDER}/{run.name}",
    }
