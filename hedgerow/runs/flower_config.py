"""Settings from the run config of `flwr run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import NOT_FOR_FLWR, Config, settings_with
from hedgerow.experiment.sources import continuing, normalise_keys, preset_names, read_source

from .records import CONFIG

# A real server sets up no wiretap unless it is told to.
DEPLOYED_DEFAULTS = {"attack": "none"}


def declared_keys() -> dict[str, Any]:
    """What [tool.flwr.app.config] in pyproject.toml must hold."""
    settings = [key for key in Config.model_fields if key not in settings_with(NOT_FOR_FLWR)]
    return {"preset": "", "out": "", "resume": False} | {key.replace("_", "-"): "" for key in sorted(settings)}


def config_of_run(run_config: Mapping[str, Any]) -> Config:
    """Flower wants every key declared with a scalar value, so an empty string stands for the default."""
    given = normalise_keys((key, value) for key, value in run_config.items() if value != "")
    preset = given.pop("preset", None)
    if preset is not None and preset not in preset_names():
        raise InputError(f"preset must be one of {', '.join(preset_names())}")
    settings = {key: value for key, value in given.items() if key not in ("out", "resume")}
    stored = Path(str(given["out"]), CONFIG) if given.get("resume") is True and "out" in given else None
    settings = continuing((read_source(preset) if preset else {}) | settings, stored)
    # Flower carries the messages; `ray` is the engine that repeats such a run.
    return Config.of(DEPLOYED_DEFAULTS | settings | {"engine": "ray"})
