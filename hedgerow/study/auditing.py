"""What `hedgerow audit` and `hedgerow.audit` both do."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config

from .settings import config_for

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Audit:
    """A finished audit, as `audit` returns it."""

    directory: Path
    """The folder that holds the audit."""
    result: dict[str, Any] = field(repr=False)
    """The content of `audit.json`, or of `suite.json`."""
    page: Path | None
    """The audit's page. It is None without the `report` extra."""

    @property
    def table(self) -> "DataFrame":
        """A row for each attack that ran at full length, the worst first, and a last one for no attack.

        A suite has a row for each federation instead, with its worst case after the search, the lowest first.
        """
        import pandas

        if "suite" in self.result:
            rows = [
                {"federation": name, **own["searched"], **{key: own[key] for key in ("no_attack", "ceiling")}}
                for name, own in self.result["federations"].items()
            ]
            return pandas.DataFrame(sorted(rows, key=lambda row: row["worst"]))
        return pandas.DataFrame(
            {key: entry[key] for key in ("attack", "knowledge", "accuracy", "loss", "diverged")}
            | {"backdoor_success": (entry["backdoor"] or {}).get("on_leaving")}
            | {"directory": str(self.directory / entry["run"])}
            for entry in self.result["attacks"].values()
        )

    @property
    def worst(self) -> float | None:
        """The lowest accuracy, or a suite's lowest score, from 0 to 1. It is None for a regression."""
        return self.table.at[0, "worst"] if "suite" in self.result else self.result["worst"]

    @property
    def worst_attack(self) -> str:
        """The spec of the attack that did the most harm."""
        return self.table.at[0, "attack"] if "suite" in self.result else self.result["worst_attack"]


def audit_directory(out: Path | None, resume: bool) -> Path:
    if resume and out is None:
        raise InputError("--resume needs the audit's directory: add --out DIR")
    return out or Path("runs", time.strftime("audit-%Y%m%d-%H%M%S"))


def conduct_audit(
    source: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    directory: Path,
    *,
    suite: str | None,
    resume: bool,
    breaking_point: bool,
    check: Callable[[list[Config]], None] = lambda _: None,
    **options: Any,
) -> Audit:
    """`options` are those that `run_audit` and `run_suite` share. `check` may refuse the settings first."""
    from .audit.audit import run_audit
    from .audit.result import SETTINGS
    from .audit.suite import run_suite, stored_suite

    if suite := suite or (stored_suite(directory) if resume else None):
        if breaking_point or source:
            raise InputError("a suite fixes its federations, so it takes no settings file and no --breaking-point")
        check([Config.of(given)])
        result = run_suite(suite, given, directory, resume=resume, **options)
    else:
        check([config := config_for(source, given, directory / SETTINGS if resume else None)])
        result = run_audit(config, directory, resume=resume, breaking_point=breaking_point, **options)
    if not (find_spec("matplotlib") and find_spec("jinja2")):
        return Audit(directory, result, None)
    from .audit.page import write_page
    from .audit.suite_page import write_suite_page

    return Audit(directory, result, (write_suite_page if suite else write_page)(result, directory / "report"))
