"""Settings whose defaults depend on the data set or the algorithm."""

import re
from collections.abc import Mapping
from typing import Any

from hedgerow.common.spec import with_name_key

NATURAL = "natural"
SITES, DEVICES = "sites", "devices"
OWN_DATA = ("csv", "npz", "images", "torch")
_BENCHMARKS = ("digits", "mnist", "cifar10", "cifar100", "torchvision")

_EVERY_USER = {"partition": NATURAL, "clients": 0, "weighted": True}
_LEAF = _EVERY_USER | {"clients_per_round": 10, "local_epochs": 1, "batch_size": 10}
# LEAF's own default rate of 0.0003 leaves FEMNIST below 10%.
_BY_DATASET: dict[str, dict[str, Any]] = {
    "synthetic": _LEAF | {"batch_size": 5},
    "femnist": _LEAF | {"clients_per_round": 5, "batch_size": 20, "rounds": 60},
    "shakespeare": _LEAF
    | {"clients_per_round": 2, "local_epochs": 0, "local_steps": 40, "rounds": 30}
    | {"learning_rate": 1.0, "gradient_limit": 1, "decay_after": [20, 26]},
    "sent140": _LEAF | {"clients_per_round": 100, "learning_rate": 1.0},
    "celeba": _LEAF | {"learning_rate": 0.001},
    "reddit": _LEAF | {"batch_size": 5, "learning_rate": 5.65, "gradient_limit": 5},
}
_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "reptile": {"local_epochs": 0, "weighted": False},
    "scaffold": {"weighted": False},
    "mocha": {"clients_per_round": 0, "attack": "none", "strategy": "mean"},
    "local": {"clients_per_round": 0, "attack": "none", "strategy": "mean", "rounds": 1},
    "pooled": {"clients_per_round": 0, "attack": "none", "strategy": "mean", "local_epochs": 0, "local_steps": 100},
}


def dataset_spec(text: str) -> str:
    """A bare path as its spec. Paths and factories keep their letter case."""
    name, _, parameters = text.partition(":")
    if name.strip().lower() in (*OWN_DATA, SITES, DEVICES):
        return name.strip().lower() + text[len(name) :]
    if file := re.fullmatch(r"(.+\.(csv|tsv|txt|parquet|xlsx|npz))(?::(.*))?", text, re.IGNORECASE):
        path, kind, parameters = file[1], "npz" if file[2].lower() == "npz" else "csv", file[3]
    elif "/" in name:
        path, kind = name, "images"
    else:
        return with_name_key(text.lower())
    return f"{kind}:path={path}" + (f",{parameters}" if parameters else "")


def _falling(given: Mapping[str, Any], rounds: int) -> list[int]:
    """When the rate falls, so that the rule's noise dies down. `rounds` is the default."""
    rounds = int(text) if re.fullmatch(r"\d{1,8}", text := str(given.get("rounds")).strip()) else rounds
    return sorted({rounds * tenths // 10 for tenths in (5, 7, 9)} - {0})


def _for_devices(given: Mapping[str, Any]) -> dict[str, Any]:
    """Tuned on four devices that each lack classes. The limit on a step makes one rate suit features of any size."""
    averages = str(given.get("algorithm", "fedavg")).partition(":")[0].strip().lower() in ("fedavg", "fedprox")
    return {
        "evaluation": "clients",
        "weighted": True,
        "rounds": 30,
        "local_steps": 20,
        "gradient_limit": 1,
        "server_momentum": 0.5 if averages else 0,
        "decay_after": _falling(given, 30),
    }


def _for_sites(given: Mapping[str, Any], classifies: bool) -> dict[str, Any]:
    """Tuned on a few sites with skewed classes."""
    tuned = classifies and given.get("model", "reference") == "reference"
    return {
        "evaluation": "clients",
        "weighted": True,
        "local_steps": 10,
        "learning_rate": 0.5 if tuned else 0.1,
        # Squared error has no bound on its gradient, and correlated columns would make it diverge.
        "gradient_limit": 0 if classifies else 1,
        "decay_after": _falling(given, 100),
    }


def defaults_for(given: Mapping[str, Any]) -> dict[str, Any]:
    name, _, parameters = dataset_spec(str(given.get("dataset", "")).strip()).lower().partition(":")
    has_clients = name in OWN_DATA and re.search(r"(^|,)\s*client\s*=", parameters)
    defaults = _BY_DATASET.get(name.strip(), _EVERY_USER if has_clients else {})
    defaults = _for_sites(given, '"classes":' in parameters) if name == SITES else defaults
    defaults = _for_devices(given) if name == DEVICES else defaults
    partition = str(given.get("partition", defaults.get("partition"))).strip().lower()
    defaults = defaults | {"clients": 0 if partition == NATURAL else 20}
    if name.strip() not in (*_BENCHMARKS, *_BY_DATASET, "") and "byzantine" not in given:
        # The user's own data trains a model for use, and simulated attackers would take rows from it.
        defaults["attack"] = "none"
    defaults |= _BY_ALGORITHM.get(str(given.get("algorithm")).partition(":")[0].strip().lower(), {})
    if str(given.get("privacy_noise", "")).strip("0. "):
        defaults |= {"weighted": False}
    if str(given.get("optimiser")).partition(":")[0].strip().lower() in ("adam", "adamw"):
        # An Adam step is about as long as the rate in every coordinate. A site's linear model needs long ones.
        defaults["learning_rate"] = 0.01 if name == SITES and given.get("model", "reference") == "reference" else 0.001
    return defaults | ({"local_epochs": 0} if "local_steps" in given else {})
