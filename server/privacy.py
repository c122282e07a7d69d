"""The epsilon that a run may state: every round that was ever sent for its model, and all that had no noise."""

import filecmp
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, ValidationError

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically
from hedgerow.common.spec import parse_spec
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.sources import FORMAT_VERSION, require_version
from hedgerow.numerics.privacy import composed_epsilon
from hedgerow.runs.provenance import SUPERSEDED, rounds_undone
from hedgerow.runs.records import CONFIG, START, SUMMARY, read_config, read_json, read_notes, recent_metrics
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.server.starting_model import model_file, run_of

log = logging.getLogger(__name__)

PRIVACY = "privacy.json"
_FITTED = "the features' scaling and names come from the rows without noise"


class _Spent(BaseModel):
    format_version: int = FORMAT_VERSION
    rounds: NonNegativeInt
    """Sent by this run, whether or not they stand."""
    inherited: list[tuple[PositiveFloat, NonNegativeInt]]
    """The noise and the rounds of each run that the starting model came through."""
    uncovered: list[str]
    """The ways in which the model depends on data that had no noise."""


class PrivacyAccount:
    """It does nothing in a run without noise."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.config, self.path, delta = plan.config, directory.path / PRIVACY, plan.config.privacy_delta
        self.spent = _opened(plan, directory) if plan.config.privacy_noise and not directory.summary else None
        if self.spent:
            most = _epsilon(self.spent, self.config, ahead=self.config.rounds - directory.resumed_after)
            log.info("Each client's updates will spend at most epsilon = %.3g, at delta = %g.", most, delta)

    def spend(self) -> None:
        """Call this before a round is sent, so that no way of stopping can leave it out."""
        if self.spent:
            self.spent.rounds += 1
            write_atomically(self.path, self.spent.model_dump_json(indent=1).encode() + b"\n")

    def summary(self) -> dict[str, Any]:
        return _stated(self.spent, self.config) if self.spent else {}


def spent_so_far(run: Path, config: Config) -> dict[str, Any]:
    """What the summary of a private run would state if it ended now."""
    return _stated(_stored(run), config)


def _stated(spent: _Spent, config: Config) -> dict[str, Any]:
    epsilon, uncovered = _epsilon(spent, config), spent.uncovered
    stated = {"epsilon": None, "epsilon_of_updates": epsilon, "no_epsilon": uncovered} if uncovered else {}
    return {"epsilon": epsilon, "delta": config.privacy_delta} | stated


def _epsilon(spent: _Spent, config: Config, ahead: int = 0) -> float:
    return composed_epsilon([*spent.inherited, (config.privacy_noise, spent.rounds + ahead)], config.privacy_delta)


def _opened(plan: Plan, directory: RunDirectory) -> _Spent:
    config, run = plan.config, directory.path
    if (run / CONFIG).exists():
        spent = _stored(run)
    elif _is_fitted(config, directory.notes):
        raise InputError(_refusal_of_fitted(directory.notes))
    else:
        spent = _inherited(model_file(config.start_from)) if config.start_from else _nothing()
    reasons = {
        "the rule uses clients' samples without noise": plan.rule.trusted_samples
        and not (config.trusted_data or plan.withheld),
        "the vocabulary comes from the clients' texts without noise": "vocabulary" in directory.notes,
    }
    spent.uncovered += [reason for reason, holds in reasons.items() if holds and reason not in spent.uncovered]
    return spent


def _nothing(*uncovered: str) -> _Spent:
    return _Spent(rounds=0, inherited=[], uncovered=list(uncovered))


def _inherited(model: Path) -> _Spent:
    """The account of a run that begins with this model."""
    if (source := run_of(model)) is None:
        return _nothing(f"it started from {model}, which has no record of the data that it was trained on")
    if not (noise := read_config(source).privacy_noise):
        return _nothing(f"it started from {source}, which was trained without noise")
    spent = _stored(source)
    return _Spent(rounds=0, inherited=[*spent.inherited, (noise, spent.rounds)], uncovered=spent.uncovered)


def _stored(run: Path) -> _Spent:
    # A restart under changed code sets the account aside with the results, but those rounds were still sent.
    paths = [run / PRIVACY] if (run / PRIVACY).exists() else list(run.glob(f"{SUPERSEDED}/*/{PRIVACY}"))
    return max(map(_read, paths), key=lambda spent: spent.rounds) if paths else _reconstructed(run)


def _read(path: Path) -> _Spent:
    stored = read_json(path)
    require_version(stored.get("format_version"), path)
    try:
        return _Spent.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged, so no epsilon could be stated; restore it from a copy") from error


def _reconstructed(run: Path) -> _Spent:
    """For a run that kept no account, as those of 0.2.0 did not."""
    config, spent = read_config(run), _nothing()
    if config.start_from:
        model = model_file(config.start_from)
        unchanged = model.is_file() and (run / START).is_file() and filecmp.cmp(model, run / START, shallow=False)
        spent = _inherited(model) if unchanged else _nothing(f"it started from {model}, which has changed or gone")
    # A run that was stopped may have sent a round that it never recorded.
    in_flight = not (run / SUMMARY).exists()
    spent.rounds = sum(record["round"] for record in recent_metrics(run, 1)) + rounds_undone(run) + in_flight
    spent.uncovered += [_FITTED] * _is_fitted(config, read_notes(run))
    return spent


def _is_fitted(config: Config, notes: Mapping[str, Any]) -> bool:
    """Whether the notes that are stored beside the model hold statistics of the rows."""
    if "schema" in parse_spec(config.dataset)[1]:
        return False
    # Bytes are divided by 255 whatever their values are.
    scaled = np.any(notes.get("input_shift", 0)) or not np.isin(notes.get("input_scale", 1), (1, 255)).all()
    return bool(scaled or "features" in notes or "target_shift" in notes)


def _refusal_of_fitted(notes: Mapping[str, Any]) -> str:
    if "features" in notes:
        advice = "Run `hedgerow schema` on rows that may be published, and add schema=FILE to the data set"
    elif "target_shift" in notes:
        advice = "The labels of arrays are always scaled by their own mean, so give a table with schema=FILE"
    else:
        advice = "Scale the features by figures that may be published, and add standardise=false to the data set"
    return f"this run would store exact statistics of the rows beside the model, out of privacy's reach. {advice}"
